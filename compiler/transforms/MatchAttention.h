// Recognizes attention in any spelling, for the passes that rewrite it.
#pragma once

#include "compiler/transforms/IntervalAnalysis.h"

namespace onnxc::layer {

/// softmax(Q·Kᵀ)·V, with any elementwise ops before the softmax, and dropout after it.
struct Attention {
  MatMulOp scores;  ///< Null if the softmax's input has another source, or other users.
  SoftmaxOp softmax;
  Value weights;  ///< The softmax, or PyTorch's guard against its NaNs.
  MatMulOp output;
};
SmallVector<Attention> findAttentions(Block& program);

/// A range of indices along an axis.
struct Span {
  int64_t start, size;
};

/// The range of keys, in multiples of `step`, outside which these queries' softmax is exactly 0.
Span findVisibleKeys(IntervalAnalysis& bounds, Value scores, Span queries, int64_t step);

inline bool keepsMatrices(ReshapeOp op) {
  return getShape(op).size() >= 2 &&
         getShape(op).take_back(2) == getShape(op.getInput()).take_back(2);
}

/// Tensor cores take 16 elements at a time.
inline bool isFusibleHeadSize(int64_t size, int64_t maxSize) {
  return size % 16 == 0 && size <= maxSize;
}

}  // namespace onnxc::layer
