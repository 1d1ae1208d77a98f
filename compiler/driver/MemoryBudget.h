// `--memory-limit`: finds the least recomputation that keeps the arena within the limit.
#pragma once

#include "compiler/driver/Compilation.h"

namespace onnxc {

/// Rewrites the `layer` programs so that every back end's arena fits. Throws if none can.
void fitMemoryLimit(Compilation& compilation);

}  // namespace onnxc
