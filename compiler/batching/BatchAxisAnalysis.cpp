// Describes how each op maps the axes of its operands to those of its result.
#include "compiler/batching/BatchAxisAnalysis.h"

namespace onnxc::layer {
namespace {

/// Marks an operand's axis that neither maps to an axis of the result nor is reduced.
constexpr int64_t mixedAxis = -2;

/// For each axis of an operand, the axis of the result that it becomes. Not for reshapes.
IntVector mapOperandAxes(OpOperand& operand) {
  Operation* op = operand.getOwner();
  unsigned index = operand.getOperandNumber();
  auto rank = std::ssize(getShape(operand.get()));
  auto resultRank = std::ssize(getShape(op->getResult(0)));
  IntVector resultAxes = makeRange(0, rank);
  auto markMixed = [&](AxesRef axes) {
    for (int64_t axis : axes) resultAxes[axis] = mixedAxis;
  };
  TypeSwitch<Operation*>(op)
      .Case([&](TransposeOp op) { resultAxes = invertPermutation(op.getPermutation()); })
      .Case([&](BroadcastOp op) { resultAxes = dropDims(makeRange(0, resultRank), op.getAxes()); })
      .Case([&](ReverseOp op) { markMixed(op.getAxes()); })
      .Case<SoftmaxOp, ConcatOp>([&](auto op) { markMixed(op.getAxis()); })
      .Case<SliceOp, PadOp>([&](auto op) {
        for (int64_t axis : makeRange(0, rank))
          if (getShape(operand.get())[axis] != getShape(op)[axis]) markMixed(axis);
      })
      .Case([&](UnfoldOp op) { markMixed(makeRange(rank - std::ssize(op.getStrides()), rank)); })
      .Case(
          [&](FoldOp op) { markMixed(makeRange(resultRank - std::ssize(op.getStrides()), rank)); })
      .Case([&](GatherOp op) {
        int64_t axis = op.getAxis();
        int64_t end = axis + std::ssize(getShape(op.getIndices()));
        resultAxes = index == 1 ? makeRange(axis, end)
                                : concatDims(concatDims(makeRange(0, axis), mixedAxis),
                                             makeRange(end, resultRank));
      })
      .Case([&](ScatterOp op) {
        if (index == 0) return markMixed(op.getAxis());
        IntVector indexed(getShape(op.getIndices()).size(), mixedAxis);
        resultAxes =
            index == 1 ? indexed : replaceDim(makeRange(0, resultRank), op.getAxis(), indexed);
      })
      .Case([&](ReduceOp op) {
        int64_t next = 0;
        for (int64_t& resultAxis : resultAxes)
          resultAxis = is_contained(op.getAxes(), resultAxis) ? reducedAxis : next++;
      })
      .Case<CustomOp, PermuteOp>([&](auto) { markMixed(makeRange(0, rank)); })
      .Case([&](MatMulOp) { resultAxes[rank - 1 - index] = reducedAxis; })
      .Case([&](ConvOp op) {
        markMixed(makeRange(index == 0 && op.getRole() != ConvRole::WeightGradient ? 1 : 0, rank));
      });
  return resultAxes;
}

}  // namespace

std::optional<SubAxis> getReshapedSubAxis(SubAxis subAxis, int64_t size, IntArrayRef from,
                                          IntArrayRef to) {
  int64_t stride = subAxis.inner * countElements(from.drop_front(subAxis.axis + 1));
  for (int64_t axis : makeRange(0, std::ssize(to))) {
    int64_t axisStride = countElements(to.drop_front(axis + 1));
    if (stride > 0 && stride % axisStride == 0 && to[axis] % (stride / axisStride * size) == 0)
      return SubAxis{axis, stride / axisStride};
  }
  return {};
}

bool variesAlong(Operation* op, int64_t axis) {
  if (auto iota = dyn_cast<IotaOp>(op)) return iota.getAxis() == axis;
  if (isa<BroadcastOp, ReshapeOp>(op)) return false;
  return none_of(op->getOpOperands(),
                 [&](OpOperand& operand) { return is_contained(mapOperandAxes(operand), axis); });
}

std::optional<SubAxis> getResultSubAxis(OpOperand& operand, SubAxis subAxis, int64_t size) {
  if (auto reshaped = dyn_cast<ReshapeOp>(operand.getOwner()))
    return getReshapedSubAxis(subAxis, size, getShape(operand.get()), getShape(reshaped));
  int64_t resultAxis = mapOperandAxes(operand)[subAxis.axis];
  return resultAxis == mixedAxis ? std::nullopt : std::optional(SubAxis{resultAxis, subAxis.inner});
}

std::optional<SubAxis> getOperandSubAxis(OpOperand& operand, SubAxis subAxis, int64_t size) {
  if (auto reshaped = dyn_cast<ReshapeOp>(operand.getOwner()))
    return getReshapedSubAxis(subAxis, size, getShape(reshaped), getShape(operand.get()));
  IntVector resultAxes = mapOperandAxes(operand);
  const auto* source = llvm::find(resultAxes, subAxis.axis);
  if (source == resultAxes.end()) return {};
  return SubAxis{source - resultAxes.begin(), subAxis.inner};
}

}  // namespace onnxc::layer
