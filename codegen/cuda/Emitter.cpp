// What the emitters share, and the choice among them.
#include "codegen/cuda/Emitter.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {

Emitter::Emitter(const NestInfo& info) : info(info) {
  tiling.tile.assign(info.getNumLoops(), 1);
  tiling.alignsVectors = true;
  // A GPU's integers are 32 bits wide, and wider ones take several instructions each.
  constexpr int64_t maxNarrowIndex = 1 << 29;
  auto hasSmallBuffer = [](const Access& access) {
    return access.buffer.getType().getNumElements() < maxNarrowIndex;
  };
  bool isSmall =
      info.countPoints(info.parallel) < maxNarrowIndex &&
      info.countPoints(info.serial) < maxNarrowIndex && all_of(info.accesses, hasSmallBuffer) &&
      all_of(
          info.getBody().getOps<IndexOp>(), [](IndexOp op) { return op.getType().isInteger(32); });
  tiling.indexBits = isSmall ? 32 : 64;
}

void Emitter::emit(KernelBuilder& kernel, ValueRange buffers, Value block, Value mayStore) const {
  Thread thread(kernel, info, tiling, buffers);
  emitBlock(thread, thread.addVariable(block, getBlockCount()), mayStore);
}

void Emitter::setVectorLoop(int64_t loop, int64_t lanes) {
  if (lanes == 1) return;
  tiling.vectorLoop = loop;
  tiling.lanes = tiling.tile[loop] = lanes;
}

std::unique_ptr<Emitter> createEmitter(const NestInfo& info, Precision precision) {
  if (!info.contractions.empty()) return createAttentionEmitter(info, precision);
  if (info.hasScatter) return createScatterEmitter(info);
  if (!NestOp(info.nest).getBlockLoops())
    if (std::unique_ptr<Emitter> matmul = createMatmulEmitter(info, precision)) return matmul;
  return createReductionEmitter(info);
}

}  // namespace onnxc::cuda
