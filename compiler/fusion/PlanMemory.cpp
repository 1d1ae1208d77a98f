// `kernel-plan`: gives every buffer its offset in one arena. Temporaries share it by lifetime.
#include <map>

#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Nest.h"
#include "dialects/layer/Layer.h"
#include "runtime/abi/Abi.h"

using namespace onnxc::kernel;

namespace onnxc {

#define GEN_PASS_DEF_KERNELPLAN
#include "compiler/fusion/FusionPasses.h.inc"

namespace {

/// At both ends of the arena, since a load reads a full vector even where few lanes are valid.
constexpr int64_t marginBytes = 128;

int64_t getAllocationBytes(MemRefType type) {
  auto bytes = static_cast<int64_t>(llvm::alignTo(
      type.getNumElements() * type.getElementTypeBitWidth() / 8, abi::arenaAlignment));
  // Buffers a multiple of the page size apart, such as a weight and its moments, evict each other.
  constexpr int64_t pageBytes = 4096;
  return bytes % pageBytes == 0 ? bytes + 5 * abi::arenaAlignment : bytes;
}

/// First-fit allocation. It lists the gaps, which stay few however many buffers are live.
class FreeList {
 public:
  explicit FreeList(int64_t base) : gaps{{base, std::numeric_limits<int64_t>::max()}} {}

  int64_t allocate(int64_t bytes) {
    auto gap = find_if(gaps, [&](auto range) { return range.second - range.first >= bytes; });
    auto [start, end] = *gap;
    gaps.erase(gap);
    if (start + bytes < end) gaps[start + bytes] = end;
    return start;
  }

  void release(int64_t start, int64_t bytes) {
    auto next = gaps.extract(start + bytes);
    auto gap = gaps.emplace(start, next ? next.mapped() : start + bytes).first;
    if (gap == gaps.begin() || std::prev(gap)->second != start) return;
    std::prev(gap)->second = gap->second;
    gaps.erase(gap);
  }

 private:
  std::map<int64_t, int64_t> gaps;  // From start to end.
};

/// Allocates each temporary in the first gap that fits, and returns the end of the highest. In a
/// `kernel.batch_tile` these are the private buffers.
int64_t allocateTemporaries(Block& steps, int64_t base) {
  bool isBatchTile = isa<BatchTileOp>(steps.getParentOp());
  SmallVector<llvm::SmallSetVector<BufferOp, 8>> used;
  DenseMap<BufferOp, size_t> lastUse;
  for (Operation& step : steps) {
    auto nest = dyn_cast<NestOp>(step);
    if (!nest && !isa<CallOp, BatchTileOp>(step)) continue;
    if (used.empty() || !nest || !nest.getOverlaps()) used.emplace_back();
    step.walk([&](Operation* op) {
      for (Value operand : op->getOperands()) {
        auto buffer = operand.getDefiningOp<BufferOp>();
        if (!buffer || buffer.getGlobal() || isPrivateBuffer(buffer) != isBatchTile) continue;
        used.back().insert(buffer);
        lastUse[buffer] = used.size() - 1;
      }
    });
  }

  FreeList memory(base);
  int64_t end = base;
  for (auto [time, buffers] : enumerate(used)) {
    for (BufferOp buffer : buffers) {
      if (buffer.getOffset()) continue;
      int64_t bytes = getAllocationBytes(buffer.getType());
      int64_t offset = memory.allocate(bytes);
      buffer.setOffset(offset);
      end = std::max(end, offset + bytes);
    }
    for (BufferOp buffer : buffers)
      if (lastUse[buffer] == time)
        memory.release(buffer.getOffsetAttr().getInt(), getAllocationBytes(buffer.getType()));
  }
  return end;
}

struct PlanPass : impl::KernelPlanBase<PlanPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    // Training never touches the gradient buffers. If they are adjacent, their pages stay unmapped.
    auto globals = to_vector(module.getOps<GlobalOp>());
    std::stable_partition(globals.begin(), globals.end(), [](GlobalOp global) {
      return global.getInfo().getRole() != layer::Role::Gradient;
    });
    int64_t scratchOffset = marginBytes;
    DenseMap<StringAttr, int64_t> offsets;
    for (GlobalOp global : globals) {
      global.setOffset(offsets[global.getSymNameAttr()] = scratchOffset);
      scratchOffset += getAllocationBytes(global.getType());
    }

    int64_t end = scratchOffset;
    int64_t privateBytes = 0;
    for (auto program : module.getOps<func::FuncOp>()) {
      for (auto buffer : program.getOps<BufferOp>())
        if (auto global = buffer.getGlobalAttr()) buffer.setOffset(offsets[global.getAttr()]);
      end = std::max(end, allocateTemporaries(program.front(), scratchOffset));
      for (auto batchTile : program.getOps<BatchTileOp>())
        privateBytes =
            std::max(privateBytes, allocateTemporaries(*batchTile.getBody(), marginBytes));
    }
    layer::setTypedAttr<ArenaInfoAttr>(module, end + privateBytes + marginBytes, scratchOffset,
                                       end);
  }
};

}  // namespace
}  // namespace onnxc
