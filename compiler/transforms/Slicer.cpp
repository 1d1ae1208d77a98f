// Pushes a slice up through the ops that define a value, as far as they treat slices independently.
#include "compiler/transforms/Slicer.h"

namespace onnxc::layer {

Tensor Slicer::getSlice(Value value, SubAxis subAxis) {
  Tensor& cached = slices[{value.getDefiningOp(), subAxis}];
  return cached ? cached : cached = buildSlice(value, subAxis);
}

Tensor Slicer::recomputeFullValue(Value value) {
  Operation* op = value.getDefiningOp();
  auto operands = map_to_vector(op->getOperands(), [&](Value x) { return getFullValue(x); });
  if (llvm::equal(operands, op->getOperands(), [](Tensor a, Value b) { return a.value() == b; }))
    return builder.wrap(value);
  builder.loc = op->getLoc();
  return builder.clone(op, operands, getShape(value));
}

Tensor Slicer::buildSlice(Value value, SubAxis subAxis) {
  Operation* op = value.getDefiningOp();
  auto extract = [&](Tensor x) { return extractSlice(x, subAxis, op->getLoc()); };
  if (!isRecomputed(value)) return extract(builder.wrap(value));
  if (variesAlong(op, subAxis.axis)) return extract(recomputeFullValue(value));

  SmallVector<Tensor> operands;
  for (OpOperand& operand : op->getOpOperands()) {
    std::optional<SubAxis> source = getOperandSubAxis(operand, subAxis, count);
    if (!source && isa<ReshapeOp>(op)) return extract(recomputeFullValue(value));
    operands.push_back(source ? getSlice(operand.get(), *source) : getFullValue(operand.get()));
  }
  builder.loc = op->getLoc();
  return builder.clone(op, operands, getSliceShape(getShape(value), subAxis));
}

Shape IndexSlicer::getSliceShape(ShapeRef shape, SubAxis subAxis) const {
  return replaceDim(shape, subAxis.axis, shape[subAxis.axis] / count);
}

Tensor IndexSlicer::extractSlice(Tensor x, SubAxis subAxis, Location loc) {
  Shape shape = getSliceShape(x.shape(), subAxis);
  if (std::optional<double> value = x.getSplatValue())
    return builder.full(*value, shape, x.element());
  builder.loc = loc;
  return reshape(
      gather(reshape(x, splitSubAxis(x.shape(), subAxis, count)), index, subAxis.axis + 1), shape);
}

}  // namespace onnxc::layer
