// The shape rule of each `layer` op. Both the verifier and the `Tensor` builders apply them.
#include "dialects/layer/Layer.h"

namespace onnxc::layer {
namespace {

void requireShape(Value value, ShapeRef shape) {
  require(getShape(value) == shape, "expected the shape {}, not {}", shape, getShape(value));
}

void requireElement(Value value, Element element) {
  constexpr std::array names = {"float", "integer", "boolean"};
  require(getElementType(value) == element, "expected {} elements, not {}",
          names[llvm::to_underlying(element)], names[llvm::to_underlying(getElementType(value))]);
}

void requireAxes(AxesRef axes, ShapeRef shape) {
  selectDims(shape, axes);
  require(std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end(),
          "the axes {} must be distinct and ascending", axes);
}

void requirePositive(IntArrayRef values, size_t count, const char* description) {
  require(values.size() == count && all_of(values, [](int64_t value) { return value > 0; }),
          "expected {} positive {}, not {}", count, description, values);
}

/// Checks that inner[i], which is outer[starts + i * steps], is in bounds.
void requireInside(IntArrayRef inner, IntArrayRef outer, IntArrayRef starts, IntArrayRef steps) {
  require(inner.size() == outer.size() && starts.size() == outer.size(),
          "the slice {} at offsets {} must have the rank of {}", inner, starts, outer);
  requirePositive(steps, outer.size(), "steps");
  for (auto [size, limit, start, step] : zip(inner, outer, starts, steps))
    require(size == 0 || (start >= 0 && start + (size - 1) * step < limit),
            "the slice {} at offsets {} with steps {} does not fit in {}", inner, starts, steps,
            outer);
}

void requireWindows(IntArrayRef windows, IntArrayRef image, IntArrayRef strides,
                    IntArrayRef dilations) {
  size_t count = strides.size();
  requirePositive(strides, count, "strides");
  requirePositive(dilations, count, "dilations");
  require(image.size() >= count && windows.size() == image.size() + count &&
              windows.drop_back(2 * count) == image.drop_back(count),
          "{} cannot be windows over {} axes of {}", windows, count, image);
  for (auto [size, windowCount, windowSize, stride, dilation] :
       zip(image.take_back(count), windows.take_back(2 * count), windows.take_back(count), strides,
           dilations))
    require((windowCount - 1) * stride + (windowSize - 1) * dilation < size,
            "the windows {} do not fit in {}", windows, image);
}

void checkOp(IotaOp op) { selectDims(getShape(op), op.getAxis()); }

void checkOp(PrefixMaskOp op) {
  require(!getShape(op).empty(), "a prefix mask needs an axis, but the shape is []");
  requireShape(op.getCounts(), getShape(op).drop_back());
  requireElement(op.getCounts(), Element::I64);
  requireElement(op, Element::Bool);
}

void checkOp(MapOp op) {
  Map kind = op.getKind();
  size_t arity = kind == Map::Select ? 3 : 1 + static_cast<size_t>(kind >= Map::Add);
  require(op.getInputs().size() == arity, "{} takes {} operands, not {}", stringifyMap(kind).str(),
          arity, op.getInputs().size());
  for (Value input : op.getInputs()) requireShape(input, getShape(op));
  if (kind == Map::Cast) return;

  Element element = getElementType(op.getInputs().back());
  if (kind == Map::Select) requireElement(op.getInputs().front(), Element::Bool);
  for (Value input : op.getInputs().take_back(std::min<size_t>(arity, 2)))
    requireElement(input, element);
  bool isComparison = kind >= Map::Equal && kind <= Map::LessEqual;
  requireElement(op, isComparison ? Element::Bool : element);
  if (kind >= Map::Sqrt && kind <= Map::Round) requireElement(op, Element::F32);
  if (is_contained({Map::Hash, Map::ShiftLeft, Map::ShiftRight}, kind))
    requireElement(op, Element::I64);
  if (kind >= Map::And && kind <= Map::Xor)
    require(element != Element::F32, "{} does not take float elements", stringifyMap(kind).str());
}

void checkOp(ReshapeOp op) {
  require(countElements(getShape(op.getInput())) == countElements(getShape(op)),
          "cannot reshape {} to {}", getShape(op.getInput()), getShape(op));
}

void checkOp(TransposeOp op) {
  ShapeRef shape = getShape(op.getInput());
  require(std::ranges::is_permutation(op.getPermutation(), makeRange(0, std::ssize(shape))),
          "{} is not a permutation of the axes of {}", op.getPermutation(), shape);
  requireShape(op, selectDims(shape, op.getPermutation()));
}

void checkOp(BroadcastOp op) {
  requireAxes(op.getAxes(), getShape(op));
  requireShape(op.getInput(), dropDims(getShape(op), op.getAxes()));
}

void checkOp(ReverseOp op) {
  requireAxes(op.getAxes(), getShape(op));
  requireShape(op, getShape(op.getInput()));
}

void checkOp(SliceOp op) {
  requireInside(getShape(op), getShape(op.getInput()), op.getStarts(), op.getSteps());
}

void checkOp(PadOp op) {
  requireInside(getShape(op.getInput()), getShape(op), op.getStarts(), op.getSteps());
  requireShape(op.getFill(), {});
  requireElement(op.getFill(), getElementType(op));
}

void checkOp(ConcatOp op) {
  int64_t axis = op.getAxis();
  int64_t total = 0;
  require(!op.getInputs().empty(), "cannot concatenate 0 tensors");
  for (Value input : op.getInputs()) {
    IntArrayRef first = getShape(op.getInputs().front());
    require(replaceDim(getShape(input), axis, {}) == replaceDim(first, axis, {}),
            "cannot concatenate {} and {} along axis {}", first, getShape(input), axis);
    requireElement(input, getElementType(op));
    total += getShape(input)[axis];
  }
  requireShape(op, replaceDim(getShape(op.getInputs().front()), axis, total));
}

void checkOp(UnfoldOp op) {
  requireWindows(getShape(op), getShape(op.getInput()), op.getStrides(), op.getDilations());
}

void checkOp(FoldOp op) {
  requireWindows(getShape(op.getInput()), getShape(op), op.getStrides(), op.getDilations());
}

void checkOp(GatherOp op) {
  requireElement(op.getIndices(), Element::I64);
  requireShape(op, replaceDim(getShape(op.getInput()), op.getAxis(), getShape(op.getIndices())));
}

void checkOp(ScatterOp op) {
  requireElement(op.getIndices(), Element::I64);
  requireElement(op.getUpdates(), getElementType(op));
  requireShape(op.getInput(), getShape(op));
  requireShape(op.getUpdates(), replaceDim(getShape(op), op.getAxis(), getShape(op.getIndices())));
}

void checkOp(ReduceOp op) {
  require(op.getCombiner() != Combiner::Replace,
          "the combiner `replace` is valid only for a scatter");
  requireAxes(op.getAxes(), getShape(op.getInput()));
  requireShape(op, dropDims(getShape(op.getInput()), op.getAxes()));
}

void checkOp(MatMulOp op) {
  IntArrayRef lhs = getShape(op.getLhs());
  IntArrayRef rhs = getShape(op.getRhs());
  require(lhs.size() >= 2 && lhs.size() == rhs.size() && lhs.drop_back(2) == rhs.drop_back(2),
          "cannot multiply {} by {}", lhs, rhs);
  require(lhs.back() == rhs.end()[-2], "cannot multiply {} by {}: {} ≠ {}", lhs, rhs, lhs.back(),
          rhs.end()[-2]);
  requireElement(op.getRhs(), getElementType(op));
  requireShape(op, concatDims(lhs.drop_back(), rhs.back()));
}

void checkOp(ConvOp op) {
  auto [x, w, y] = getConvShapes(op);
  size_t count = op.getPads().size();
  int64_t groups = op.getGroups();
  require(x.size() == count + 2 && w.size() == x.size() && y.size() == x.size(),
          "a convolution over {} axes cannot take the input {} and the weights {}", count, x, w);
  requirePositive(op.getStrides(), count, "strides");
  requirePositive(op.getDilations(), count, "dilations");
  require(groups > 0 && x[1] == w[1] * groups && w[0] % groups == 0 && y[1] == w[0] && x[0] == y[0],
          "the weights {} in {} group(s) cannot convolve the input {} into the output {}", w,
          groups, x, y);
  requireElement(op.getRhs(), getElementType(op));
}

void checkOp(CustomOp op) {
  require(op.getResultIndex() >= 0 && op.getResultIndex() < op.getResultCount(),
          "the result index {} is outside [0, {})", op.getResultIndex(), op.getResultCount());
  for (Value input : op.getInputs())
    require(countElements(getShape(input)) > 0, "a custom operator cannot take the empty input {}",
            getShape(input));
}

void checkOp(SoftmaxOp op) {
  selectDims(getShape(op), op.getAxis());
  requireShape(op.getInput(), getShape(op));
  requireElement(op, Element::F32);
}

void checkOp(DetachOp op) {
  for (Value operand : op->getOperands()) requireShape(operand, getShape(op));
}

void checkOp(PermuteOp op) {
  requireShape(op.getInput(), getShape(op));
  for (Value indices : {op.getIndices(), op.getInverse()}) {
    requireShape(indices, selectDims(getShape(op), 0));
    requireElement(indices, Element::I64);
  }
}

void checkOp(ExtentOp op) {
  selectDims(getShape(op.getInput()), op.getAxis());
  requireShape(op, {});
  requireElement(op, Element::I64);
}

void checkOp(TieShapeOp op) { requireShape(op.getInput(), getShape(op)); }

void checkOp(BatchSumOp op) { requireShape(op.getInput(), getShape(op)); }

void checkOp(RandomOp op) {
  requireElement(op, Element::F32);
  if (op.getLike()) requireShape(op.getLike(), getShape(op));
}

void checkOp(CheckOp op) {
  requireShape(op.getIndices(), getShape(op));
  requireElement(op, Element::I64);
}

}  // namespace

ConvShapes getConvShapes(ConvOp op) {
  IntArrayRef lhs = getShape(op.getLhs());
  IntArrayRef rhs = getShape(op.getRhs());
  if (op.getRole() == ConvRole::Forward) return {lhs, rhs, getShape(op)};
  if (op.getRole() == ConvRole::InputGradient) return {getShape(op), rhs, lhs};
  return {lhs, getShape(op), rhs};
}

void checkShapes(Operation* op) {
  TypeSwitch<Operation*>(op)
      .Case<IotaOp, PrefixMaskOp, PermuteOp, MapOp, ReshapeOp, TransposeOp, BroadcastOp, ReverseOp,
            SliceOp, PadOp, ConcatOp, UnfoldOp, FoldOp, GatherOp, ScatterOp, ReduceOp, MatMulOp,
            ConvOp, SoftmaxOp, DetachOp, ExtentOp, TieShapeOp, BatchSumOp, RandomOp, CheckOp,
            CustomOp>([](auto typed) { checkOp(typed); });
  if (op->getNumOperands() > 0 && !isa<MapOp, PrefixMaskOp, ExtentOp, RandomOp, CustomOp>(op))
    requireElement(op->getResult(0), getElementType(op->getOperand(0)));
}

}  // namespace onnxc::layer
