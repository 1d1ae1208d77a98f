// Checks a GPU's name, and that it has the precision asked for: LLVM would abort instead.
#include "codegen/cuda/CudaTarget.h"

namespace onnxc::cuda {

llvm::Expected<Target> Target::resolve(StringRef gpu, Precision precision) {
  int minCapability = precision == Precision::Fp32 ? 75 : 80;
  Target target{minCapability, precision, gpu == "sm_90a", gpu == "stand-in"};
  if (target.isHopperOnly) target.capability = hopper.capability;
  if (gpu.empty() || target.isHopperOnly || target.isEmulated) return target;
  StringRef number = gpu;
  if (!number.consume_front("sm_") || number.getAsInteger(10, target.capability) ||
      target.capability < 75)
    return llvm::createStringError(
        "--gpu " + gpu + " is not one of sm_75, sm_80, sm_86, sm_89, sm_90, sm_90a or later");
  if (target.capability < minCapability)
    return llvm::createStringError(
        "--precision tf32 and bf16 need the tensor cores of sm_80 or later, not " + gpu);
  return target;
}

}  // namespace onnxc::cuda
