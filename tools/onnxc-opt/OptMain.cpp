// Runs any of the compiler's passes, or a back end's pipeline, on MLIR text.
#include "codegen/cpu/CpuBackend.h"
#include "codegen/cpu/CpuPasses.h"
#include "codegen/cuda/CudaBackend.h"
#include "codegen/cuda/CudaPasses.h"
#include "compiler/Passes.h"
#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Kernel.h"
#include "dialects/onnx/Onnx.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace onnxc;

int main(int argc, char** argv) {
  DialectRegistry registry;
  registry.insert<arith::ArithDialect, func::FuncDialect, math::MathDialect>();
  registry.insert<kernel::KernelDialect, layer::LayerDialect, onnxc::onnx::OnnxDialect>();
  registerCSEPass();
  registerModelPasses();
  registerFusionPasses();
  cpu::registerCpuPasses();
  cuda::registerCudaPasses();
  PassPipelineRegistration<>(
      "cpu-pipeline", "The CPU back end, for AVX2 in fp32", [](OpPassManager& passes) {
        cpu::CpuBackend(cantFail(cpu::Target::resolve("x86-64-v3")), Precision::Fp32)
            .addPasses(passes);
      });
  PassPipelineRegistration<>(
      "cuda-pipeline", "The CUDA back end, for sm_90 in tf32",
      [](OpPassManager& passes) { cuda::CudaBackend({90, Precision::Tf32}).addPasses(passes); });
  return asMainReturnCode(MlirOptMain(argc, argv, "onnxc's passes\n", registry));
}
