// Declares the passes of Passes.td.
#pragma once

#include "dialects/layer/Layer.h"

namespace onnxc {

/// Rows per step, unless the user or the file sets another number.
inline constexpr int64_t defaultBatch = 32;

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "compiler/Passes.h.inc"

}  // namespace onnxc
