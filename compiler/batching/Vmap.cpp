// Vectorizes a graph that was written for one row, by giving its values a leading batch axis.
#include "compiler/batching/BatchRewriter.h"

namespace onnxc::layer {
namespace {

IntVector shiftAxes(AxesRef axes) {
  return map_to_vector(axes, [](int64_t axis) { return axis + 1; });
}

class VmapRewriter : public BatchRewriter {
 public:
  using BatchRewriter::BatchRewriter;

  void addInput(Value old, Tensor input) override {
    values[old] = input;
    batched.insert(old);
  }

  bool isBatched(Value old) const override { return batched.contains(old); }

  Tensor getBatchFirst(Value old) override { return reshape(getLifted(old), getCompactShape(old)); }

 private:
  Tensor buildResult(Operation* op) override {
    if (auto size = dyn_cast<ExtentOp>(op))
      return builder.integer(getShape(size.getInput())[size.getAxis()]);
    if (auto batchSumOp = dyn_cast<BatchSumOp>(op)) {
      Tensor x = getLifted(batchSumOp.getInput());
      return allReduce(module, sum(select(isValidRow(builder, module, x.shape(), batch), x, 0), 0));
    }
    Value result = op->getResult(0);
    if (none_of(op->getOperands(), [&](Value x) { return isBatched(x); }) && !isSampledPerRow(op))
      return builder.clone(op, getRewrittenOperands(op), getShape(result));
    batched.insert(result);
    return reshape(liftAnyOp(op), getCompactShape(result));
  }
  /// Noise on a weight is shared by the rows. Any other noise is sampled for each row.
  static bool isSampledPerRow(Operation* op) {
    auto random = dyn_cast<RandomOp>(op);
    return random && (!random.getLike() || evaluateStatic(random.getLike()));
  }

  Shape getLiftedShape(Value old) const { return concatDims(batch, getShape(old)); }

  /// The batch axis replaces a leading 1, which gives the shapes of a graph written for many rows.
  Shape getCompactShape(Value old) const {
    ShapeRef shape = getShape(old);
    return concatDims(batch, !shape.empty() && shape[0] == 1 ? shape.drop_front() : shape);
  }

  /// [batch, the old shape...], whether or not the value is batched.
  Tensor getLifted(Value old) const {
    return isBatched(old) ? reshape(getRewritten(old), getLiftedShape(old))
                          : broadcast(getRewritten(old), getLiftedShape(old), 0);
  }

  Tensor getCompact(Value old) {
    if (isBatched(old)) return getRewritten(old);
    Shape shape = getCompactShape(old);
    return broadcast(dropLeadingOne(getRewritten(old), IntArrayRef(shape).drop_front()), shape, 0);
  }

  /// A reshape that leaves a broadcast outermost, where later rewrites can still see it.
  Tensor dropLeadingOne(Tensor x, ShapeRef shape) {
    auto broadcastOp = x.getDefiningOp<BroadcastOp>();
    if (x.shape() == shape || !broadcastOp || broadcastOp.getAxes()[0] != 0)
      return reshape(x, shape);
    Axes axes = map_to_vector(broadcastOp.getAxes().drop_front(), [](int64_t a) { return a - 1; });
    return broadcast(builder.wrap(broadcastOp.getInput()), shape, axes);
  }

  /// The op for all rows, in any shape that has the batch axis first.
  Tensor liftAnyOp(Operation* op) {
    Value result = op->getResult(0);
    Shape shape = getLiftedShape(result);
    auto x = [&] { return getLifted(op->getOperand(0)); };
    auto mapOperands = [&](auto get) { return map_to_vector(op->getOperands(), get); };
    return TypeSwitch<Operation*, Tensor>(op)
        .Case<MapOp, DetachOp, CheckOp, RandomOp>([&](auto) {
          return builder.clone(op, mapOperands([&](Value old) { return getCompact(old); }),
                               getCompactShape(result));
        })
        .Case<ReshapeOp, UnfoldOp, FoldOp>([&](auto) { return builder.clone(op, x(), shape); })
        .Case([&](TransposeOp op) {
          return transpose(x(), concatDims(0, shiftAxes(op.getPermutation())));
        })
        .Case([&](BroadcastOp op) { return broadcast(x(), shape, shiftAxes(op.getAxes())); })
        .Case([&](ReverseOp op) { return reverse(x(), shiftAxes(op.getAxes())); })
        .Case([&](ReduceOp op) { return reduce(op.getCombiner(), x(), shiftAxes(op.getAxes())); })
        .Case([&](SoftmaxOp op) { return softmax(x(), op.getAxis() + 1, op.getLog()); })
        .Case([&](SliceOp op) {
          return slice(x(), shape, concatDims(0, op.getStarts()), concatDims(1, op.getSteps()));
        })
        .Case([&](PadOp op) {
          if (isBatched(op.getFill())) throw CrossBatchDependency{op.getLoc()};
          return pad(x(), getRewritten(op.getFill()), shape, concatDims(0, op.getStarts()),
                     concatDims(1, op.getSteps()));
        })
        .Case([&](ConcatOp op) {
          return concat(mapOperands([&](Value old) { return getLifted(old); }), op.getAxis() + 1);
        })
        .Case<GatherOp, ScatterOp, MatMulOp, ConvOp, CustomOp>([&](auto op) { return liftOp(op); });
  }

  /// [batch, a..., n, b...] as [a..., batch · n, b...], for `getStackedIndices`.
  Tensor stackTables(Value table, int64_t axis) {
    return reshape(moveAxis(getLifted(table), 0, axis),
                   replaceDim(getShape(table), axis, batch * getShape(table)[axis]));
  }

  Tensor getStackedIndices(Value indices, int64_t size) {
    return getLifted(indices) + builder.iota(getLiftedShape(indices), 0, Element::I64) * size;
  }

  Tensor liftOp(GatherOp op) {
    int64_t axis = op.getAxis();
    Value table = op.getInput();
    if (!isBatched(op.getIndices()))
      return gather(getLifted(table), getRewritten(op.getIndices()), axis + 1);
    if (!isBatched(table))
      return moveAxis(gather(getRewritten(table), getLifted(op.getIndices()), axis), axis, 0);
    Tensor indices = getStackedIndices(op.getIndices(), getShape(table)[axis]);
    return moveAxis(gather(stackTables(table, axis), indices, axis), axis, 0);
  }

  Tensor liftOp(ScatterOp op) {
    int64_t axis = op.getAxis();
    int64_t size = getShape(op)[axis];
    Tensor updates = getLifted(op.getUpdates());
    if (!isBatched(op.getIndices()))
      return scatter(op.getCombiner(), getLifted(op.getInput()), getRewritten(op.getIndices()),
                     updates, axis + 1);
    Tensor y = scatter(op.getCombiner(), stackTables(op.getInput(), axis),
                       getStackedIndices(op.getIndices(), size), moveAxis(updates, 0, axis), axis);
    return moveAxis(reshape(y, replaceDim(getShape(op), axis, {batch, size})), axis, 0);
  }

  /// [batch, n, ...] as [batch · n, ...].
  Shape getMergedShape(Value old) const {
    return replaceDim(getShape(old), 0, batch * getShape(old)[0]);
  }
  Tensor mergeBatchAxis(Value old) { return reshape(getLifted(old), getMergedShape(old)); }

  Tensor liftOp(MatMulOp op) {
    if (isBatched(op.getRhs()) || getShape(op).size() > 2)
      return matmul(getLifted(op.getLhs()), getLifted(op.getRhs()));
    return matmul(mergeBatchAxis(op.getLhs()), getRewritten(op.getRhs()));
  }

  Tensor liftOp(ConvOp op) {
    if (isBatched(op.getRhs()) || op.getRole() == ConvRole::WeightGradient)
      throw CrossBatchDependency{op.getLoc()};
    return builder.clone(op, {mergeBatchAxis(op.getLhs()), getRewritten(op.getRhs())},
                         getMergedShape(op));
  }

  /// A custom function treats the rows along its first axis independently.
  Tensor liftOp(CustomOp op) {
    auto operands = map_to_vector(op.getInputs(), [&](Value old) {
      if (!isBatched(old)) return getRewritten(old);
      if (getShape(old).empty() || getShape(old).take_front() != getShape(op).take_front())
        throw CrossBatchDependency{op.getLoc()};
      return mergeBatchAxis(old);
    });
    return builder.clone(op, operands, getMergedShape(op));
  }

  DenseSet<Value> batched;
};

}  // namespace

std::unique_ptr<BatchRewriter> createVmapRewriter(Builder& builder, ModuleOp module,
                                                  int64_t batch) {
  return std::make_unique<VmapRewriter>(builder, module, batch);
}

}  // namespace onnxc::layer
