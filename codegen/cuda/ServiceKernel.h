// The kernel that every model has: see `abi::cuda::serviceKernel`.
#pragma once

#include "codegen/cuda/CudaTarget.h"

namespace onnxc::cuda {

void emitServiceKernel(ModuleOp module, Architecture architecture);

}  // namespace onnxc::cuda
