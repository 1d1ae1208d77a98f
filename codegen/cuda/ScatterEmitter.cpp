// A scatter with no atomics. Each warp owns the targets that are congruent to its index, for 32
// points of the parallel loops. It scans the updates 32 at a time, and makes its own in order.

#include "codegen/cuda/CudaCostModel.h"
#include "codegen/cuda/Emitter.h"

using namespace onnxc::kernel;
using llvm::divideCeilSigned;

namespace onnxc::cuda {
namespace {

class ScatterEmitter : public Emitter {
 public:
  explicit ScatterEmitter(const NestInfo& info)
      : Emitter(info), store(*info.getBody().getOps<StoreOp>().begin()) {
    auto accesses = llvm::to_vector_of<const Access*>(make_pointer_range(info.accesses));
    points = {info, info.parallel, accesses};
    updates = {info, info.serial, {}};
    constexpr int64_t maxWarps = 32 * smCount;
    while (!store.getSymbols().empty() && 2 * ownerCount * getWarpsPerOwner() <= maxWarps &&
           2 * ownerCount <= updates.count)
      ownerCount *= 2;
  }

  int64_t getBlockCount() const override {
    return divideCeilSigned(ownerCount * getWarpsPerOwner(), blockWarps);
  }
  int64_t getMinBlocksPerSm() const override { return 2; }

 private:
  int64_t getWarpsPerOwner() const { return divideCeilSigned(points.count, warpThreads); }

  void emitBlock(Thread& thread, const Index& block, Value mayStore) const override {
    KernelBuilder& kernel = thread.kernel;
    auto [owner, warp] = thread.divide(block * blockWarps + thread.warpIndex, getWarpsPerOwner());
    Value isValid =
        thread.conjoin(mayStore, thread.seek(points, warp * warpThreads + thread.laneIndex));
    // Several scans load their targets together.
    int64_t scanCount = divideCeilSigned(updates.count, warpThreads);
    int64_t unrollCount = std::min<int64_t>(scanCount, 8);
    thread.repeat(divideCeilSigned(scanCount, unrollCount), {},
                  [&](Thread& at, const Index& batch, ValueRange) {
                    auto getFirstUpdate = [&](int64_t scan) {
                      return (batch * unrollCount + scan) * warpThreads;
                    };
                    Values isOwned;
                    for (int64_t scan : seq(unrollCount))
                      isOwned.push_back(ownsUpdate(at, getFirstUpdate(scan) + at.laneIndex, owner));
                    for (int64_t scan : seq(unrollCount))
                      applyUpdates(at, getFirstUpdate(scan), kernel.ballot(isOwned[scan]), isValid);
                    return Values();
                  });
  }

  Value ownsUpdate(Thread thread, const Index& update, const Index& owner) const {
    Value isUpdate = thread.seek(updates, update);
    StoreOp op = store;
    Index target;
    if (ownerCount > 1)
      target = thread.addVariable(thread.getValue(op.getSymbols()[0]), int64_t{1} << 32);
    return thread.conjoin(isUpdate,
                          thread.kernel.create<arith::CmpIOp>(arith::CmpIPredicate::eq,
                                                              thread.emitIndex(target % ownerCount),
                                                              thread.emitIndex(owner)));
  }

  /// Those from `firstUpdate` on whose bits are set.
  void applyUpdates(Thread& thread, const Index& firstUpdate, Value bits, Value isValid) const {
    KernelBuilder& kernel = thread.kernel;
    Value one = kernel.getInt32(1);
    kernel.emitLoop(kernel.getInt32(0), kernel.create<math::CtPopOp>(bits), one, bits,
                    [&](Value, ValueRange carried) {
                      Value remaining = carried[0];
                      Thread at = thread;
                      Value lowest = kernel.create<math::CountTrailingZerosOp>(remaining);
                      at.seek(updates, firstUpdate + at.addVariable(lowest, warpThreads));
                      at.storeIf(isValid, store);
                      return Values{kernel.create<arith::AndIOp>(
                          remaining, kernel.create<arith::SubIOp>(remaining, one))};
                    });
  }

  StoreOp store;
  LoopGroup points, updates;
  int64_t ownerCount = 1;
};

}  // namespace

std::unique_ptr<Emitter> createScatterEmitter(const NestInfo& info) {
  return std::make_unique<ScatterEmitter>(info);
}

}  // namespace onnxc::cuda
