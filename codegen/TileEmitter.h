// Emits a nest's scalar ops for one tile: across the lanes, and once for each register of the tile
// that they depend on. A matmul's loads are thus shared by a row or column of accumulators.
#pragma once

#include <map>

#include "dialects/kernel/Nest.h"

namespace onnxc {

/// In bytes: no target has a wider aligned access.
inline constexpr int64_t maxAlignment = 16;

/// The iterations that one core or thread computes at once.
struct Tiling {
  int64_t lanes = 1;
  std::optional<int64_t> vectorLoop;
  /// For each loop, how many of its iterations lie in lanes and registers.
  SmallVector<int64_t> tile;
  /// The loops that vary fastest between registers. Values that depend only on them stay loaded.
  kernel::LoopSet fastest = 0;
  /// A loop along which strided loads are contiguous, and are transposed in registers.
  std::optional<int64_t> transposeLoop;
  /// Every contiguous vector starts at a multiple of its size, or of `maxAlignment`.
  bool alignsVectors = false;
  bool hasDot = false;  ///< A `kernel.dot` is one instruction of AVX512-BF16.
  /// LLVM's conversions to and from bfloat16 are instructions. Otherwise it is held in an i16.
  bool hasBf16Type = true;
  unsigned indexBits = 64;
};

/// One register of a tile: its first iteration of each loop, relative to the tile's origin.
using Slot = llvm::SmallVector<int64_t, 6>;

/// A position in the loops. Copy it on entering a region, since values emitted there do not
/// dominate later code.
class TileEmitter {
 public:
  TileEmitter(ImplicitLocOpBuilder& builder, const kernel::NestInfo& info, const Tiling& tiling,
              ValueRange buffers);

  /// A run-time integer in [0, extent), for use in indices.
  kernel::Index addVariable(Value value, int64_t extent);
  /// Moves the tile to cover `size` iterations of `loop`, from `start`.
  void seekLoop(int64_t loop, const kernel::Index& start, int64_t size);
  const kernel::Index& getStart(int64_t loop) const { return starts[loop]; }
  int64_t getSize(int64_t loop) const { return sizes[loop]; }

  /// The tile's registers along these loops.
  SmallVector<Slot> getSlots(kernel::LoopSet loops) const;
  /// A vector if the value depends on the vector loop, else a scalar.
  Value emitValue(Value value, const Slot& slot);
  /// Emits the operands of `op` for several slots in lockstep. The out-of-order window is too short
  /// to overlap long dependency chains that follow one another.
  void emitInterleaved(Operation* op, ArrayRef<Slot> slots);
  void bindValue(Value value, const Slot& slot, Value emitted);
  /// All values are computed before any of the stores.
  void emitStores(ArrayRef<kernel::StoreOp> ops, const Slot& slot);

  Value emitAddress(const kernel::Access& access, const Slot& slot, int64_t lane = 0);
  /// Prefetches the cache lines that `op` will touch `distance` iterations of `loop` later.
  void emitPrefetch(Operation* op, int64_t loop, int64_t distance);

  Value createAccumulator(kernel::ReduceOp op);
  Value accumulate(kernel::ReduceOp op, const Slot& slot, Value accumulator);
  Value reduceLanes(kernel::ReduceOp op, Value vector);

  /// Integers of the width that indices have.
  Value emitInteger(int64_t value);
  Value emitIndex(const kernel::Index& index);
  /// An index of the nest's loops at the tile's origin. A loop that was not entered is at 0.
  Value emitIndexAtOrigin(const kernel::Index& index);

 private:
  using Key = std::pair<Operation*, Slot>;

  Key getKey(Operation* op, Slot slot) const;
  bool isVectorized(kernel::LoopSet loops) const;
  int64_t countValidLanes(const Slot& slot) const;
  Type vectorize(Type type) const;
  Value vectorize(Value value);

  Value emitOp(Operation* op, const Slot& slot);
  Value emitArithmetic(Operation* op, const Slot& slot);
  Value accumulateDot(kernel::DotOp op, const Slot& slot, Value accumulator);
  Value emitIndexOp(kernel::IndexOp op, const Slot& slot);
  Value emitLoad(kernel::LoadOp op, const Slot& slot);
  Value emitTransposedLoad(kernel::LoadOp op, const Slot& slot);
  Value buildVector(Type element, const Slot& slot, function_ref<Value(int64_t)> lane);

  const kernel::Access& getAccess(Operation* op) const;
  kernel::Index substituteIndex(const kernel::Index& index, ValueRange symbols, const Slot& slot,
                                int64_t lane);
  void emitStore(kernel::StoreOp op, const Slot& slot);
  void emitConditionalStore(kernel::StoreOp op, const Slot& slot);
  unsigned getAlignment(Type type) const;
  Value castInteger(Value value, Type type);
  Type getStorageType(const kernel::Access& access, Type type) const;
  Value roundToBf16(Value value);
  Value extendBf16(Value value);
  Value emitWord(Type like, uint32_t bits);
  Value emitStrideTwoRead(const kernel::Access& access, Value first, Value second);
  Value emitRead(const kernel::Access& access, Type type, Value address);

  ImplicitLocOpBuilder& builder;
  const kernel::NestInfo& info;
  const Tiling& tiling;
  ValueRange buffers;

  kernel::Indices starts;
  SmallVector<int64_t> sizes;
  SmallVector<Value> variables;
  std::map<Key, Value> values;
  std::map<std::pair<const void*, kernel::Index>, Value> addresses;
  DenseMap<Value, Value> broadcasts;
};

}  // namespace onnxc
