// Computes a slice of a value, such as one row or one chunk, from the slices of its operands.
#pragma once

#include <map>

#include "compiler/batching/BatchAxisAnalysis.h"
#include "dialects/layer/Tensor.h"

namespace onnxc::layer {

class Slicer {
 public:
  /// `count` is the size of the logical dimension that is sliced.
  Slicer(Builder& builder, int64_t count) : builder(builder), count(count) {}
  Slicer(const Slicer&) = delete;
  Slicer& operator=(const Slicer&) = delete;
  virtual ~Slicer() = default;

  /// `subAxis` is the position of the sliced dimension in `value`.
  Tensor getSlice(Value value, SubAxis subAxis);

 protected:
  /// Whether to compute the slice of `value` from its operands, rather than extract it.
  virtual bool isRecomputed(Value value) const { return true; }
  virtual Shape getSliceShape(ShapeRef shape, SubAxis subAxis) const = 0;
  virtual Tensor extractSlice(Tensor x, SubAxis subAxis, Location loc) = 0;
  /// An operand that a slice needs in full.
  virtual Tensor getFullValue(Value value) { return builder.wrap(value); }
  /// The op that defines `value`, applied to the full value of each operand.
  Tensor recomputeFullValue(Value value);

  Builder& builder;
  const int64_t count;

 private:
  Tensor buildSlice(Value value, SubAxis subAxis);

  std::map<std::pair<Operation*, SubAxis>, Tensor> slices;
};

/// Selects one element of the dimension, by a scalar `index` that may be computed at run time.
class IndexSlicer : public Slicer {
 public:
  IndexSlicer(Tensor index, int64_t count) : Slicer(index.builder(), count), index(index) {}

 protected:
  Shape getSliceShape(ShapeRef shape, SubAxis subAxis) const override;
  Tensor extractSlice(Tensor x, SubAxis subAxis, Location loc) override;

  const Tensor index;
};

/// `shape` with the axis of `subAxis` split into [outer, size, inner].
inline IntVector splitSubAxis(ShapeRef shape, SubAxis subAxis, int64_t size) {
  return replaceDim(shape, subAxis.axis,
                    {shape[subAxis.axis] / size / subAxis.inner, size, subAxis.inner});
}

}  // namespace onnxc::layer
