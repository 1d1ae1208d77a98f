// Activation functions that are shared by their own operators and by recurrent cells.
#pragma once

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {

inline Tensor leakyRelu(Tensor x, Operand slope) { return select(x > 0, x, slope * x); }

/// The inner select keeps exp from overflowing in the unselected branch, for a finite gradient.
inline Tensor elu(Tensor x, double alpha) {
  return select(x > 0, x, alpha * expm1(select(x > 0, 0, x)));
}

inline Tensor hardSigmoid(Tensor x, double alpha, double beta) {
  return clamp(alpha * x + beta, 0, 1);
}

inline Tensor thresholdedRelu(Tensor x, double alpha) { return select(x > alpha, x, 0); }
inline Tensor softsign(Tensor x) { return x / (1 + abs(x)); }

}  // namespace onnxc::lower
