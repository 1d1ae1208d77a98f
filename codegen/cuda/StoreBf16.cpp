// `cuda-store-bf16`: mixed precision. Every operand of a matmul gets a bfloat16 version in memory,
// so that cp.async can copy it.
#include "codegen/Bf16Storage.h"
#include "codegen/cuda/CudaPasses.h"
#include "codegen/cuda/Emitter.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {

#define GEN_PASS_DEF_CUDASTOREBF16
#include "codegen/cuda/CudaPasses.h.inc"

namespace {

struct StoreBf16Pass : impl::CudaStoreBf16Base<StoreBf16Pass> {
  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>()) {
      DenseSet<Operation*> tiledLoads;
      for (NestOp nest : program.getOps<NestOp>()) {
        NestInfo info(nest);
        for (const Access* operand : createEmitter(info, Precision::Bf16)->getTiledOperands())
          tiledLoads.insert(operand->op);
      }
      storeTemporariesInBf16(program, {tiledLoads});
      convertOperandsToBf16(program, tiledLoads);
    }
  }
};

}  // namespace
}  // namespace onnxc::cuda
