// One GPU thread's position in the loops of a nest.
#pragma once

#include "codegen/TileEmitter.h"
#include "codegen/cuda/KernelBuilder.h"

namespace onnxc::cuda {

using kernel::Index;

/// Loops that one counter runs through, as the digits of a number.
struct LoopGroup {
  LoopGroup() = default;
  LoopGroup(const kernel::NestInfo& info, ArrayRef<int64_t> loops);
  /// In the order in which neighbouring counts touch neighbouring memory in `accesses`.
  LoopGroup(const kernel::NestInfo& info, kernel::LoopSet loops,
            ArrayRef<const kernel::Access*> accesses);

  /// Makes the loop the fastest, if the group has it.
  void moveInnermost(int64_t loop);
  bool isContiguousIn(const kernel::Access& access) const {
    return !loops.empty() && access.getStride(loops.back()) == 1;
  }
  /// The counter, in terms of the loops.
  Index flatten(const kernel::NestInfo& info) const;

  SmallVector<int64_t> loops;  ///< From the slowest to the fastest.
  int64_t count = 1;
};

/// Whether `width` iterations of the loop, from a multiple of that, are one aligned vector.
bool isAlignedVector(const kernel::NestInfo& info, const kernel::Access& access, int64_t loop,
                     int64_t width);

/// Copy it on entering a region, as a `TileEmitter`.
class Thread : public TileEmitter {
 public:
  Thread(KernelBuilder& kernel, const kernel::NestInfo& info, const Tiling& tiling,
         ValueRange buffers);

  /// The quotient and the remainder, as variables whose ranges are exact.
  std::pair<Index, Index> divide(const Index& dividend, int64_t divisor);
  /// Moves to element `counter · unit` of the group. A counter past the end stays at the last unit,
  /// so that loads are safe, and the result tells whether it was within the group.
  Value seek(const LoopGroup& group, const Index& counter, int64_t unit = 1);
  /// Runs `body` for each index below `count`, in a loop unless that is 1.
  Values repeat(int64_t count, ValueRange carried,
                function_ref<Values(Thread&, const Index&, ValueRange)> body);

  Value getValue(Value value) { return emitValue(value, origin); }
  void setValue(Value value, Value emitted) { bindValue(value, origin, emitted); }
  Value getAddress(const kernel::Access& access) { return emitAddress(access, origin); }
  /// Emits the loads that `op` depends on other than through a reduction. A thread waits for memory
  /// once for all loads that precede a store.
  void preload(Operation* op);
  void storeIf(Value condition, ArrayRef<kernel::StoreOp> stores);

  Value getSharedAddress(const Index& byteOffset);
  Value isLess(const Index& index, int64_t bound);
  Value conjoin(Value first, Value second);

  KernelBuilder& kernel;
  const Slot origin;
  Index threadIndex, warpIndex, laneIndex;

 private:
  const kernel::NestInfo& nestInfo;
  const Tiling& nestTiling;
};

}  // namespace onnxc::cuda
