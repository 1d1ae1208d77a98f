// Compiles a model as far as `--emit` requires, and writes the result.
#pragma once

#include "compiler/driver/Options.h"

namespace onnxc {

/// Throws `layer::Error` or `ReportedError`.
void emitOutput(const Options& options);

}  // namespace onnxc
