// Lowers casts and quantization. Every float is stored as f32 and every integer as i64, so a
// narrower type is emulated by rounding or wrapping.
#include <cmath>

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

using onnx::getTypeInfo;

/// The layout of a binary floating-point type.
struct FloatFormat {
  int fractionBits;
  int exponentBits;

  int getBias() const { return (1 << (exponentBits - 1)) - 1; }
};

FloatFormat getFloatFormat(DataType type) {
  require(type != DataType::Double,
          "cannot reinterpret the bits of a double, since doubles are computed as float32");
  if (type == DataType::Float) return {23, 8};
  return type == DataType::Float16 ? FloatFormat{10, 5} : FloatFormat{7, 8};
}

/// The largest power of two, among the normal numbers, that is at most `a`; and its exponent field.
/// A binary search, since exp and log are not exact.
std::pair<Tensor, Tensor> findBinade(Tensor a, FloatFormat format) {
  Tensor power = fullLike(a, std::ldexp(1, 1 - format.getBias()));
  Tensor field = fullLike(a, 1);
  for (int step = format.getBias() + 1; step > 0; step /= 2) {
    Tensor next = power * std::ldexp(1, step / 2) * std::ldexp(1, step - step / 2);
    Tensor fits = (next <= a) & (field + step <= 2 * format.getBias());
    power = select(fits, next, power);
    field = select(fits, field + step, field);
  }
  return {power, field};
}

Tensor roundToFormat(Tensor x, FloatFormat format) {
  Tensor power = findBinade(abs(x), format).first;
  double steps = std::ldexp(1, format.fractionBits);
  Tensor y = round(x / power * steps) / steps * power;
  return select(abs(y) >= std::ldexp(1, format.getBias() + 1), x * infinity, y);
}

Tensor encodeFloat(Tensor x, FloatFormat format) {
  Tensor a = abs(x);
  auto [power, field] = findBinade(a, format);
  int64_t implicitBit = int64_t{1} << format.fractionBits;
  int64_t infinityBits = (2 * format.getBias() + 1) * implicitBit;
  Tensor finite = toInteger(field - 1) * implicitBit + toInteger(a / power * implicitBit);
  Tensor magnitude =
      select(a < infinity, finite, toInteger(isNaN(x)) * (implicitBit / 2) + infinityBits);
  return magnitude +
         (toInteger((x < 0) | (1 / x < 0)) << (format.fractionBits + format.exponentBits));
}

Tensor decodeFloat(Tensor bits, FloatFormat format) {
  int64_t implicitBit = int64_t{1} << format.fractionBits;
  Tensor field = (bits >> format.fractionBits) & (2 * format.getBias() + 1);
  Tensor fraction = toFloat(bits & (implicitBit - 1)) / implicitBit;
  std::vector<double> powers;
  for (int exponent = 0; exponent <= 2 * format.getBias() + 1; ++exponent)
    powers.push_back(std::ldexp(1, std::max(exponent, 1) - format.getBias()));
  powers.back() = infinity;
  Tensor a = (fraction + toFloat(field > 0)) * gather(bits.builder().floats(powers), field, 0);
  a = select(equal(a, infinity) & (fraction > 0), NAN, a);
  return select(equal((bits >> (format.fractionBits + format.exponentBits)) & 1, 0), a, -a);
}

std::pair<double, double> getIntegerLimits(DataType type) {
  onnx::TypeInfo info = getTypeInfo(type);
  require(info.element == Element::I64, "cannot quantize to {}; expected an integer type",
          stringifyDataType(type).str());
  double lowest = info.isSigned ? -std::ldexp(1, info.bits - 1) : 0;
  return {lowest, lowest + std::ldexp(1, info.bits) - 1};
}

OnnxValue castInput(Node& node, DataType type) {
  Tensor x = node.getInput(0);
  if (type == node.getType(0)) return node.getValue(0);
  if (node.getValue(0).surrogate && getTypeInfo(type).element == Element::F32)
    return {node.getFloatInput(0), type};
  onnx::TypeInfo from = getTypeInfo(node.getType(0));
  onnx::TypeInfo to = getTypeInfo(type);
  if (from.element == to.element && from.bits < to.bits && to.isSigned) return {x, type};
  // Training keeps all of f32's precision, as it does for the weights.
  if (node.program.isExact && to.element == Element::F32 && to.bits == 16)
    return {roundToFormat(toFloat(x), getFloatFormat(type)), type};
  return {castTo(x, type), type};
}

Outputs lowerCast(Node& node) { return castInput(node, onnx::toDataType(node.getInt("to"))); }
Outputs lowerCastLike(Node& node) { return castInput(node, node.getType(1)); }

Outputs lowerBitCast(Node& node) {
  DataType type = onnx::toDataType(node.getInt("to"));
  require(getTypeInfo(type).bits == getTypeInfo(node.getType(0)).bits,
          "cannot reinterpret {} as {}, whose bit width differs",
          stringifyDataType(node.getType(0)).str(), stringifyDataType(type).str());
  Tensor x = node.getInput(0);
  if (type == node.getType(0)) return x;
  Tensor bits = x.isFloat() ? encodeFloat(x, getFloatFormat(node.getType(0))) : toInteger(x);
  bool isToFloat = getTypeInfo(type).element == Element::F32;
  return OnnxValue(isToFloat ? decodeFloat(bits, getFloatFormat(type)) : castTo(bits, type), type);
}

/// A scale or zero point, which is per tensor, per index along `axis`, or per block along it.
Tensor getQuantizationParameter(Node& node, size_t index) {
  Tensor x = node.getInput(0);
  if (!node.hasInput(index)) return node.builder.full(0);
  Tensor values = toFloat(node.getInput(index));
  if (values.size() == 1) return reshape(values, {});
  int64_t axis = node.getAxis(x, 1);
  if (!node.getFlag("block_size")) return broadcastInDim(values, x.shape(), axis);
  Tensor block = node.builder.iota(x.dim(axis), 0, Element::I64) / node.getInt("block_size");
  return gather(values, block, axis);
}

Outputs lowerQuantizeLinear(Node& node) {
  DataType type =
      node.hasInput(2) ? node.getType(2) : node.getDataType("output_dtype", DataType::UInt8);
  return quantize(toFloat(node.getInput(0)), getQuantizationParameter(node, 1),
                  getQuantizationParameter(node, 2), type);
}

Outputs lowerDequantizeLinear(Node& node) {
  return OnnxValue((node.getFloatInput(0) - getQuantizationParameter(node, 2)) *
                       getQuantizationParameter(node, 1),
                   node.getDataType("output_dtype", node.getType(1)));
}

Outputs lowerDynamicQuantizeLinear(Node& node) {
  Tensor x = node.getInput(0);
  Tensor low = minimum(reduce(Combiner::Min, detach(x), makeRange(0, x.rank())), 0);
  Tensor high = maximum(reduce(Combiner::Max, detach(x), makeRange(0, x.rank())), 0);
  Tensor scale = select(equal(high, low), 1, high - low) / 255;
  OnnxValue zeroPoint = quantize(-low, scale, node.builder.full(0), DataType::UInt8);
  return {quantize(x, scale, toFloat(zeroPoint.tensor), DataType::UInt8), scale,
          OnnxValue(zeroPoint.tensor, zeroPoint.type)};
}

}  // namespace

Tensor castTo(Tensor x, DataType type) {
  onnx::TypeInfo info = getTypeInfo(type);
  Tensor y = convert(x, info.element);
  if (info.element != Element::I64 || info.bits == 64 || x.element() == Element::Bool) return y;
  double lowest = getIntegerLimits(type).first;
  return ((y - lowest) & (std::ldexp(1, info.bits) - 1)) + lowest;
}

OnnxValue quantize(Tensor x, Tensor scale, Tensor zeroPoint, DataType type) {
  auto [lowest, highest] = getIntegerLimits(type);
  Tensor scaled = x / scale;
  Tensor rounded = round(scaled) + zeroPoint;
  Tensor clamped = clamp(rounded, lowest, highest);
  OnnxValue result(toInteger(clamped), type);
  result.surrogate = detach(clamped, select(equal(clamped, rounded), scaled, 0));
  return result;
}

void propagateSurrogate(const Operator& entry, Node& node, OnnxValue& output) {
  static constexpr std::array<StringRef, 17> differentiableOperators = {
      "Clip",    "Concat", "ConvInteger", "Expand",    "Flatten",      "Gather",
      "MaxPool", "Pad",    "Reshape",     "Slice",     "Squeeze",      "Tile",
      "Max",     "Min",    "Transpose",   "Unsqueeze", "MatMulInteger"};
  if (none_of(node.inputs, [](const OnnxValue& input) { return !!input.surrogate; }) ||
      output.tensor.isFloat() || !is_contained(differentiableOperators, entry.name))
    return;
  // The same operator on floats. Only quantized operands are as narrow as 16 bits.
  Outputs inputs(node.inputs.begin(), node.inputs.end());
  for (auto [index, input] : enumerate(inputs))
    if (input.tensor && getTypeInfo(input.type).bits <= 16)
      input.tensor = node.getFloatInput(index);
  Node onFloats(node.op, inputs, node.program);
  output.surrogate = entry.lower(onFloats)[0].tensor;
}

OperatorGroup getConversionOps() {
  return {"Conversions",
          {{"BitCast", lowerBitCast, "Not to or from double"},
           {"Cast", lowerCast, "Rounds to 16 bits only with `--loss none`"},
           {"CastLike", lowerCastLike},
           {"DequantizeLinear", lowerDequantizeLinear},
           {"DynamicQuantizeLinear", lowerDynamicQuantizeLinear},
           {"QuantizeLinear", lowerQuantizeLinear,
            "The gradient passes straight through to where the integers become floats again, "
            "except for values that saturate"}}};
}

}  // namespace onnxc::lower
