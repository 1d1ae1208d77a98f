// Infers result types for the functions of Tensor.h.
#include "dialects/layer/Tensor.h"

#include "mlir/IR/Matchers.h"

namespace onnxc::layer {

static Axes sortAxes(AxesRef axes) {
  IntVector result(axes);
  llvm::sort(result);
  return result;
}

std::optional<double> Tensor::getSplatValue() const {
  SplatElementsAttr value;
  if (size() == 0 || !matchPattern(wrapped, m_Constant(&value))) return {};
  return Array(value.resizeSplat(value.getType().clone(IntArrayRef()))).toFloats()[0];
}

SmallVector<Tensor> Builder::wrap(ValueRange values) {
  return map_to_vector(values, [&](Value value) { return wrap(value); });
}

Tensor Builder::constant(DenseElementsAttr value) {
  return wrap(ops.create<ConstantOp>(loc, value.getType(), value).getResult());
}

Tensor Builder::splat(Scalar value, ShapeRef shape, Element element) {
  if (countElements(shape) == 0) return constant(Array(shape, element));
  Array scalar({}, element);
  scalar.values[0] = value;
  MLIRContext* context = ops.getContext();
  return constant(scalar.toAttribute(context).resizeSplat(getTensorType(context, shape, element)));
}

Tensor Builder::full(double value, ShapeRef shape, Element element) {
  return splat(evaluateMap(Map::Cast, Scalar{.floating = value}, Element::F32, element), shape,
               element);
}

Tensor Builder::integers(IntArrayRef values) { return constant(ops.getI64TensorAttr(values)); }

Tensor Builder::floats(ArrayRef<double> values) {
  Array array(std::ssize(values), Element::F32);
  for (auto [to, from] : zip(array.values, values)) to.floating = from;
  return constant(array);
}

Tensor Builder::iota(ShapeRef shape, int64_t axis, Element element) {
  return create<IotaOp>(shape, element, axis);
}

Tensor Builder::random(ShapeRef shape, int64_t stream, Tensor like) {
  return create<RandomOp>(shape, Element::F32, like.value(), stream, /*per_row=*/false);
}

Tensor Builder::read(GlobalOp global) {
  ShapedType type = global.getType();
  return create<ReadOp>(type.getShape(), getElementType(type), global.getSymName());
}

void Builder::write(GlobalOp global, Tensor value) {
  if (value.size() > 0) ops.create<WriteOp>(loc, global.getSymName(), value.value());
}

Tensor Builder::clone(Operation* op, ArrayRef<Tensor> operands, ShapeRef shape) {
  Type type = getTensorType(ops.getContext(), shape, getElementType(op->getResult(0)));
  return insert(Operation::create(loc, op->getName(), type, llvm::to_vector_of<Value>(operands),
                                  op->getRawDictionaryAttrs(), op->getPropertiesStorage()));
}

// The op is inserted only if it survives simplification, so that listeners never see an erasure.
Tensor Builder::insert(Operation* op) {
  OwningOpRef<Operation*> candidate(op);
  checkShapes(op);
  if (Tensor simplified = simplify(*this, op)) return simplified;
  return wrap(ops.insert(candidate.release())->getResult(0));
}

Tensor map(Map kind, ArrayRef<Operand> operands) {
  Builder* builder = nullptr;
  Element element = Element::F32;
  Shape shape;
  for (auto [index, operand] : enumerate(operands)) {
    if (!operand.tensor) continue;
    builder = &operand.tensor.builder();
    shape = broadcastShapes(shape, operand.tensor.shape());
    if (kind != Map::Select || index > 0) element = operand.tensor.element();
  }
  require(builder != nullptr, "a required input is missing");
  SmallVector<Value> inputs;
  for (const Operand& operand : operands)
    inputs.push_back(operand.tensor ? broadcastTo(operand.tensor, shape)
                                    : builder->full(operand.number, shape, element));
  bool isComparison = kind >= Map::Equal && kind <= Map::LessEqual;
  return builder->create<MapOp>(shape, isComparison ? Element::Bool : element, kind, inputs);
}

Tensor convert(Tensor x, Element element) {
  return x.builder().create<MapOp>(x.shape(), element, Map::Cast, x.value());
}

Tensor fullLike(Tensor x, double value) { return x.builder().full(value, x.shape(), x.element()); }

/// An op whose first operand is `x` and whose elements have the same type.
template <typename Op, typename... Args>
static Tensor createDerived(Tensor x, ShapeRef shape, Args&&... args) {
  return x.builder().create<Op>(shape, x.element(), x.value(), std::forward<Args>(args)...);
}

Tensor reshape(Tensor x, ShapeRef shape) { return createDerived<ReshapeOp>(x, shape); }

Tensor unsqueeze(Tensor x, AxesRef axes) {
  Shape shape(x.shape());
  for (int64_t axis : sortAxes(axes)) {
    require(axis >= 0 && axis <= std::ssize(shape), "cannot insert the axes {} into the shape {}",
            axes, x.shape());
    shape.insert(shape.begin() + axis, 1);
  }
  return reshape(x, shape);
}

Tensor transpose(Tensor x, IntArrayRef permutation) {
  return createDerived<TransposeOp>(x, selectDims(x.shape(), permutation), permutation);
}

Tensor moveAxis(Tensor x, int64_t from, int64_t to) {
  selectDims(x.shape(), {from, to});
  IntVector permutation = dropDims(makeRange(0, x.rank()), from);
  permutation.insert(permutation.begin() + to, from);
  return transpose(x, permutation);
}

Tensor matrixTranspose(Tensor x) { return moveAxis(x, x.rank() - 1, x.rank() - 2); }

Tensor broadcast(Tensor x, ShapeRef shape, AxesRef axes) {
  return createDerived<BroadcastOp>(x, shape, sortAxes(axes));
}

Tensor broadcastInDim(Tensor x, ShapeRef shape, AxesRef axes) {
  return broadcast(x, shape, dropDims(makeRange(0, std::ssize(shape)), axes));
}

Tensor broadcastTo(Tensor x, ShapeRef shape) {
  if (x.shape() == shape) return x;
  require(IntArrayRef(broadcastShapes(x.shape(), shape)) == shape, "cannot broadcast {} to {}",
          x.shape(), shape);
  IntVector kept;
  for (int64_t axis : makeRange(std::ssize(shape) - x.rank(), std::ssize(shape)))
    if (x.dim(axis - std::ssize(shape)) != 1) kept.push_back(axis);
  return broadcastInDim(reshape(x, selectDims(shape, kept)), shape, kept);
}

IntVector broadcastShapes(IntArrayRef first, IntArrayRef second) {
  Shape shape(first.size() >= second.size() ? first : second);
  IntArrayRef shorter = first.size() >= second.size() ? second : first;
  for (auto [size, other] : zip(llvm::reverse(shape), llvm::reverse(shorter))) {
    require(size == other || size == 1 || other == 1, "cannot broadcast {} with {}: {} ≠ {}", first,
            second, size, other);
    if (size == 1) size = other;
  }
  return shape;
}

Tensor reverse(Tensor x, AxesRef axes) {
  return createDerived<ReverseOp>(x, x.shape(), sortAxes(axes));
}

Tensor slice(Tensor x, ShapeRef shape, IntArrayRef starts, IntArrayRef steps) {
  return createDerived<SliceOp>(x, shape, starts, steps);
}

Tensor sliceAxis(Tensor x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  Shape shape = replaceDim(x.shape(), axis, count);
  return slice(x, shape, replaceDim(IntVector(x.rank(), 0), axis, start),
               replaceDim(IntVector(x.rank(), 1), axis, count > 1 ? step : 1));
}

Tensor take(Tensor x, int64_t axis, int64_t index) {
  return reshape(sliceAxis(x, axis, index, 1), dropDims(x.shape(), axis));
}

Tensor pad(Tensor x, Operand fill, ShapeRef shape, IntArrayRef starts, IntArrayRef steps) {
  Tensor scalar = fill.tensor ? fill.tensor : x.builder().full(fill.number, {}, x.element());
  return createDerived<PadOp>(x, shape, scalar.value(), starts, steps);
}

Tensor padEdges(Tensor x, Operand fill, IntArrayRef low, IntArrayRef high) {
  require(std::ssize(low) == x.rank() && low.size() == high.size(), "cannot pad {} by {} and {}",
          x.shape(), low, high);
  Shape shape, kept, from, to;
  for (auto [size, before, after] : zip(x.shape(), low, high)) {
    shape.push_back(before + size + after);
    from.push_back(std::max<int64_t>(-before, 0));
    to.push_back(std::max<int64_t>(before, 0));
    kept.push_back(std::max<int64_t>(std::min(size - from.back(), shape.back() - to.back()), 0));
  }
  IntVector steps(x.rank(), 1);
  return pad(slice(x, kept, from, steps), fill, shape, to, steps);
}

Tensor concat(ArrayRef<Tensor> inputs, int64_t axis) {
  require(!inputs.empty(), "cannot concatenate 0 tensors");
  int64_t total = 0;
  for (Tensor input : inputs) total += input.dim(axis);
  return inputs[0].builder().create<ConcatOp>(replaceDim(inputs[0].shape(), axis, total),
                                              inputs[0].element(),
                                              llvm::to_vector_of<Value>(inputs), axis);
}

Tensor stack(ArrayRef<Tensor> inputs, int64_t axis) {
  return concat(map_to_vector(inputs, [&](Tensor x) { return unsqueeze(x, axis); }), axis);
}

Tensor unfold(Tensor x, IntArrayRef windowCounts, ShapeRef windowShape, IntArrayRef strides,
              IntArrayRef dilations) {
  require(std::ssize(windowShape) <= x.rank(), "the shape {} has too few axes for windows of {}",
          x.shape(), windowShape);
  return createDerived<UnfoldOp>(
      x, concatDims(concatDims(x.shape().drop_back(windowShape.size()), windowCounts), windowShape),
      strides, dilations);
}

Tensor gather(Tensor x, Tensor indices, int64_t axis) {
  return createDerived<GatherOp>(x, replaceDim(x.shape(), axis, indices.shape()), indices.value(),
                                 axis);
}

Tensor permute(Tensor x, Tensor indices, Tensor inverse) {
  return createDerived<PermuteOp>(x, x.shape(), indices.value(), inverse.value());
}

Tensor prefixMask(Tensor counts, int64_t size) {
  return counts.builder().create<PrefixMaskOp>(concatDims(counts.shape(), size), Element::Bool,
                                               counts.value());
}

Tensor reduce(Combiner combiner, Tensor x, AxesRef axes) {
  return x.builder().create<ReduceOp>(dropDims(x.shape(), axes), x.element(), combiner, x,
                                      sortAxes(axes));
}

Tensor fold(Tensor windows, ShapeRef shape, IntArrayRef strides, IntArrayRef dilations) {
  return createDerived<FoldOp>(windows, shape, strides, dilations);
}

Tensor scatter(Combiner combiner, Tensor x, Tensor indices, Tensor updates, int64_t axis) {
  return x.builder().create<ScatterOp>(x.shape(), x.element(), combiner, x, indices, updates, axis);
}

Tensor matmul(Tensor lhs, Tensor rhs) {
  return createDerived<MatMulOp>(lhs, replaceDim(lhs.shape(), lhs.rank() - 1, rhs.dim(-1)),
                                 rhs.value());
}

Tensor conv(ConvRole role, Tensor lhs, Tensor rhs, ShapeRef shape, const ConvGeometry& geometry) {
  return lhs.builder().create<ConvOp>(shape, lhs.element(), role, lhs, rhs, geometry.strides,
                                      geometry.dilations, geometry.pads, geometry.groups);
}

Tensor softmax(Tensor x, int64_t axis, bool log) {
  return createDerived<SoftmaxOp>(x, x.shape(), axis, log);
}

Tensor detach(Tensor x, Tensor proxy) {
  return createDerived<DetachOp>(x, x.shape(), proxy.value());
}

Tensor extent(Tensor x, int64_t axis) {
  return x.builder().create<ExtentOp>({}, Element::I64, x, axis);
}

Tensor tieShape(Tensor x, Tensor sizes) { return createDerived<TieShapeOp>(x, x.shape(), sizes); }

Tensor batchSum(Tensor x) { return createDerived<BatchSumOp>(x, x.shape()); }

}  // namespace onnxc::layer
