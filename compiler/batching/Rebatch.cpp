// Changes the batch size of a graph written for several rows, by tracking each value's batch axis.
#include <map>

#include "compiler/batching/BatchRewriter.h"

namespace onnxc::layer {
namespace {

class Rebatcher : public BatchRewriter {
 public:
  Rebatcher(Builder& builder, ModuleOp module, int64_t originalBatch, int64_t batch, bool isFixed)
      : BatchRewriter(builder, module, batch), originalBatch(originalBatch), isFixed(isFixed) {}

  void addInput(Value old, Tensor input) override {
    values[old] = input;
    subAxes[old] = {0};
  }

  bool isBatched(Value old) const override { return subAxes.contains(old); }

  Tensor getBatchFirst(Value old) override {
    SubAxis subAxis = subAxes.at(old);
    Tensor x = getRewritten(old);
    int64_t outer = x.dim(subAxis.axis) / batch / subAxis.inner;
    if (outer * subAxis.inner == 1) return moveAxis(x, subAxis.axis, 0);
    x = reshape(x, replaceDim(x.shape(), subAxis.axis, {outer, batch, subAxis.inner}));
    return reshape(
        moveAxis(x, subAxis.axis + 1, 0),
        concatDims(batch, replaceDim(getShape(old), subAxis.axis, outer * subAxis.inner)));
  }

 private:
  Tensor buildResult(Operation* op) override {
    if (auto size = dyn_cast<ExtentOp>(op)) return getValidExtent(size);
    if (auto tieShapeOp = dyn_cast<TieShapeOp>(op)) return rewriteTieShape(tieShapeOp);
    if (isa<BatchSumOp>(op) && !isBatched(op->getOperand(0)))
      return getRewritten(op->getOperand(0));

    Value result = op->getResult(0);
    SmallVector<Tensor> operands;
    std::optional<SubAxis> subAxis;
    for (OpOperand& operand : op->getOpOperands()) {
      operands.push_back(getRewritten(operand.get()));
      if (!isBatched(operand.get())) continue;
      std::optional<SubAxis> reached = inferResultSubAxis(operand);
      if (!reached || (subAxis && subAxis != reached)) throw CrossBatchDependency{op->getLoc()};
      subAxis = reached;
      if (subAxis->axis == reducedAxis) operands.back() = maskPaddingRows(operand);
    }

    if (!subAxis) return builder.clone(op, operands, getShape(result));
    if (subAxis->axis != reducedAxis) {
      subAxes[result] = *subAxis;
      return resizeOp(op, operands, *subAxis);
    }
    bool isStatistic = all_of(op->getUsers(), llvm::IsaPred<BatchSumOp>);
    auto reduceOp = dyn_cast<ReduceOp>(op);
    bool isFloatSum = getElementType(result) == Element::F32 &&
                      (!reduceOp || reduceOp.getCombiner() == Combiner::Add);
    if ((isFixed && !isStatistic) || (isDistributed(module) && !isFloatSum))
      throw CrossBatchDependency{op->getLoc()};
    return allReduce(module, builder.clone(op, operands, getShape(result)));
  }
  std::optional<SubAxis> inferResultSubAxis(OpOperand& operand) {
    Operation* op = operand.getOwner();
    SubAxis subAxis = subAxes.at(operand.get());
    if (isa<CustomOp>(op) && subAxis.axis == 0 &&
        getShape(op->getResult(0)).take_front() == getShape(operand.get()).take_front())
      return subAxis;
    // Whole batches may be concatenated and sliced along the batch axis, as in a Siamese network.
    int64_t period = originalBatch * subAxis.inner;
    if (auto concatOp = dyn_cast<ConcatOp>(op); concatOp && concatOp.getAxis() == subAxis.axis)
      if (all_of(op->getOperands(), [&](Value piece) { return isBatched(piece); })) return subAxis;
    if (auto piece = dyn_cast<SliceOp>(op))
      if (piece.getSteps()[subAxis.axis] == 1 && piece.getStarts()[subAxis.axis] % period == 0 &&
          getShape(piece)[subAxis.axis] % period == 0)
        return subAxis;
    return getResultSubAxis(operand, subAxis, originalBatch);
  }

  /// If the sizes depend on the batch size, exactly one of them must be proportional to it.
  Tensor rewriteTieShape(TieShapeOp op) {
    Value x = op.getInput();
    ShapeRef shape = getShape(x);
    std::vector<double> batchSizes = evaluateStatic(op.getSizes()).value().toFloats();
    auto getRowExtent = [&](ExtentOp size) {
      return getShape(size.getInput())[size.getAxis()] / (isBatchExtent(size) ? originalBatch : 1);
    };
    std::vector<double> rowSizes = evaluateStatic(op.getSizes(), getRowExtent).value().toFloats();
    Axes axes = filter_to_vector(makeRange(0, std::ssize(batchSizes)), [&](int64_t index) {
      return batchSizes[index] != rowSizes[index];
    });
    bool isPerAxis = batchSizes.size() == shape.size();

    if (isBatched(x)) {
      SubAxis subAxis = subAxes.at(x);
      if (isPerAxis && !axes.empty() && axes != IntVector{subAxis.axis})
        throw CrossBatchDependency{op.getLoc()};
      subAxes[op] = subAxis;
    } else if (!axes.empty()) {
      int64_t axis = axes[0];
      if (!isPerAxis || axes.size() > 1 ||
          batchSizes[axis] != rowSizes[axis] * static_cast<double>(originalBatch) ||
          shape[axis] % originalBatch != 0)
        throw CrossBatchDependency{op.getLoc()};
      SubAxis subAxis = subAxes[op] = {axis, shape[axis] / originalBatch};
      // A rank does not know the indices of its rows in the global batch.
      if (originalBatch != batch || isDistributed(module)) return resizeUnbatched(x, subAxis);
    }
    return getRewritten(x);
  }

  bool isBatchExtent(ExtentOp size) const {
    return isBatched(size.getInput()) && subAxes.at(size.getInput()).axis == size.getAxis();
  }

  Tensor getValidExtent(ExtentOp op) {
    int64_t size = getShape(op.getInput())[op.getAxis()];
    if (!isBatchExtent(op)) return builder.integer(size);
    Tensor rows = builder.read(getRuntimeScalar(module, "rows"));
    if (isDistributed(module)) rows = toInteger(batchSum(toFloat(rows)));
    return rows * (size / originalBatch);
  }

  Tensor maskPaddingRows(OpOperand& operand) {
    Tensor x = getRewritten(operand.get());
    auto reduceOp = dyn_cast<ReduceOp>(operand.getOwner());
    Scalar identity = getIdentity(reduceOp ? reduceOp.getCombiner() : Combiner::Add, x.element());
    return select(isValidRow(builder, module, x.shape(), batch, subAxes.at(operand.get())), x,
                  builder.splat(identity, {}, x.element()));
  }

  /// `op` for the new batch size. Unbatched operands are resized along the result's batch axis.
  Tensor resizeOp(Operation* op, MutableArrayRef<Tensor> operands, SubAxis subAxis) {
    Shape shape(getShape(op->getResult(0)));
    if (originalBatch == batch) return builder.clone(op, operands, shape);
    for (OpOperand& operand : op->getOpOperands()) {
      if (isBatched(operand.get())) continue;
      std::optional<SubAxis> source = getOperandSubAxis(operand, subAxis, originalBatch);
      if (source || isa<ReshapeOp>(op))
        operands[operand.getOperandNumber()] = resizeUnbatched(operand.get(), source);
    }
    shape[subAxis.axis] = shape[subAxis.axis] / originalBatch * batch;
    if (auto piece = dyn_cast<SliceOp>(op)) {
      IntVector starts(piece.getStarts());
      starts[subAxis.axis] = starts[subAxis.axis] / originalBatch * batch;
      return slice(operands[0], shape, starts, piece.getSteps());
    }
    return builder.clone(op, operands, shape);
  }

  /// Resizes an unbatched value that is uniform along `subAxis`, such as a broadcast bias.
  Tensor resizeUnbatched(Value old, std::optional<SubAxis> subAxis) {
    if (!subAxis) throw CrossBatchDependency{builder.loc};
    Tensor& cached = resizedValues[{old.getDefiningOp(), *subAxis}];
    if (cached) return cached;
    Tensor x = getRewritten(old);
    Shape shape =
        replaceDim(x.shape(), subAxis->axis, x.dim(subAxis->axis) / originalBatch * batch);
    Operation* op = old.getDefiningOp();
    if (std::optional<double> value = x.getSplatValue())
      return cached = builder.full(*value, shape, x.element());
    if (isSameForAllRows(x, *subAxis))
      return cached = reshape(repeatFirstRow(x, *subAxis, batch), shape);
    if (auto random = dyn_cast<RandomOp>(op)) {
      cached = builder.random(shape, random.getStream());
      if (isDistributed(module)) cached.getDefiningOp<RandomOp>().setPerRow(true);
      return cached;
    }
    if (variesAlong(op, subAxis->axis)) throw CrossBatchDependency{builder.loc};
    SmallVector<Tensor> operands = getRewrittenOperands(op);
    return cached = resizeOp(op, operands, *subAxis);
  }

  Tensor repeatFirstRow(Tensor x, SubAxis subAxis, int64_t rows) {
    int64_t inner = subAxis.inner * countElements(x.shape().drop_front(subAxis.axis + 1));
    int64_t outer = x.size() / originalBatch / inner;
    return broadcast(take(reshape(x, {outer, originalBatch, inner}), 1, 0), {outer, rows, inner},
                     1);
  }

  /// Whether `x` is a constant that is the same for every row.
  bool isSameForAllRows(Tensor x, SubAxis subAxis) {
    if (!x.getDefiningOp<ConstantOp>()) return false;
    std::optional<Array> isEqual =
        evaluateStatic(equal(x, reshape(repeatFirstRow(x, subAxis, originalBatch), x.shape())));
    return isEqual && !is_contained(isEqual->toIntegers(), 0);
  }

  int64_t originalBatch;
  bool isFixed;
  DenseMap<Value, SubAxis> subAxes;
  std::map<std::pair<Operation*, SubAxis>, Tensor> resizedValues;
};

}  // namespace

std::unique_ptr<BatchRewriter> createRebatcher(Builder& builder, ModuleOp module,
                                               int64_t originalBatch, int64_t batch, bool isFixed) {
  return std::make_unique<Rebatcher>(builder, module, originalBatch, batch, isFixed);
}

}  // namespace onnxc::layer
