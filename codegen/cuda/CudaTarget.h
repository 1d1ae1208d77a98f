// The GPUs that code is generated for.
#pragma once

#include "codegen/Backend.h"
#include "runtime/abi/CudaAbi.h"

namespace onnxc::cuda {

inline int64_t getOperandBytes(Precision precision) { return precision == Precision::Bf16 ? 2 : 4; }

/// The largest head size whose attention is fused. Its rows take 256 bytes of shared memory.
inline int64_t getMaxFusedHeadSize(Precision precision) {
  return precision == Precision::Fp32 ? 0 : 256 / getOperandBytes(precision);
}

/// The instructions that one image of a kernel may use.
struct Architecture {
  int capability;         ///< As in sm_75.
  bool isHopper = false;  ///< sm_90a, which has wgmma and runs on no other GPU.

  bool hasAsyncCopy() const { return capability >= 80; }
  bool hasDependentLaunch() const { return capability >= abi::cuda::hopperCapability; }
  /// Of one block. sm_86, sm_89 and sm_120 allow 99 KiB, and two such blocks fit on Hopper.
  int64_t getMaxSharedBytes() const { return (capability >= 80 ? 99 : 64) << 10; }
};

inline constexpr Architecture hopper{abi::cuda::hopperCapability, true};

struct Target {
  int capability = 75;  ///< Of the oldest GPU to run on.
  Precision precision = Precision::Fp32;
  bool isHopperOnly = false;
  /// The images are LLVM IR, which only the tests' emulator runs, instead of PTX.
  bool isEmulated = false;

  /// `gpu` is `sm_NN`, `sm_90a`, `stand-in`, or empty for the oldest GPU that has the precision.
  static llvm::Expected<Target> resolve(StringRef gpu, Precision precision);
};

}  // namespace onnxc::cuda
