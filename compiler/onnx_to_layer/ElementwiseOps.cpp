// Lowers arithmetic, comparisons, logic and the elementary functions.
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

/// Before opset 7, the attribute `axis` aligns the second operand with the first.
Tensor getSecondOperand(Node& node) {
  Tensor x = node.getInput(0);
  Tensor y = node.getInput(1);
  if (!node.getFlag("broadcast") || !node.hasAttr("axis")) return y;
  return unsqueeze(y, makeRange(y.rank(), x.rank() - node.getAxis(x)));
}

/// Narrow integers are stored in 64 bits, so their arithmetic must wrap explicitly.
Tensor wrapInteger(Node& node, Tensor y) { return y.isFloat() ? y : castTo(y, node.getType(0)); }

template <Tensor (*Function)(Tensor)>
Outputs lowerUnary(Node& node) {
  return wrapInteger(node, Function(node.getInput(0)));
}

template <Map Kind>
Outputs lowerBinary(Node& node) {
  Tensor y = map(Kind, {node.getInput(0), getSecondOperand(node)});
  return y.element() == Element::I64 ? wrapInteger(node, y) : y;
}

template <Map Kind>
Outputs lowerSwapped(Node& node) {
  return map(Kind, {getSecondOperand(node), node.getInput(0)});
}

template <Map Kind>
Tensor combineInputs(Node& node) {
  Tensor y = node.getInput(0);
  for (size_t index = 1; index < node.inputs.size(); ++index)
    y = map(Kind, {y, node.getInput(index)});
  return y;
}

Tensor negate(Tensor x) { return -x; }
Tensor reciprocal(Tensor x) { return 1 / x; }
Tensor complement(Tensor x) { return x ^ -1; }
Tensor tan(Tensor x) { return sin(x) / cos(x); }
Tensor sinh(Tensor x) { return 0.5 * expm1(x) - 0.5 * expm1(-x); }
Tensor cosh(Tensor x) { return 0.5 * exp(x) + 0.5 * exp(-x); }
Tensor atanh(Tensor x) { return 0.5 * (log1p(x) - log1p(-x)); }

Tensor asin(Tensor x) {
  Tensor cosine = sqrt((1 - x) * (1 + x));
  return withDerivative(atan(x / cosine), x, 1 / cosine);
}

Tensor acos(Tensor x) {
  return withDerivative(2 * atan(sqrt((1 - x) / (1 + x))), x, -1 / sqrt((1 - x) * (1 + x)));
}

/// Exporters write `logsigmoid` as the logarithm of a sigmoid, which underflows to log(0).
Tensor computeStableLog(Tensor x) {
  if (auto op = x.getDefiningOp<MapOp>(); op && op.getKind() == Map::Sigmoid)
    return -softplus(-x.builder().wrap(op.getInputs()[0]));
  if (auto op = x.getDefiningOp<SoftmaxOp>(); op && !op.getLog())
    return softmax(x.builder().wrap(op.getInput()), op.getAxis(), /*log=*/true);
  return log(x);
}

/// Looks through views, and through multiplication or division by a compile-time constant.
Tensor stripScaling(Tensor x) {
  while (true) {
    Operation* op = x.value().getDefiningOp();
    SmallVector<Tensor> operands = x.builder().wrap(op->getOperands());
    auto map = dyn_cast<MapOp>(op);
    bool isScaled = map && (map.getKind() == Map::Mul || map.getKind() == Map::Div) &&
                    evaluateStatic(operands[1]);
    if (!isScaled && !isa<ReshapeOp, BroadcastOp, TieShapeOp>(op)) return x;
    x = operands[0];
  }
}

/// The operand of a sum or a mean; null for anything else.
Tensor matchSum(Tensor x) {
  auto op = stripScaling(x).getDefiningOp<ReduceOp>();
  return op && op.getCombiner() == Combiner::Add ? x.builder().wrap(op.getInput()) : Tensor();
}

/// Whether `x` is a multiple of sum((v - mean(v))²).
bool isVariance(Tensor x) {
  Tensor squares = matchSum(x);
  auto multiplication = squares ? squares.getDefiningOp<MapOp>() : MapOp();
  if (!multiplication || multiplication.getKind() != Map::Mul ||
      !llvm::all_equal(multiplication.getInputs()))
    return false;
  auto difference = multiplication.getInputs()[0].getDefiningOp<MapOp>();
  return difference && difference.getKind() == Map::Sub &&
         matchSum(x.builder().wrap(difference.getInputs()[1]));
}

/// Exporters write `std` as the root of a variance. As in PyTorch, its gradient at 0 is 0.
Tensor computeStableSqrt(Tensor x) {
  Tensor y = sqrt(x);
  return isVariance(x) ? withDerivative(y, x, select(y > 0, 0.5 / y, 0)) : y;
}

/// Beyond this, x² + 1 is x², and soon overflows.
constexpr double largeMagnitude = 1e9;

Tensor asinh(Tensor x) {
  Tensor a = abs(x);
  Tensor root = sqrt(1 + a * a);
  Tensor y = select(a > largeMagnitude, log(a) + std::numbers::ln2, log1p(a + a * a / (1 + root)));
  return withDerivative(sign(x) * y, x, 1 / root);
}

Tensor acosh(Tensor x) {
  Tensor root = sqrt(x - 1) * sqrt(x + 1);
  return withDerivative(select(x > largeMagnitude, log(x) + std::numbers::ln2, log1p(x - 1 + root)),
                        x, 1 / root);
}

/// By repeated squaring. Any larger exponent overflows unless the base is 0 or ±1.
Tensor computeIntegerPower(Tensor base, Tensor exponent) {
  Tensor bits = minimum(abs(exponent), 62 + (exponent & 1) + 64);
  Tensor y = fullLike(base, 1);
  Tensor factor = base;
  for (int bit = 1; bit < 128; bit *= 2, factor = square(factor))
    y = select(notEqual(bits & bit, 0), y * factor, y);
  return select((exponent < 0) & notEqual(abs(base), 1), 0, y);
}

Outputs lowerPow(Node& node) {
  Tensor base = node.getInput(0);
  Tensor exponent = getSecondOperand(node);
  if (!base.isFloat()) {
    Tensor y = computeIntegerPower(base, toInteger(exponent));
    if (exponent.isFloat())  // An integer exponent must not truncate 7.9999995 to 7.
      y = select(equal(floor(exponent), exponent), y, toInteger(pow(toFloat(base), exponent)));
    return wrapInteger(node, y);
  }
  std::optional<Array> constant = exponent.size() == 1 ? evaluateStatic(exponent) : std::nullopt;
  if (!constant) return pow(base, toFloat(exponent));
  return broadcastTo(pow(base, constant->toFloats()[0]),
                     broadcastShapes(base.shape(), exponent.shape()));
}

/// Without `fmod`, the result has the sign of the divisor.
Outputs lowerMod(Node& node) {
  Tensor divisor = node.getInput(1);
  Tensor remainder = node.getInput(0) % divisor;
  if (node.getFlag("fmod")) return remainder;
  return select(notEqual(remainder, 0) & ((remainder < 0) ^ (divisor < 0)), remainder + divisor,
                remainder);
}

Outputs lowerBitShift(Node& node) {
  bool isLeft = node.getChoice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  return isLeft ? lowerBinary<Map::ShiftLeft>(node) : lowerBinary<Map::ShiftRight>(node);
}

Outputs lowerIsInf(Node& node) {
  Tensor x = node.getInput(0);
  return (equal(x, infinity) & node.getFlag("detect_positive")) |
         (equal(x, -infinity) & node.getFlag("detect_negative"));
}

Outputs lowerClip(Node& node) {
  Tensor x = node.getInput(0);
  auto getBound = [&](size_t index, StringRef name, double fallback) -> Operand {
    if (node.hasInput(index)) return node.getScalar(index);
    return node.getFloat(name, fallback);
  };
  bool isQuantized = onnx::getTypeInfo(node.getType(0)).element != Element::F32;
  return clamp(x, getBound(1, "min", -infinity), getBound(2, "max", infinity),
               node.getFlag("inclusive_bounds") || isQuantized);
}

Outputs lowerMean(Node& node) { return combineInputs<Map::Add>(node) / node.inputs.size(); }
Outputs lowerWhere(Node& node) {
  return select(node.getInput(0), node.getInput(1), node.getInput(2));
}

}  // namespace

OperatorGroup getElementwiseOps() {
  return {
      "Elementwise",
      {{"Abs", lowerUnary<abs>},
       {"Acos", lowerUnary<acos>},
       {"Acosh", lowerUnary<acosh>},
       {"Add", lowerBinary<Map::Add>},
       {"And", lowerBinary<Map::And>},
       {"Asin", lowerUnary<asin>},
       {"Asinh", lowerUnary<asinh>},
       {"Atan", lowerUnary<atan>},
       {"Atanh", lowerUnary<atanh>},
       {"BitShift", lowerBitShift},
       {"BitwiseAnd", lowerBinary<Map::And>},
       {"BitwiseNot", lowerUnary<complement>},
       {"BitwiseOr", lowerBinary<Map::Or>},
       {"BitwiseXor", lowerBinary<Map::Xor>},
       {"Ceil", lowerUnary<ceil>},
       {"Clip", lowerClip,
        "A value that equals a bound has no gradient, unless the file records `torch.clamp`"},
       {"Cos", lowerUnary<cos>},
       {"Cosh", lowerUnary<cosh>},
       {"Div", lowerBinary<Map::Div>, "An integer divided by 0 is 0"},
       {"Equal", lowerBinary<Map::Equal>},
       {"Erf", lowerUnary<erf>},
       {"Exp", lowerUnary<exp>},
       {"Floor", lowerUnary<floor>},
       {"Greater", lowerSwapped<Map::Less>},
       {"GreaterOrEqual", lowerSwapped<Map::LessEqual>},
       {"IsInf", lowerIsInf},
       {"IsNaN", [](Node& node) -> Outputs { return isNaN(node.getInput(0)); }},
       {"Less", lowerBinary<Map::Less>},
       {"LessOrEqual", lowerBinary<Map::LessEqual>},
       {"Log", lowerUnary<computeStableLog>},
       {"Max", adaptLowering<combineInputs<Map::Max>>},
       {"Mean", lowerMean},
       {"Min", adaptLowering<combineInputs<Map::Min>>},
       {"Mod", lowerMod},
       {"Mul", lowerBinary<Map::Mul>},
       {"Neg", lowerUnary<negate>},
       {"Not", lowerUnary<logicalNot>},
       {"Or", lowerBinary<Map::Or>},
       {"Pow", lowerPow},
       {"Reciprocal", lowerUnary<reciprocal>},
       {"Round", lowerUnary<round>},
       {"Sign", lowerUnary<sign>},
       {"Sin", lowerUnary<sin>},
       {"Sinh", lowerUnary<sinh>},
       {"Sqrt", lowerUnary<computeStableSqrt>, "The root of a variance of 0 has a gradient of 0"},
       {"Sub", lowerBinary<Map::Sub>},
       {"Sum", adaptLowering<combineInputs<Map::Add>>},
       {"Tan", lowerUnary<tan>},
       {"Where", lowerWhere},
       {"Xor", lowerBinary<Map::Xor>}}};
}

}  // namespace onnxc::lower
