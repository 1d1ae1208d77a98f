// Declares the passes of CudaPasses.td.
#pragma once

#include "codegen/Backend.h"

namespace onnxc::cuda {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "codegen/cuda/CudaPasses.h.inc"

}  // namespace onnxc::cuda
