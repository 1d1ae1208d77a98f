// Builds the scalar code for one element of a tensor, through any chain of views and maps.
#pragma once

#include <map>

#include "dialects/kernel/Nest.h"
#include "dialects/layer/Layer.h"

namespace onnxc {

/// A rectangular region of a buffer.
struct BufferSlice {
  Value buffer;
  SmallVector<int64_t> starts;  ///< Empty for all zeros.

  kernel::Indices translateIndices(kernel::Indices indices) const;
};

/// Fills the body of one nest.
class ExpressionBuilder {
 public:
  /// `slices` has the values that are loaded rather than computed.
  ExpressionBuilder(kernel::NestOp nest, const DenseMap<Value, BufferSlice>& slices);

  Value getElement(Value tensor, const kernel::Indices& indices);

  /// Computes a stored tensor here. All later reads of it in this nest must be of this element. For
  /// a reduction, `indices` are those of its input.
  void defineElement(Value tensor, const kernel::Indices& indices);

  void emitStore(Value scalar, Value buffer, const kernel::Indices& indices,
                 std::optional<layer::Combiner> combiner = std::nullopt);

  /// Stores `scalar` in a buffer of rank 0 if `condition` holds at any point of the nest.
  void emitStoreIf(Value condition, Value scalar, Value buffer);

  /// The indices into the operand, of shape `shape`, that a gather's element at `indices` reads.
  kernel::Indices getGatherIndices(Value indexTensor, int64_t axis, ArrayRef<int64_t> shape,
                                   const kernel::Indices& indices);

 private:
  using Conditions = SmallVector<Value>;

  Value computeElement(Operation* op, const kernel::Indices& indices);
  /// A matmul that is never stored, over the nest's last loop.
  Value emitContraction(layer::ReduceOp op, const kernel::Indices& indices);
  Value emitPrefixMask(layer::PrefixMaskOp op, const kernel::Indices& indices);
  Value emitMap(layer::MapOp op, const kernel::Indices& indices);
  Value emitPad(layer::PadOp op, const kernel::Indices& indices);
  Value emitFold(layer::FoldOp op, const kernel::Indices& indices);
  Value emitLoad(const BufferSlice& slice, const kernel::Indices& indices);
  Value emitIndex(const kernel::Index& index);
  Value emitInteger(int64_t value);

  void addBoundsCheck(Conditions& conditions, const kernel::Index& index, int64_t extent);
  /// The element where `conditions` hold, and `fallback` elsewhere.
  Value emitGuardedElement(Value tensor, const kernel::Indices& indices,
                           const Conditions& conditions, Value fallback);
  /// The map for an op, and the operands for just the symbols that it uses.
  std::pair<AffineMap, SmallVector<Value>> bindSymbols(kernel::Indices indices);

  ImplicitLocOpBuilder builder;
  const DenseMap<Value, BufferSlice>& slices;
  DenseMap<Value, Value> defined;
  DenseMap<Value, std::map<kernel::Indices, Value>> elements;
  SmallVector<Value> symbols;
  bool isSpeculative = false;
};

}  // namespace onnxc
