// Approximations of exp, tanh, erf, sin and cos, for which MLIR's are slow or inexact at large
// arguments. All are within a few ulp, and propagate NaN.
#include "codegen/MathApproximations.h"

#include <numbers>

#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace onnxc {
namespace {

/// A float, a double or a vector of them, with arithmetic operators.
struct FloatValue {
  ImplicitLocOpBuilder& builder;
  Value value;

  template <typename Op, typename... Arguments>
  FloatValue create(Arguments... arguments) const {
    return {builder, builder.create<Op>(arguments...)};
  }
  /// The type with as many lanes as this.
  Type getTypeLike(Type element) const {
    auto vector = dyn_cast<VectorType>(value.getType());
    return vector ? vector.clone(element) : element;
  }
  FloatValue createSplat(TypedAttr scalar) const {
    auto vector = dyn_cast<VectorType>(getTypeLike(scalar.getType()));
    return create<arith::ConstantOp>(vector ? TypedAttr(DenseElementsAttr::get(vector, scalar))
                                            : scalar);
  }
  FloatValue createConstant(double constant) const {
    return createSplat(builder.getFloatAttr(getElementTypeOrSelf(value), constant));
  }
  FloatValue operator*(FloatValue other) const { return create<arith::MulFOp>(value, other.value); }
  FloatValue operator/(FloatValue other) const { return create<arith::DivFOp>(value, other.value); }
  FloatValue operator-(FloatValue other) const { return create<arith::SubFOp>(value, other.value); }
  FloatValue operator*(double other) const { return *this * createConstant(other); }
  FloatValue operator+(double other) const { return *this - -other; }
  FloatValue operator-(double other) const { return *this - createConstant(other); }
};

FloatValue fma(FloatValue a, FloatValue b, FloatValue c) {
  return a.create<math::FmaOp>(a.value, b.value, c.value);
}
FloatValue roundEven(FloatValue x) { return x.create<math::RoundEvenOp>(x.value); }

/// `bound` where `predicate(bound, x)` holds, and otherwise `x`, which may be NaN.
FloatValue applyBound(FloatValue x, arith::CmpFPredicate predicate, double bound) {
  Value boundValue = x.createConstant(bound).value;
  return x.create<arith::SelectOp>(x.create<arith::CmpFOp>(predicate, boundValue, x.value).value,
                                   boundValue, x.value);
}
FloatValue clampAbove(FloatValue x, double max) {
  return applyBound(x, arith::CmpFPredicate::OLT, max);
}
FloatValue clamp(FloatValue x, double min, double max) {
  return clampAbove(applyBound(x, arith::CmpFPredicate::OGT, min), max);
}

/// The coefficients start with the constant.
FloatValue evaluatePolynomial(FloatValue x, ArrayRef<double> coefficients) {
  if (coefficients.size() == 1) return x.createConstant(coefficients[0]);
  FloatValue higher = evaluatePolynomial(x, coefficients.drop_front());
  return fma(higher, x, x.createConstant(coefficients[0]));
}

/// The integer n nearest to x · factor, and 2ⁿ⁻¹. Halving lets n reach 128, and the minimum n gives
/// zero.
std::pair<FloatValue, FloatValue> reduceRange(FloatValue x, double factor) {
  // Adding this rounds to an integer, and leaves the exponent of 2ⁿ⁻¹ in the lowest bits.
  constexpr double rounder = 0x1.8p23 + 126;
  FloatValue rounded = fma(x, x.createConstant(factor), x.createConstant(rounder));
  Value bits =
      x.create<arith::BitcastOp>(x.getTypeLike(x.builder.getI32Type()), rounded.value).value;
  bits =
      x.builder.create<arith::ShLIOp>(bits, x.createSplat(x.builder.getI32IntegerAttr(23)).value);
  return {rounded - rounder, x.create<arith::BitcastOp>(x.value.getType(), bits)};
}

/// 2 (eᵏʳ − 1) / r, where |k · r| ≤ ln 2 / 2.
FloatValue approximateGrowth(FloatValue r, double k) {
  std::array coefficients{2., 0.99999988, 0.333330422, 0.083336778, 0.01673742012, 0.00276292256};
  double power = 1;
  for (double& coefficient : coefficients) coefficient *= power *= k;
  return evaluatePolynomial(r, coefficients);
}

// eˣ = 2ⁿ⁻¹ · 2eʳ with x = n · ln 2 + r.
FloatValue exp(FloatValue unbounded) {
  FloatValue x = clamp(unbounded, -87.5, 89);
  auto [n, power] = reduceRange(x, std::numbers::log2e);
  constexpr double ln2High = 0.693359375;  // Few enough bits that multiplying it by n is exact.
  FloatValue r =
      fma(n, x.createConstant(ln2High - std::numbers::ln2), fma(n, x.createConstant(-ln2High), x));
  return fma(approximateGrowth(r, 1), r, x.createConstant(2)) * power;
}

// A minimax fit of the relative error, up to where erf rounds to 1. Beyond that the fit exceeds 1.
FloatValue erf(FloatValue unbounded) {
  FloatValue x = clamp(unbounded, -5, 5);
  FloatValue square = x * x;
  FloatValue odd = x * evaluatePolynomial(square, {1.12837911, 0.187900141, 0.0524800196,
                                                   0.0036740324, 0.000285676564, 2.10825533e-06});
  return clamp(odd / evaluatePolynomial(square, {1, 0.499855042, 0.113129966, 0.0147850979,
                                                 0.00114552455, 3.87317559e-05}),
               -1, 1);
}

// tanh x = m / (m + 2), with m = e²ˣ − 1. Near 1 the error of m cancels. The gradient depends on
// the distance to 1, which a rational fit's error of a few ulp would dominate.
FloatValue tanh(FloatValue x) {
  FloatValue magnitude = clampAbove(x.create<math::AbsFOp>(x.value), 10);
  auto [n, power] = reduceRange(magnitude, 2 * std::numbers::log2e);
  FloatValue r = fma(n, x.createConstant(-std::numbers::ln2 / 2), magnitude);
  FloatValue m = fma(power * r, approximateGrowth(r, 2),
                     fma(power, x.createConstant(2), x.createConstant(-1)));
  FloatValue y = m / (m + 2);
  FloatValue isNegative =
      x.create<arith::CmpFOp>(arith::CmpFPredicate::OLT, x.value, x.createConstant(0).value);
  return x.create<arith::SelectOp>(isNegative.value, x.create<arith::NegFOp>(y.value).value,
                                   y.value);
}

// With x = π·(k + shift) + r and |r| ≤ π/2, the result is ±sin r. Doubles keep r to a float's
// precision for |x| up to about 10⁸.
FloatValue approximateSinusoid(FloatValue x, double shift) {
  FloatValue halfTurns = x.create<arith::ExtFOp>(x.getTypeLike(x.builder.getF64Type()), x.value) *
                         std::numbers::inv_pi;
  FloatValue k = roundEven(halfTurns - shift);
  FloatValue r = (halfTurns - k - shift) * std::numbers::pi;
  SmallVector<double> taylor{1};
  for (int n = 2; n <= 12; n += 2) taylor.push_back(-taylor.back() / (n * (n + 1)));
  FloatValue isOdd = k.create<math::AbsFOp>((k - roundEven(k * 0.5) * 2).value);
  FloatValue sine = r * evaluatePolynomial(r * r, taylor);
  return x.create<arith::TruncFOp>(x.value.getType(),
                                   (sine * evaluatePolynomial(isOdd, {1, -2})).value);
}

FloatValue sin(FloatValue x) { return approximateSinusoid(x, 0); }
FloatValue cos(FloatValue x) { return approximateSinusoid(x, -0.5); }

template <typename Op, FloatValue (*approximate)(FloatValue)>
LogicalResult replaceOp(Op op, PatternRewriter& rewriter) {
  ImplicitLocOpBuilder builder(op.getLoc(), rewriter);
  rewriter.replaceOp(op, approximate({builder, op.getOperand()}).value);
  return success();
}

}  // namespace

MathApproximator::MathApproximator(MLIRContext* context) {
  RewritePatternSet set(context);
  populateMathPolynomialApproximationPatterns(set, [](StringRef name) {
    name.consume_front("math.");
    return is_contained<StringRef>({"expm1", "log", "log1p"}, name);
  });
  set.add(replaceOp<math::ExpOp, exp>)
      .add(replaceOp<math::ErfOp, erf>)
      .add(replaceOp<math::TanhOp, tanh>);
  set.add(replaceOp<math::SinOp, sin>).add(replaceOp<math::CosOp, cos>);
  patterns = std::move(set);
}

void MathApproximator::expandOps(Block& block) const {
  auto ops = to_vector(make_pointer_range(block));
  (void)applyOpPatternsGreedily(ops, patterns,
                                GreedyRewriteConfig()
                                    .setStrictness(GreedyRewriteStrictness::ExistingAndNewOps)
                                    .enableFolding(false));
}

}  // namespace onnxc
