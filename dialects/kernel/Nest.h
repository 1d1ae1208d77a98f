// Analyses and transformations of a loop nest: its indices, loop dependences, splits and merges.
#pragma once

#include "dialects/kernel/Index.h"
#include "dialects/kernel/Kernel.h"

namespace onnxc::kernel {

/// The indices of a load, store, index or bound op.
Indices getIndices(Operation* op);
void setIndices(Operation* op, ArrayRef<Index> indices);
AffineMap toAffineMap(ArrayRef<Index> indices, MLIRContext* context);

/// An empty nest at the builder's position.
NestOp createNest(OpBuilder& builder, Location location, ArrayRef<int64_t> parallel,
                  ArrayRef<int64_t> serial = {});

/// Makes `loop` an outer loop followed by an inner one of extent `inner`.
void splitLoop(NestOp nest, int64_t loop, int64_t inner);
/// Splits loops until none of the `indices` divides a loop that could be split instead. Afterwards
/// a reshape, a blocked layout or a strided window is just more loops with constant strides.
void splitAtDivisions(NestOp nest, function_ref<Indices(Operation*)> indices);
/// Drops loops of extent 1, and merges each pair of loops that is contiguous in every index.
void mergeLoops(NestOp nest);

/// See `kernel.batch_tile`.
inline MemRefType getPrivateBufferType(int64_t size, Type element) {
  return MemRefType::get(size, element, AffineMap(),
                         IntegerAttr::get(IntegerType::get(element.getContext(), 64), 1));
}
inline bool isPrivateBuffer(Value buffer) {
  return cast<MemRefType>(buffer.getType()).getMemorySpace() != nullptr;
}

/// A load or a store.
struct Access {
  Operation* op;
  TypedValue<MemRefType> buffer;
  Indices indices;
  LoopSet loops;          ///< The loops that the address depends on.
  LoopSet indirectLoops;  ///< Those of them that it depends on through loaded values.

  ValueRange getSymbols() const {
    return isStore() ? cast<StoreOp>(op).getSymbols() : cast<LoadOp>(op).getSymbols();
  }
  bool isStore() const { return isa<StoreOp>(op); }
  int64_t getElementBytes() const { return buffer.getType().getElementTypeBitWidth() / 8; }
  /// The stride of `loop` in a flat buffer, if that is constant.
  std::optional<int64_t> getStride(int64_t loop) const;
};

/// `index < count` as `sum < count · scale`, where `sum` has only loops, with positive
/// coefficients.
struct LinearBound {
  Index sum;
  int64_t scale;
};
std::optional<LinearBound> linearizeBound(Index index);

/// The analysis of a nest that a scheduler uses. Any change to the nest invalidates it.
class NestInfo {
 public:
  explicit NestInfo(NestOp nest);

  Block& getBody() const { return nest->getRegion(0).front(); }
  LoopSet getLoops(Operation* op) const { return dependence.lookup(op); }
  LoopSet getLoops(Value value) const { return getLoops(value.getDefiningOp()); }
  bool isSerial(int64_t loop) const { return serial & getLoopBit(loop); }
  int64_t getNumLoops() const { return static_cast<int64_t>(extents.size()); }
  /// Null unless the op is a load or a store.
  const Access* findAccess(Operation* op) const;
  /// The number of points in the box of the given loops.
  int64_t countPoints(LoopSet loops) const;
  /// How many distinct elements of a flat buffer an access touches in a box of these extents.
  int64_t getFootprint(const Access& access, ArrayRef<int64_t> box) const;

  NestOp nest;
  SmallVector<int64_t> extents;
  LoopSet parallel, serial;
  SmallVector<Access, 0> accesses;
  SmallVector<ReduceOp> reductions;
  SmallVector<ContractOp, 2> contractions;
  SmallVector<BoundOp, 2> bounds;
  /// The two loads of a nest that is a contraction with an epilogue; else empty.
  SmallVector<const Access*, 2> matmulOperands;
  /// Whether a store combines, which fixes the order of the serial loops.
  bool hasScatter = false;

 private:
  DenseMap<Operation*, LoopSet> dependence;
};

}  // namespace onnxc::kernel
