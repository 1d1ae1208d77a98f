// Functions composed from `layer` ops, with numerically stable values and gradients.
#pragma once

#include <numbers>

#include "dialects/layer/Tensor.h"

namespace onnxc::layer {

inline constexpr double infinity = std::numeric_limits<double>::infinity();
using std::numbers::pi;

//===- Elementwise ----------------------------------------------------------------------------===//

/// The value of `y`, with a custom `derivative` with respect to `x`.
inline Tensor withDerivative(Tensor y, Tensor x, Tensor derivative) {
  return detach(y, x * detach(derivative));
}

inline Tensor toFloat(Tensor x) { return convert(x, Element::F32); }
inline Tensor toInteger(Tensor x) { return convert(x, Element::I64); }
inline Tensor square(Tensor x) { return x * x; }
inline Tensor ceil(Tensor x) { return -floor(-x); }
inline Tensor isNaN(Tensor x) { return notEqual(x, x); }
Tensor sign(Tensor x);
/// The gradient is 0 beyond the bounds, and unless `isInclusive` at them too.
Tensor clamp(Tensor x, Operand low, Operand high, bool isInclusive = false);
Tensor softplus(Tensor x);
Tensor pow(Tensor base, double exponent);
Tensor pow(Tensor base, Tensor exponent);
Tensor atan(Tensor x);

//===- Along axes -----------------------------------------------------------------------------===//

/// The shape as a 1-D tensor. The batch axis counts only valid rows.
Tensor shapeTensor(Tensor x);
/// The number of elements along `axes`, as a float scalar that counts only valid rows.
Tensor countAlong(Tensor x, AxesRef axes);
Tensor mean(Tensor x, AxesRef axes);
/// Repeats the result of reducing `x` along `axes` back to the shape of `x`.
inline Tensor unreduce(Tensor reduced, Tensor x, AxesRef axes) {
  return broadcast(reduced, x.shape(), axes);
}
/// `x` minus its maximum along `axes`, so that `exp` cannot overflow. The maximum has no gradient.
Tensor subtractMax(Tensor x, AxesRef axes);
/// The row-major index within `axes` of each element of `shape`, as a float.
Tensor makeLinearIndices(Builder& builder, ShapeRef shape, AxesRef axes);
/// The index within `axes` of the first, or last, maximum or minimum, as a float.
Tensor argExtreme(Combiner combiner, Tensor x, AxesRef axes, bool last = false);
/// True where the index along the new `axis` equals `index`.
Tensor oneHot(Tensor index, int64_t axis, int64_t depth);

}  // namespace onnxc::layer
