// Interval arithmetic: a view maps a box of indices to its operand, and a map combines intervals.
#include "compiler/transforms/IntervalAnalysis.h"

#include "compiler/batching/BatchAxisAnalysis.h"
#include "llvm/Support/SaveAndRestore.h"
#include "mlir/IR/Matchers.h"

namespace onnxc::layer {
namespace {

constexpr Interval anyBoolean{0, 1};

Interval makePoint(double value) { return std::isnan(value) ? Interval() : Interval{value, value}; }
Interval getHull(Interval a, Interval b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

/// For a function that is monotonic in each operand.
Interval evaluateCorners(Interval x, Interval y, auto f) {
  return getHull(getHull(makePoint(f(x.low, y.low)), makePoint(f(x.low, y.high))),
                 getHull(makePoint(f(x.high, y.low)), makePoint(f(x.high, y.high))));
}

Interval boundNotEqual(Interval x, Interval y) {
  if (x.high < y.low || y.high < x.low) return makePoint(1);
  return x.low == y.high && x.high == y.low ? makePoint(0) : anyBoolean;
}

Interval boundMap(MapOp op, ArrayRef<Interval> in) {
  Interval x = in.front(), y = in.back();
  bool isFloat = getElementType(op) == Element::F32,
       isBoolean = getElementType(op) == Element::Bool;
  auto boundMonotonic = [&](Map kind) {
    return evaluateCorners(x, y, [&](double a, double b) {
      double exact =
          evaluateMap(kind, {{.floating = a}, {.floating = b}}, Element::F32, Element::F32)
              .floating;
      return isFloat ? static_cast<float>(exact) : exact;
    });
  };
  switch (op.getKind()) {
    case Map::Add:
      return std::min(x.high, y.high) == -infinity ? makePoint(-infinity)
                                                   : boundMonotonic(Map::Add);
    case Map::Neg:
    case Map::Tanh:
    case Map::Sub:
    case Map::Mul:
    case Map::Max:
    case Map::Min: return boundMonotonic(op.getKind());
    case Map::Div: return isFloat && y.low > 0 ? boundMonotonic(Map::Div) : Interval();
    case Map::And: return isBoolean ? boundMonotonic(Map::Min) : Interval();
    case Map::Or: return isBoolean ? boundMonotonic(Map::Max) : Interval();
    case Map::Xor: return isBoolean ? boundNotEqual(x, y) : Interval();
    case Map::Cast:
      return isBoolean ? boundNotEqual(x, makePoint(0))
                       : Interval{std::floor(x.low), std::ceil(x.high)};
    case Map::Equal: return boundNotEqual(boundNotEqual(x, y), makePoint(1));
    case Map::NotEqual: return boundNotEqual(x, y);
    case Map::Less: return evaluateCorners(x, y, std::less());
    case Map::LessEqual:
      return x.high == infinity ? anyBoolean : evaluateCorners(x, y, std::less_equal());
    case Map::Select: return x.low == 1 ? in[1] : x.high == 0 ? y : getHull(in[1], y);
    default: return {};
  }
}

/// The box in the operand. It spans all of an axis that the reshape splits or merges.
Box mapThroughReshape(const Box& box, IntArrayRef result, IntArrayRef operand) {
  Box operandBox = Box::fromShape(operand);
  for (int64_t axis : makeRange(0, std::ssize(result))) {
    std::optional<SubAxis> subAxis = getReshapedSubAxis({axis}, result[axis], result, operand);
    if (!subAxis || operand[subAxis->axis] != result[axis]) continue;
    operandBox.first[subAxis->axis] = box.first[axis];
    operandBox.last[subAxis->axis] = box.last[axis];
  }
  return operandBox;
}

Box mapThroughSlice(SliceOp op, Box box) {
  for (auto [first, last, start, step] : zip(box.first, box.last, op.getStarts(), op.getSteps())) {
    first = start + first * step;
    last = start + last * step;
  }
  return box;
}

Interval boundElements(const Array& array, const Box& box, size_t axis = 0, int64_t offset = 0) {
  if (axis == array.shape.size()) {
    Scalar x = array.values[offset];
    return makePoint(array.element == Element::F32 ? x.floating : static_cast<double>(x.integer));
  }
  Interval result{infinity, -infinity};
  for (int64_t index = box.first[axis]; index <= box.last[axis]; ++index)
    result =
        getHull(result, boundElements(array, box, axis + 1, offset * array.shape[axis] + index));
  return result;
}

}  // namespace

Interval IntervalAnalysis::getInterval(Value value, const Box& box) {
  constexpr int maxDepth = 100;
  std::tuple key(value.getDefiningOp(), box.first, box.last);
  if (auto found = cache.find(key); found != cache.end()) return found->second;
  llvm::SaveAndRestore deeper(depth, depth + 1);
  Interval bounds = depth < maxDepth ? computeInterval(value, box) : Interval();
  if (getElementType(value) == Element::Bool)
    bounds = {std::max(bounds.low, 0.0), std::min(bounds.high, 1.0)};
  return cache[key] = bounds;
}

/// The elements of a constant, or of a static value that is small enough to evaluate quickly.
const std::optional<Array>& IntervalAnalysis::getStaticElements(Value value) {
  constexpr int64_t maxEvaluatedElements = 1 << 15;
  auto [entry, isNew] = elements.try_emplace(value.getDefiningOp());
  if (isNew &&
      (value.getDefiningOp<ConstantOp>() || countElements(getShape(value)) <= maxEvaluatedElements))
    entry->second = evaluateStatic(value);
  return entry->second;
}

Interval IntervalAnalysis::computeInterval(Value value, const Box& box) {
  if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
    return boundElements(Array(splat.resizeSplat(splat.getType().clone(IntArrayRef()))), {});
  if (const std::optional<Array>& array = getStaticElements(value))
    return boundElements(*array, box);
  return TypeSwitch<Operation*, Interval>(value.getDefiningOp())
      .Case([&](IotaOp op) {
        return Interval{static_cast<double>(box.first[op.getAxis()]),
                        static_cast<double>(box.last[op.getAxis()])};
      })
      .Case([&](MapOp op) {
        return boundMap(
            op, map_to_vector(op.getInputs(), [&](Value x) { return getInterval(x, box); }));
      })
      .Case([&](BroadcastOp op) {
        return getInterval(op.getInput(),
                           {dropDims(box.first, op.getAxes()), dropDims(box.last, op.getAxes())});
      })
      .Case([&](TransposeOp op) {
        IntVector order = invertPermutation(op.getPermutation());
        return getInterval(op.getInput(),
                           {selectDims(box.first, order), selectDims(box.last, order)});
      })
      .Case([&](ReshapeOp op) {
        return getInterval(op.getInput(),
                           mapThroughReshape(box, getShape(op), getShape(op.getInput())));
      })
      .Case([&](SliceOp op) { return getInterval(op.getInput(), mapThroughSlice(op, box)); })
      .Case([&](GatherOp op) {
        return getInterval(op.getInput(), Box::fromShape(getShape(op.getInput())));
      })
      .Case([&](DetachOp op) { return getInterval(op.getInput(), box); })
      .Case([&](MatMulOp) { return Interval{-maxMatmulMagnitude, maxMatmulMagnitude}; })
      .Default(Interval());
}

}  // namespace onnxc::layer
