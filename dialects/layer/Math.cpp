// Composes the functions of Math.h.
#include "dialects/layer/Math.h"

#include <cmath>

namespace onnxc::layer {

Tensor sign(Tensor x) {
  Tensor one = fullLike(x, 1);
  return detach(select(x > 0, one, select(x < 0, -one, x)));
}

Tensor clamp(Tensor x, Operand low, Operand high, bool isInclusive) {
  Tensor y = detach(minimum(maximum(x, low), high));
  if (isInclusive) return detach(y, select(x > high, high, select(x < low, low, x)));
  return detach(y, select(y >= high, high, select(y <= low, low, x)));
}

Tensor softplus(Tensor x) { return withDerivative(relu(x) + log1p(exp(-abs(x))), x, sigmoid(x)); }

/// |base| to the power, with the sign and the special cases of C's `pow`.
static Tensor powFloat(Tensor base, Tensor exponent) {
  Tensor magnitude = exp(exponent * log(abs(base)));
  Tensor isInteger = equal(floor(exponent), exponent);
  Tensor isOdd = equal(abs(exponent % 2), 1);
  Tensor negative = select(isInteger, select(isOdd, -magnitude, magnitude), NAN);
  return select(equal(exponent, 0) | equal(base, 1), 1, select(base < 0, negative, magnitude));
}

Tensor pow(Tensor base, double exponent) {
  constexpr double maxUnrolledExponent = 64;
  if (exponent == 0) return fullLike(base, 1);
  if (std::abs(exponent) > maxUnrolledExponent || 2 * exponent != std::round(2 * exponent))
    return pow(base, fullLike(base, exponent));
  if (exponent < 0) return 1 / pow(base, -exponent);
  if (exponent == 0.5) return sqrt(base);
  if (exponent == 1) return base;
  if (exponent != std::round(exponent))  // The product rule would give 0 · ∞ for a base of 0.
    return withDerivative(pow(base, exponent - 0.5) * sqrt(base), base,
                          exponent * pow(base, exponent - 1));
  Tensor even = square(pow(base, std::floor(exponent / 2)));
  return std::fmod(exponent, 2) == 0 ? even : even * base;
}

Tensor pow(Tensor base, Tensor exponent) {
  Tensor y = powFloat(base, exponent);
  Tensor baseDerivative = select(equal(exponent, 0), 0, exponent * powFloat(base, exponent - 1));
  Tensor exponentDerivative = select(equal(base, 0), 0, y * log(base));
  return detach(y, base * detach(baseDerivative) + exponent * detach(exponentDerivative));
}

// atan(z) = 2 atan(z / (1 + √(1 + z²))). Twice takes |z| from 1 to below 0.2, where the Taylor
// series is exact to 1e-10 by its sixth term.
Tensor atan(Tensor x) {
  Tensor isSteep = abs(x) > 1;
  Tensor z = select(isSteep, -1 / x, x);
  for (int halving = 0; halving < 2; ++halving) z = z / (1 + sqrt(1 + z * z));
  Tensor series = fullLike(z, 0);
  for (int power = 11; power > 0; power -= 2) series = 4.0 / power - z * z * series;
  return withDerivative(z * series + select(isSteep, sign(x) * (pi / 2), 0), x, 1 / (1 + x * x));
}

Tensor shapeTensor(Tensor x) {
  auto sizes = map_to_vector(makeRange(0, x.rank()), [&](int64_t axis) { return extent(x, axis); });
  return sizes.empty() ? x.builder().integers({}) : stack(sizes, 0);
}

Tensor countAlong(Tensor x, AxesRef axes) {
  Tensor total = x.builder().integer(1);
  for (int64_t axis : axes) total = total * extent(x, axis);
  return toFloat(total);
}

Tensor mean(Tensor x, AxesRef axes) {
  return sum(x, axes) / convert(countAlong(x, axes), x.element());
}

Tensor subtractMax(Tensor x, AxesRef axes) {
  return x - unreduce(detach(reduce(Combiner::Max, x, axes)), x, axes);
}

Tensor makeLinearIndices(Builder& builder, ShapeRef shape, AxesRef axes) {
  constexpr int64_t maxExactFloat = 1 << 24;
  require(countElements(selectDims(shape, axes)) <= maxExactFloat,
          "float32 indexes at most {} elements exactly, but the shape is {}", maxExactFloat, shape);
  Tensor position;
  for (int64_t axis : axes) {
    Tensor coordinate = builder.iota(shape, axis);
    position = position ? position * shape[axis] + coordinate : coordinate;
  }
  return position ? position : builder.full(0, shape);
}

Tensor argExtreme(Combiner combiner, Tensor x, AxesRef axes, bool last) {
  Tensor isExtreme = equal(x, unreduce(reduce(combiner, x, axes), x, axes));
  // If a NaN makes every comparison false, the result is still a valid index.
  int64_t fallback = last ? 0 : countElements(selectDims(x.shape(), axes)) - 1;
  return reduce(last ? Combiner::Max : Combiner::Min,
                select(isExtreme, makeLinearIndices(x.builder(), x.shape(), axes), fallback), axes);
}

Tensor oneHot(Tensor index, int64_t axis, int64_t depth) {
  Shape shape(index.shape());
  shape.insert(shape.begin() + axis, depth);
  return equal(makeLinearIndices(index.builder(), shape, axis),
               broadcast(toFloat(index), shape, axis));
}

}  // namespace onnxc::layer
