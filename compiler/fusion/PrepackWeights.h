// Finds the weights whose derived values are computed once, in @prepare.
#pragma once

#include "dialects/kernel/Kernel.h"

namespace onnxc {

/// The symbols of the weights that no program writes. Empty if the module is not to be prepacked.
DenseSet<Attribute> findConstantGlobals(ModuleOp module);

}  // namespace onnxc
