// Evaluates `layer` ops with naive loops that mirror their definitions.
#include "dialects/layer/Evaluator.h"

#include <cmath>
#include <map>

namespace onnxc::layer {
namespace {

using Operands = ArrayRef<const Array*>;

Scalar convertScalar(Scalar x, Element from, Element to) {
  if (from == to) return x;
  if (to == Element::F32) return {.floating = static_cast<double>(x.integer)};
  if (to == Element::Bool)
    return {.integer = from == Element::F32 ? x.floating != 0 : x.integer != 0};
  if (from == Element::Bool) return x;
  if (std::isnan(x.floating)) return {.integer = 0};
  if (std::abs(x.floating) >= 0x1p63) return {.integer = x.floating > 0 ? INT64_MAX : INT64_MIN};
  return {.integer = static_cast<int64_t>(x.floating)};
}

double evaluateFloatMap(Map kind, double x, double y) {
  switch (kind) {
    case Map::Neg: return -x;
    case Map::Abs: return std::abs(x);
    case Map::Sqrt: return std::sqrt(x);
    case Map::Exp: return std::exp(x);
    case Map::Expm1: return std::expm1(x);
    case Map::Log: return std::log(x);
    case Map::Log1p: return std::log1p(x);
    case Map::Tanh: return std::tanh(x);
    case Map::Sigmoid: return 1 / (1 + std::exp(-x));
    case Map::Erf: return std::erf(x);
    case Map::Sin: return std::sin(x);
    case Map::Cos: return std::cos(x);
    case Map::Floor: return std::floor(x);
    case Map::Round: return std::nearbyint(x);
    case Map::Relu: return x < 0 ? 0 : x;
    case Map::Add: return x + y;
    case Map::Sub: return x - y;
    case Map::Mul: return x * y;
    case Map::Div: return x / y;
    case Map::Rem: return std::fmod(x, y);
    case Map::Max: return std::isnan(y) ? y : std::max(x, y);
    case Map::Min: return std::isnan(y) ? y : std::min(x, y);
    default: llvm_unreachable("the verifier allows no other kind on floats");
  }
}

int64_t evaluateIntegerMap(Map kind, int64_t x, int64_t y) {
  auto a = static_cast<uint64_t>(x);  // Unsigned arithmetic wraps.
  auto b = static_cast<uint64_t>(y);
  switch (kind) {
    case Map::Neg: return static_cast<int64_t>(-a);
    case Map::Abs: return static_cast<int64_t>(x < 0 ? -a : a);
    case Map::Relu: return std::max<int64_t>(x, 0);
    case Map::Hash:
      for (auto [shift, multiplier] : hashRounds) a = (a ^ a >> shift) * multiplier;
      return static_cast<int64_t>(a);
    case Map::Add: return static_cast<int64_t>(a + b);
    case Map::Sub: return static_cast<int64_t>(a - b);
    case Map::Mul: return static_cast<int64_t>(a * b);
    case Map::Div: return y == 0 || y == -1 ? static_cast<int64_t>(a * b) : x / y;
    case Map::Rem: return y == 0 || y == -1 ? 0 : x % y;
    case Map::Max: return std::max(x, y);
    case Map::Min: return std::min(x, y);
    case Map::And: return x & y;
    case Map::Or: return x | y;
    case Map::Xor: return x ^ y;
    case Map::ShiftLeft: return b < 64 ? static_cast<int64_t>(a << b) : 0;
    case Map::ShiftRight: return b < 64 ? static_cast<int64_t>(a >> b) : 0;
    default: llvm_unreachable("the verifier allows no other kind on integers");
  }
}

template <typename T>
bool compareScalars(Map kind, T x, T y) {
  if (kind == Map::Equal) return x == y;
  if (kind == Map::NotEqual) return x != y;
  return kind == Map::Less ? x < y : x <= y;
}

Scalar combineScalars(Combiner combiner, Scalar x, Scalar y, Element element) {
  constexpr std::array kinds = {Map::Add, Map::Mul, Map::Max, Map::Min};
  if (combiner == Combiner::Replace) return y;
  return evaluateMap(kinds[llvm::to_underlying(combiner)], {x, y}, element, element);
}

void multiplyAdd(Scalar& sum, Scalar x, Scalar y, Element element) {
  if (element == Element::F32)
    sum.floating += x.floating * y.floating;
  else
    sum = combineScalars(Combiner::Add, sum, combineScalars(Combiner::Mul, x, y, element), element);
}

void forEachIndex(ShapeRef shape, function_ref<void(IntArrayRef)> visit) {
  IntVector index(shape.size());
  for (int64_t remaining = countElements(shape); remaining > 0; --remaining) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

/// result[i] = input[source(i)]
void copyView(Array& result, const Array& input, function_ref<IntVector(IntArrayRef)> source) {
  forEachIndex(result.shape, [&](IntArrayRef i) { result.at(i) = input.at(source(i)); });
}

IntVector getStridedIndex(IntArrayRef index, IntArrayRef starts, IntArrayRef steps) {
  IntVector position;
  for (auto [i, start, step] : zip(index, starts, steps)) position.push_back(start + i * step);
  return position;
}

/// The image index of the window element [b..., o..., k...].
IntVector getWindowIndex(IntArrayRef index, IntArrayRef strides, IntArrayRef dilations) {
  size_t count = strides.size();
  IntVector position(index.drop_back(2 * count));
  for (auto [o, k, stride, dilation] :
       zip(index.take_back(2 * count), index.take_back(count), strides, dilations))
    position.push_back(o * stride + k * dilation);
  return position;
}

/// The table index of the gathered element [a..., i..., b...].
IntVector getTableIndex(IntArrayRef index, const Array& table, const Array& indices, int64_t axis) {
  size_t count = indices.shape.size();
  int64_t position =
      std::clamp<int64_t>(indices.at(index.slice(axis, count)).integer, 0, table.shape[axis] - 1);
  return concatDims(concatDims(index.take_front(axis), position), index.drop_front(axis + count));
}

void evaluateOp(IotaOp op, Operands in, Array& out) {
  forEachIndex(out.shape, [&](IntArrayRef i) {
    out.at(i) = convertScalar({.integer = i[op.getAxis()]}, Element::I64, out.element);
  });
}

void evaluateOp(PrefixMaskOp, Operands in, Array& out) {
  forEachIndex(out.shape, [&](IntArrayRef i) {
    out.at(i).integer = i.back() < in[0]->at(i.drop_back()).integer;
  });
}

void evaluateOp(MapOp op, Operands in, Array& out) {
  Map kind = op.getKind();
  SmallVector<Scalar, 3> operands(in.size());
  for (auto [position, value] : enumerate(out.values)) {
    for (auto [operand, array] : zip(operands, in)) operand = array->values[position];
    value = evaluateMap(kind, operands, in.back()->element, out.element);
  }
}

void evaluateOp(TransposeOp op, Operands in, Array& out) {
  IntVector inverse = invertPermutation(op.getPermutation());
  copyView(out, *in[0], [&](IntArrayRef i) { return selectDims(i, inverse); });
}

void evaluateOp(BroadcastOp op, Operands in, Array& out) {
  copyView(out, *in[0], [&](IntArrayRef i) { return dropDims(i, op.getAxes()); });
}

void evaluateOp(ReverseOp op, Operands in, Array& out) {
  copyView(out, *in[0], [&](IntArrayRef i) {
    IntVector position(i);
    for (int64_t axis : op.getAxes()) position[axis] = out.shape[axis] - 1 - i[axis];
    return position;
  });
}

void evaluateOp(SliceOp op, Operands in, Array& out) {
  copyView(out, *in[0],
           [&](IntArrayRef i) { return getStridedIndex(i, op.getStarts(), op.getSteps()); });
}

void evaluateOp(PadOp op, Operands in, Array& out) {
  std::ranges::fill(out.values, in[1]->values[0]);
  forEachIndex(in[0]->shape, [&](IntArrayRef i) {
    out.at(getStridedIndex(i, op.getStarts(), op.getSteps())) = in[0]->at(i);
  });
}

void evaluateOp(ConcatOp op, Operands in, Array& out) {
  IntVector starts(out.shape.size(), 0);
  IntVector steps(out.shape.size(), 1);
  for (const Array* input : in) {
    forEachIndex(input->shape,
                 [&](IntArrayRef i) { out.at(getStridedIndex(i, starts, steps)) = input->at(i); });
    starts[op.getAxis()] += input->shape[op.getAxis()];
  }
}

void evaluateOp(UnfoldOp op, Operands in, Array& out) {
  copyView(out, *in[0],
           [&](IntArrayRef i) { return getWindowIndex(i, op.getStrides(), op.getDilations()); });
}

void evaluateOp(FoldOp op, Operands in, Array& out) {
  forEachIndex(in[0]->shape, [&](IntArrayRef i) {
    Scalar& sum = out.at(getWindowIndex(i, op.getStrides(), op.getDilations()));
    sum = combineScalars(Combiner::Add, sum, in[0]->at(i), out.element);
  });
}

void evaluateOp(GatherOp op, Operands in, Array& out) {
  if (in[0]->values.empty()) return;
  copyView(out, *in[0],
           [&](IntArrayRef i) { return getTableIndex(i, *in[0], *in[1], op.getAxis()); });
}

void evaluateOp(ScatterOp op, Operands in, Array& out) {
  out.values = in[0]->values;
  if (out.values.empty()) return;
  forEachIndex(in[2]->shape, [&](IntArrayRef i) {
    Scalar& destination = out.at(getTableIndex(i, out, *in[1], op.getAxis()));
    destination = combineScalars(op.getCombiner(), destination, in[2]->at(i), out.element);
  });
}

void evaluateOp(ReduceOp op, Operands in, Array& out) {
  std::ranges::fill(out.values, getIdentity(op.getCombiner(), out.element));
  forEachIndex(in[0]->shape, [&](IntArrayRef i) {
    Scalar& destination = out.at(dropDims(i, op.getAxes()));
    destination = combineScalars(op.getCombiner(), destination, in[0]->at(i), out.element);
  });
}

void evaluateOp(MatMulOp op, Operands in, Array& out) {
  int64_t m = out.shape.end()[-2];
  int64_t n = out.shape.back();
  int64_t k = in[0]->shape.back();
  for (int64_t row = 0, rows = countElements(IntArrayRef(out.shape).drop_back()); row < rows; ++row)
    for (int64_t p = 0; p < k; ++p)
      for (int64_t j = 0; j < n; ++j)
        multiplyAdd(out.values[row * n + j], in[0]->values[row * k + p],
                    in[1]->values[(row / m * k + p) * n + j], out.element);
}

// All three roles visit the same triples (x, w, y), and differ in which one receives the product.
void evaluateOp(ConvOp op, Operands in, Array& out) {
  ConvShapes shapes = getConvShapes(op);
  forEachIndex(shapes.y, [&](IntArrayRef y) {
    int64_t group = y[1] / (shapes.w[0] / op.getGroups());
    forEachIndex(shapes.w.drop_front(), [&](IntArrayRef tap) {
      IntVector x = {y[0], group * shapes.w[1] + tap[0]};
      for (auto [o, k, stride, dilation, pad, size] :
           zip(y.drop_front(2), tap.drop_front(), op.getStrides(), op.getDilations(), op.getPads(),
               shapes.x.drop_front(2))) {
        x.push_back(o * stride + k * dilation - pad);
        if (x.back() < 0 || x.back() >= size) return;
      }
      IntVector w = concatDims(y[1], tap);
      if (op.getRole() == ConvRole::Forward)
        multiplyAdd(out.at(y), in[0]->at(x), in[1]->at(w), out.element);
      else if (op.getRole() == ConvRole::InputGradient)
        multiplyAdd(out.at(x), in[0]->at(y), in[1]->at(w), out.element);
      else
        multiplyAdd(out.at(w), in[0]->at(x), in[1]->at(y), out.element);
    });
  });
}

/// The operands whose elements the result depends on.
OperandRange getEvaluatedOperands(Operation* op) {
  if (isa<ExtentOp>(op)) return op->getOperands().take_front(0);
  return isa<DetachOp, TieShapeOp>(op) ? op->getOperands().take_front() : op->getOperands();
}

}  // namespace

Array::Array(ShapeRef shape, Element element)
    : shape(shape), element(element), values(countElements(shape), Scalar{.integer = 0}) {}

Array::Array(DenseElementsAttr attribute)
    : Array(attribute.getType().getShape(), getElementType(attribute.getType())) {
  if (element == Element::F32)
    for (auto [to, from] : zip(values, attribute.getValues<float>())) to.floating = from;
  else if (element == Element::I64)
    for (auto [to, from] : zip(values, attribute.getValues<int64_t>())) to.integer = from;
  else
    for (auto [to, from] : zip(values, attribute.getValues<bool>())) to.integer = from;
}

int64_t Array::getOffset(IntArrayRef index) const {
  int64_t offset = 0;
  for (auto [i, size] : zip(index, shape)) offset = offset * size + i;
  return offset;
}

std::vector<double> Array::toFloats() const {
  auto floats = llvm::map_range(
      values, [&](Scalar x) { return convertScalar(x, element, Element::F32).floating; });
  return {floats.begin(), floats.end()};
}

IntVector Array::toIntegers() const {
  return map_to_vector(values,
                       [&](Scalar x) { return convertScalar(x, element, Element::I64).integer; });
}

DenseElementsAttr Array::toAttribute(MLIRContext* context) const {
  RankedTensorType type = getTensorType(context, shape, element);
  if (element == Element::I64) return DenseElementsAttr::get(type, IntArrayRef(toIntegers()));
  if (element == Element::F32)
    return DenseElementsAttr::get(type, ArrayRef<float>(llvm::to_vector_of<float>(toFloats())));
  auto booleans = map_to_vector(values, [](Scalar x) { return x.integer != 0; });
  return DenseElementsAttr::get(type, ArrayRef<bool>(booleans));
}

Scalar getIdentity(Combiner combiner, Element element) {
  if (combiner == Combiner::Max && element == Element::Bool) return {.integer = 0};
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr std::array<double, 4> identities = {0, 1, -infinity, infinity};
  return convertScalar({.floating = identities[llvm::to_underlying(combiner)]}, Element::F32,
                       element);
}

Scalar evaluateMap(Map kind, ArrayRef<Scalar> operands, Element from, Element to) {
  Scalar x = operands.front();
  Scalar y = operands.back();
  if (kind == Map::Cast) return convertScalar(x, from, to);
  if (kind == Map::Select) return x.integer != 0 ? operands[1] : y;
  if (kind >= Map::Equal)
    return {.integer = from == Element::F32 ? compareScalars(kind, x.floating, y.floating)
                                            : compareScalars(kind, x.integer, y.integer)};
  if (from == Element::F32) return {.floating = evaluateFloatMap(kind, x.floating, y.floating)};
  return convertScalar({.integer = evaluateIntegerMap(kind, x.integer, y.integer)}, Element::I64,
                       to);
}

bool canEvaluate(Operation* op) {
  return isa_and_present<LayerDialect>(op->getDialect()) &&
         !isa<GlobalOp, ReadOp, WriteOp, RandomOp, SoftmaxOp, PermuteOp, BatchSumOp, CustomOp>(op);
}

Array evaluate(Operation* op, Operands operands) {
  if (auto constant = dyn_cast<ConstantOp>(op))
    return Array(cast<DenseElementsAttr>(constant.getValue()));
  Array result(getShape(op->getResult(0)), getElementType(op->getResult(0)));
  TypeSwitch<Operation*>(op)
      .Case<IotaOp, PrefixMaskOp, MapOp, TransposeOp, BroadcastOp, ReverseOp, SliceOp, PadOp,
            ConcatOp, UnfoldOp, FoldOp, GatherOp, ScatterOp, ReduceOp, MatMulOp, ConvOp>(
          [&](auto typed) { evaluateOp(typed, operands, result); })
      .Case<ReshapeOp, DetachOp, TieShapeOp, CheckOp>(
          [&](auto) { result.values = operands[0]->values; })
      .Case([&](ExtentOp extent) {
        result.values[0].integer = getShape(extent.getInput())[extent.getAxis()];
      });
  return result;
}

std::optional<Array> evaluateStatic(Value value, function_ref<int64_t(ExtentOp)> getExtent) {
  // Sort the ops topologically first, so that nothing is computed for a value that is not static.
  constexpr int64_t maxElementCount = 1 << 24;
  llvm::SetVector<Operation*> order;
  SmallVector<Operation*> stack = {value.getDefiningOp()};
  while (!stack.empty()) {
    Operation* op = stack.back();
    if (!op || !canEvaluate(op) || countElements(getShape(op->getResult(0))) > maxElementCount)
      return {};
    size_t depth = stack.size();
    for (Value operand : getEvaluatedOperands(op))
      if (!order.contains(operand.getDefiningOp())) stack.push_back(operand.getDefiningOp());
    if (stack.size() == depth) order.insert(stack.pop_back_val());
  }

  std::map<Operation*, Array> results;
  for (Operation* op : order) {
    Array result = evaluate(op, map_to_vector(getEvaluatedOperands(op), [&](Value operand) {
                              return &std::as_const(results.at(operand.getDefiningOp()));
                            }));
    if (auto size = dyn_cast<ExtentOp>(op); size && getExtent)
      result.values[0].integer = getExtent(size);
    if (result.element == Element::F32)
      for (Scalar& x : result.values) x.floating = static_cast<float>(x.floating);
    results.emplace(op, std::move(result));
  }
  return std::move(results.at(value.getDefiningOp()));
}

}  // namespace onnxc::layer
