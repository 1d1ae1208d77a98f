// Seeded random `layer` programs: odd shapes, shared values, views of views, and updates in place.
#pragma once

#include "dialects/layer/Evaluator.h"

namespace onnxc::test {

/// A module whose `@predict` reads and writes globals that all have initial values. Its results
/// are continuous in its computed values, so that rounding cannot flip a choice.
/// No tensor has more than `maxElements`.
OwningOpRef<ModuleOp> generateProgram(MLIRContext& context, unsigned seed, int64_t maxElements);

/// Adds a global with a new name.
layer::GlobalOp declareInitializedGlobal(ModuleOp module, layer::Role role,
                                         const layer::Array& initial);

}  // namespace onnxc::test
