// The back end for NVIDIA GPUs.
#pragma once

#include "codegen/cuda/CudaTarget.h"

namespace onnxc::cuda {

/// The modules that hold each kernel's `abi::GpuKernel::hopper` and `portable` image.
inline constexpr StringLiteral hopperModuleName = "hopper", portableModuleName = "portable";

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const Target& target) : target(target) {}

  TargetInfo getTargetInfo() const override;
  void addPlanningPasses(OpPassManager& passes) const override;
  void addLoweringPasses(OpPassManager& passes) const override;
  llvm::Expected<Objects> emitObjects(ModuleOp module, StringRef modelFile,
                                      CodeFormat format) const override;

 private:
  Target target;
};

}  // namespace onnxc::cuda
