// Local rewrites that every op goes through as it is built: constants, identities, views of views.
#include "dialects/layer/Tensor.h"
#include "mlir/IR/Matchers.h"

namespace onnxc::layer {
namespace {

using Tensors = ArrayRef<Tensor>;

DenseElementsAttr matchConstant(Value value) {
  DenseElementsAttr attribute;
  matchPattern(value, m_Constant(&attribute));
  return attribute;
}

/// The first element of a splat constant, as a constant of another shape.
Tensor resizeSplat(Tensor x, ShapeRef shape) {
  DenseElementsAttr value = matchConstant(x);
  return x.builder().constant(value.resizeSplat(value.getType().clone(shape)));
}

/// Folds an op of constants, unless the result is larger than the operands or slow to compute.
Tensor foldConstants(Builder& builder, Operation* op, Tensors in) {
  constexpr int64_t maxUnconditionalSize = 64;
  constexpr int64_t maxWork = 1 << 20;
  if (in.empty() || !canEvaluate(op) || isa<BroadcastOp, ExtentOp, CheckOp>(op)) return {};
  int64_t size = countElements(getShape(op->getResult(0)));
  int64_t storedSize = 0;
  int64_t work = 0;
  for (Tensor operand : in) {
    if (!matchConstant(operand)) return {};
    storedSize += operand.getSplatValue() ? 1 : operand.size();
    work += operand.size();
  }
  if (isa<MatMulOp, ConvOp>(op) && work <= maxWork && size <= maxWork) work *= size;
  if (size > std::max(maxUnconditionalSize, storedSize) || work > maxWork) return {};

  auto arrays = map_to_vector(in, [](Tensor x) { return Array(matchConstant(x)); });
  return builder.constant(
      evaluate(op, llvm::to_vector_of<const Array*>(make_pointer_range(arrays))));
}

/// A view of a splat, or of a broadcast scalar, is the same value in the view's shape.
Tensor foldViewOfUniform(Tensor x, ShapeRef shape) {
  if (x.getSplatValue()) return resizeSplat(x, shape);
  auto broadcastOp = x.getDefiningOp<BroadcastOp>();
  if (!broadcastOp || !getShape(broadcastOp.getInput()).empty()) return {};
  return broadcastInDim(x.builder().wrap(broadcastOp.getInput()), shape, {});
}

/// The first operand of the op that defines `x`.
Tensor getViewInput(Tensor x) { return x.builder().wrap(x.value().getDefiningOp()->getOperand(0)); }

/// f(broadcast(a), broadcast(b)) = broadcast(f(a, b)), which does the work once.
Tensor hoistBroadcasts(MapOp op, Tensors in) {
  Axes axes = makeRange(0, in[0].rank());
  for (Tensor x : in) {
    if (x.getSplatValue()) continue;
    auto broadcastOp = x.getDefiningOp<BroadcastOp>();
    if (!broadcastOp) return {};
    llvm::erase_if(axes, [&](int64_t axis) { return !is_contained(broadcastOp.getAxes(), axis); });
  }
  if (axes.empty()) return {};
  Shape shape = dropDims(getShape(op), axes);
  auto unbroadcast = map_to_vector(in, [&](Tensor x) {
    if (x.getSplatValue()) return resizeSplat(x, shape);
    Axes remainingAxes;
    for (auto [index, axis] : enumerate(dropDims(makeRange(0, x.rank()), axes)))
      if (is_contained(x.getDefiningOp<BroadcastOp>().getAxes(), axis))
        remainingAxes.push_back(static_cast<int64_t>(index));
    return broadcast(getViewInput(x), shape, remainingAxes);
  });
  return broadcast(in[0].builder().clone(op, unbroadcast, shape), getShape(op), axes);
}

Tensor simplifyOp(MapOp op, Tensors in) {
  Tensor x = in.front();
  Tensor y = in.back();
  switch (op.getKind()) {
    case Map::Cast:
      if (x.element() == getElementType(op)) return x;
      break;
    case Map::Add:
    case Map::Or:
      if (x.getSplatValue() == 0) return y;
      [[fallthrough]];
    case Map::Sub:
      if (y.getSplatValue() == 0) return x;
      break;
    case Map::Mul:
      if (x.getSplatValue() == 1) return y;
      [[fallthrough]];
    case Map::Div:
      if (y.getSplatValue() == 1) return x;
      break;
    case Map::And:
      if (x.element() == Element::Bool && x.getSplatValue()) return x.getSplatValue() == 1 ? y : x;
      if (y.element() == Element::Bool && y.getSplatValue()) return y.getSplatValue() == 1 ? x : y;
      break;
    case Map::Select:
      if (x.getSplatValue()) return x.getSplatValue() == 1 ? in[1] : y;
      break;
    default: break;
  }
  return hoistBroadcasts(op, in);
}

Tensor simplifyOp(ReshapeOp op, Tensors in) {
  if (in[0].shape() == getShape(op)) return in[0];
  return in[0].getDefiningOp<ReshapeOp>() ? reshape(getViewInput(in[0]), getShape(op)) : Tensor();
}

Tensor simplifyOp(TransposeOp op, Tensors in) {
  if (llvm::is_sorted(op.getPermutation())) return in[0];
  auto inner = in[0].getDefiningOp<TransposeOp>();
  if (!inner) return {};
  return transpose(getViewInput(in[0]), selectDims(inner.getPermutation(), op.getPermutation()));
}

Tensor simplifyOp(BroadcastOp op, Tensors in) {
  if (op.getAxes().empty()) return in[0];
  auto inner = in[0].getDefiningOp<BroadcastOp>();
  if (!inner) return {};
  IntVector kept = dropDims(makeRange(0, std::ssize(getShape(op))), op.getAxes());
  return broadcastInDim(getViewInput(in[0]), getShape(op), dropDims(kept, inner.getAxes()));
}

Tensor simplifyOp(ReverseOp op, Tensors in) {
  return countElements(selectDims(in[0].shape(), op.getAxes())) == 1 ? in[0] : Tensor();
}

Tensor simplifyOp(SliceOp op, Tensors in) {
  if (in[0].shape() == getShape(op)) return in[0];
  IntVector starts(op.getStarts());
  IntVector steps(op.getSteps());
  if (auto inner = in[0].getDefiningOp<SliceOp>()) {
    for (auto [start, step, innerStart, innerStep] :
         zip(starts, steps, inner.getStarts(), inner.getSteps())) {
      start = innerStart + start * innerStep;
      step *= innerStep;
    }
    return slice(getViewInput(in[0]), getShape(op), starts, steps);
  }
  // Slice before transposing, so that the last step of a batch-first recurrence does not get a zero
  // gradient for every other step.
  if (auto transposeOp = in[0].getDefiningOp<TransposeOp>();
      transposeOp && getViewInput(in[0]).getDefiningOp<ConcatOp>()) {
    IntVector inverse = invertPermutation(transposeOp.getPermutation());
    return transpose(slice(getViewInput(in[0]), selectDims(getShape(op), inverse),
                           selectDims(starts, inverse), selectDims(steps, inverse)),
                     transposeOp.getPermutation());
  }
  if (auto concatOp = in[0].getDefiningOp<ConcatOp>()) {
    int64_t axis = concatOp.getAxis();
    int64_t span = (getShape(op)[axis] - 1) * steps[axis];
    for (Tensor input : in[0].builder().wrap(concatOp.getInputs())) {
      if (starts[axis] >= 0 && starts[axis] + span < input.dim(axis))
        return slice(input, getShape(op), starts, steps);
      starts[axis] -= input.dim(axis);
    }
  }
  return {};
}

Tensor simplifyOp(PadOp op, Tensors in) {
  if (in[0].size() == 0) return broadcastInDim(in[1], getShape(op), {});
  return in[0].shape() == getShape(op) ? in[0] : Tensor();
}

Tensor simplifyOp(ConcatOp op, Tensors in) {
  auto nonEmpty = filter_to_vector(in, [](Tensor input) { return input.size() > 0; });
  if (nonEmpty.size() == 1) return nonEmpty[0];
  return nonEmpty.size() < in.size() ? concat(nonEmpty, op.getAxis()) : Tensor();
}

Tensor simplifyOp(GatherOp op, Tensors in) {
  if (in[0].size() == 0) return in[0].builder().full(0, getShape(op), getElementType(op));
  if (!matchConstant(in[1]) || in[1].size() > in[0].dim(op.getAxis())) return {};
  // Consecutive constant indices are a slice.
  IntVector indices = Array(matchConstant(in[1])).toIntegers();
  int64_t first = indices[0];
  if (first < 0 || first > in[0].dim(op.getAxis()) - in[1].size() ||
      indices != makeRange(first, first + in[1].size()))
    return {};
  return reshape(sliceAxis(in[0], op.getAxis(), first, in[1].size()), getShape(op));
}

Tensor simplifyOp(ScatterOp op, Tensors in) { return in[2].size() == 0 ? in[0] : Tensor(); }

Tensor simplifyOp(ReduceOp op, Tensors in) {
  Element element = getElementType(op);
  if (in[0].size() == 0)
    return in[0].builder().splat(getIdentity(op.getCombiner(), element), getShape(op), element);
  return in[0].size() == countElements(getShape(op)) ? reshape(in[0], getShape(op)) : Tensor();
}

Tensor simplifyOp(TieShapeOp op, Tensors in) { return matchConstant(in[1]) ? in[0] : Tensor(); }

Tensor simplifyOp(DetachOp op, Tensors in) {
  return !in[0].isFloat() || all_of(in, matchConstant) ? in[0] : Tensor();
}

}  // namespace

Tensor simplify(Builder& builder, Operation* op) {
  ShapeRef shape = getShape(op->getResult(0));
  Element element = getElementType(op->getResult(0));
  SmallVector<Tensor> in = builder.wrap(op->getOperands());
  bool isEmptySum =
      isa<MatMulOp, ConvOp, FoldOp>(op) && any_of(in, [](Tensor x) { return x.size() == 0; });
  if (countElements(shape) == 0 || isEmptySum) return builder.full(0, shape, element);
  if (auto iota = dyn_cast<IotaOp>(op); iota && shape[iota.getAxis()] == 1)
    return builder.full(0, shape, element);

  if (isa<ReshapeOp, TransposeOp, BroadcastOp, ReverseOp, SliceOp, UnfoldOp>(op))
    if (Tensor uniform = foldViewOfUniform(in[0], shape)) return uniform;
  Tensor simplified =
      TypeSwitch<Operation*, Tensor>(op)
          .Case<MapOp, ReshapeOp, TransposeOp, BroadcastOp, ReverseOp, SliceOp, PadOp, ConcatOp,
                GatherOp, ScatterOp, ReduceOp, TieShapeOp, DetachOp>(
              [&](auto typed) { return simplifyOp(typed, in); })
          .Default(Tensor());
  return simplified ? simplified : foldConstants(builder, op, in);
}

}  // namespace onnxc::layer
