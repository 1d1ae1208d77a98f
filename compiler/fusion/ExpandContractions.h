// Rewrites matmuls and convolutions as a `reduce` of a `mul` of views, so that one scheduler serves
// every sum. A back end derives from this class to choose its algorithms and its split-K factors.
#pragma once

#include <map>

#include "dialects/layer/Tensor.h"

namespace onnxc {

/// If `x` multiplies two broadcast operands, as an expanded contraction does, the element count of
/// the smaller one. Otherwise 0.
int64_t getSmallerOperandSize(Value x);

/// Reshapes `axis` to [groupCount, the rest].
layer::Tensor splitAxis(layer::Tensor x, int64_t axis, int64_t groupCount);

/// [chunkCount, chunk length, other axes...], where the first two are `axes` flattened.
layer::Tensor splitIntoChunks(layer::Tensor x, layer::AxesRef axes, int64_t chunkCount);

/// Reduces each chunk, and then the chunks' results. `chunkCount` must divide the reduced length.
/// It is fixed at compile time, so the result is the same for any number of threads.
layer::Tensor reduceInChunks(layer::Combiner combiner, layer::Tensor x, layer::AxesRef axes,
                             int64_t chunkCount);

/// The subscripts of an einsum operand.
using Labels = layer::IntVector;
inline Labels operator+(const Labels& first, const Labels& second) {
  return layer::concatDims(first, second);
}

struct LabeledTensor {
  layer::Tensor tensor;
  Labels labels;
};

/// Batch, group, input channel and output channel, and three labels for each spatial axis.
struct ConvLabels {
  enum : int8_t { n = -4, g, c, f };
  explicit ConvLabels(layer::ConvOp op) : rank(std::ssize(op.getStrides())) {}

  int64_t rank;
  Labels positions = layer::makeRange(0, rank);
  Labels taps = layer::makeRange(rank, 2 * rank);
  Labels phases = layer::makeRange(2 * rank, 3 * rank);
};

/// The filter taps of each phase of a strided convolution's input gradient, along one axis.
struct PhaseTaps {
  int64_t dilation, first, count;
};
PhaseTaps getPhaseTaps(layer::ConvOp op, size_t axis);

/// An instance expands one program.
class ContractionExpander {
 public:
  virtual ~ContractionExpander() = default;
  void expandProgram(Block& program);

 protected:
  /// `minChunkCount` is a lower bound from the caller of `emitEinsum`.
  virtual layer::Tensor expandReduction(layer::Combiner combiner, layer::Tensor x,
                                        layer::AxesRef axes, int64_t minChunkCount) = 0;
  virtual layer::Tensor expandMatmul(layer::Tensor lhs, layer::Tensor rhs) {
    return emitMatmul(lhs, rhs);
  }
  virtual layer::Tensor expandConv(layer::ConvOp op, layer::Tensor lhs, layer::Tensor rhs) {
    return emitDirectConv(op, lhs, rhs);
  }

  /// Sums a · b over `summed`. The sum has the axes `kept` in memory, and `result` as a tensor.
  layer::Tensor emitEinsum(const LabeledTensor& a, const LabeledTensor& b, const Labels& kept,
                           const Labels& summed, const Labels& result, int64_t minChunkCount = 1);
  layer::Tensor emitMatmul(layer::Tensor lhs, layer::Tensor rhs, int64_t minChunkCount = 1);
  layer::Tensor emitDirectConv(layer::ConvOp op, layer::Tensor lhs, layer::Tensor rhs,
                               int64_t minChunkCount = 1);
  /// [n, g, c, positions..., taps...]
  layer::Tensor unfoldWindows(layer::Tensor x, layer::ShapeRef positions, layer::ShapeRef taps,
                              const layer::ConvGeometry& geometry);

 private:
  layer::Tensor emitPhasedInputGradient(layer::ConvOp op, layer::Tensor dy, layer::Tensor w);

  /// A convolution and its weight gradient share one padded copy of their input.
  std::map<std::tuple<const void*, layer::Shape, layer::Shape>, Value> paddedInputs;
};

}  // namespace onnxc
