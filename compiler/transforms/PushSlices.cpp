// `layer-push-slices`: where only one position of a value is read, computes only that position. A
// classifier on the first token thus skips most of its last layer.
#include "compiler/Passes.h"
#include "compiler/transforms/Slicer.h"
#include "dialects/layer/Module.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERPUSHSLICES
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

/// Recomputes the values that nothing but the slice depends on.
class ExclusiveSlicer : public IndexSlicer {
 public:
  ExclusiveSlicer(Tensor index, OpOperand& input, int64_t axis)
      : IndexSlicer(index, getShape(input.get())[axis]) {
    std::map<std::pair<Operation*, SubAxis>, unsigned> slicedUseCounts;
    SmallVector<std::pair<Value, SubAxis>> pending{{input.get(), {axis}}};
    while (!pending.empty()) {
      auto [value, subAxis] = pending.pop_back_val();
      Operation* op = value.getDefiningOp();
      if (!value.hasNUses(++slicedUseCounts[{op, subAxis}]) || variesAlong(op, subAxis.axis))
        continue;
      exclusive.insert(value);
      for (OpOperand& operand : op->getOpOperands())
        if (std::optional<SubAxis> source = getOperandSubAxis(operand, subAxis, count))
          pending.emplace_back(operand.get(), *source);
    }
  }

  bool savesMatmul() const {
    return any_of(exclusive, [](Value value) { return isa<MatMulOp>(value.getDefiningOp()); });
  }

 private:
  bool isRecomputed(Value value) const override { return exclusive.contains(value); }

  DenseSet<Value> exclusive;
};

void pushSlice(SliceOp op) {
  ShapeRef input = getShape(op.getInput());
  int64_t axis = std::ranges::mismatch(input, getShape(op)).in1 - input.begin();
  if (axis == std::ssize(input) || getShape(op) != ShapeRef(replaceDim(input, axis, 1))) return;
  OpBuilder ops(op);
  Builder builder(ops, op.getLoc());
  ExclusiveSlicer slicer(builder.integer(op.getStarts()[axis]), op.getInputMutable(), axis);
  if (slicer.savesMatmul()) op.replaceAllUsesWith(slicer.getSlice(op.getInput(), {axis}).value());
}

struct PushSlicesPass : impl::LayerPushSlicesBase<PushSlicesPass> {
  void runOnOperation() override {
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
      for (SliceOp op : to_vector(program.getOps<SliceOp>())) pushSlice(op);
      eraseDeadOps(program);
    }
  }
};

}  // namespace
}  // namespace onnxc
