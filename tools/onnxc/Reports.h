// The reports of the `inspect` and `operators` commands.
#pragma once

#include "compiler/driver/Options.h"

namespace onnxc {

/// Prints the model's inputs, outputs, layers and weights, and the cost of a step.
void inspectModel(const Options& options);

/// Prints docs/operators.md.
void listOperators();

}  // namespace onnxc
