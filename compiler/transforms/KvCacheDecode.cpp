// `layer-add-decode`: adds @decode, which computes the next token's logits at a position of row 0.
//
// It is @predict sliced to that position. An operand that is needed at every position, as
// attention's keys and values are, becomes a KV cache: a global to which each run writes its own
// position. In a causal model, the cache equals what a run over the whole window would compute.
#include "compiler/Passes.h"
#include "compiler/transforms/Slicer.h"
#include "dialects/layer/Math.h"
#include "dialects/layer/Module.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERADDDECODE
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

/// Whether `value` is a scaled view that repeats its source, as grouped-query attention does heads.
bool repeatsSource(Value value) {
  Operation* op = value.getDefiningOp();
  auto map = dyn_cast<MapOp>(op);
  bool isScale = map && map.getKind() == Map::Mul && map.getInputs()[1].getDefiningOp<ConstantOp>();
  if (isScale || isa<ReshapeOp, TransposeOp>(op)) return repeatsSource(op->getOperand(0));
  return isa<BroadcastOp>(op);
}

class PositionSlicer : public IndexSlicer {
 public:
  /// `tokens` is [1, positions].
  PositionSlicer(Tensor position, Tensor tokens, ModuleOp module)
      : IndexSlicer(position, tokens.dim(1)), module(module) {
    Operation* first = tokens.value().getDefiningOp();
    subAxes[tokens] = {SubAxis{1}};
    for (Operation* op = first->getNextNode(); op; op = op->getNextNode())
      for (OpOperand& operand : op->getOpOperands()) propagateSubAxes(operand);
    fullValues[tokens] = tokens;
  }

 private:
  void propagateSubAxes(OpOperand& operand) {
    if (!subAxes.contains(operand.get()) || operand.getOwner()->getNumResults() == 0) return;
    SmallVector<SubAxis> before = subAxes[operand.get()];
    SmallVector<SubAxis>& after = subAxes[operand.getOwner()->getResult(0)];
    for (SubAxis subAxis : before) {
      std::optional<SubAxis> reached = getResultSubAxis(operand, subAxis, count);
      if (reached && reached->axis >= 0 && !is_contained(after, *reached))
        after.push_back(*reached);
    }
  }

  Tensor getFullValue(Value value) override {
    if (!subAxes.contains(value)) return builder.wrap(value);
    if (Tensor existing = fullValues.lookup(value)) return existing;
    Tensor built = subAxes[value].size() == 1 && !repeatsSource(value)
                       ? updateCache(value, subAxes[value][0])
                       : recomputeFullValue(value);
    return fullValues[value] = built;
  }

  Tensor updateCache(Value value, SubAxis subAxis) {
    Shape shape = splitSubAxis(getShape(value), subAxis, count);
    int64_t axis = subAxis.axis + 1;
    Tensor current =
        broadcast(reshape(getSlice(value, subAxis), dropDims(shape, axis)), shape, axis);
    std::string name = fmt::format("kv_cache.{}", cacheCount++);
    GlobalOp global =
        declareGlobal(module, name, name, Role::Runtime, shape, getElementType(value));
    Tensor isCurrent = broadcastInDim(equal(builder.iota(count, 0), toFloat(index)), shape, axis);
    Tensor cache = select(isCurrent, current, builder.read(global));
    builder.write(global, cache);
    return reshape(cache, getShape(value));
  }

  ModuleOp module;
  /// The position sub-axes of each value that depends on the tokens. Attention's scores have two.
  DenseMap<Value, SmallVector<SubAxis>> subAxes;
  DenseMap<Value, Tensor> fullValues;
  int cacheCount = 0;
};

/// The input [rows, positions] that indexes a table of `vocabulary` entries, or null.
ReadOp findTokens(func::FuncOp program, ShapeRef shape, int64_t vocabulary) {
  for (CheckOp check : program.getOps<CheckOp>()) {
    Operation* source = check.getIndices().getDefiningOp();
    while (isa<ReshapeOp, TransposeOp>(source)) source = source->getOperand(0).getDefiningOp();
    auto read = dyn_cast<ReadOp>(source);
    if (read && check.getLimit() == vocabulary && getShape(read) == shape) return read;
  }
  return {};
}

Tensor stripSoftmax(Tensor scores) {
  if (auto view = scores.getDefiningOp<ReshapeOp>())
    scores = scores.builder().wrap(view.getInput());
  auto softmax = scores.getDefiningOp<SoftmaxOp>();
  return softmax ? scores.builder().wrap(softmax.getInput()) : scores;
}

struct AddDecodePass : impl::LayerAddDecodeBase<AddDecodePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto predict = findProgram(module, ProgramKind::Predict);
    auto globals = module.getOps<GlobalOp>();
    auto output = find_if(globals, [](GlobalOp op) { return op.getRole() == Role::Output; });
    if (!predict || output == globals.end() || getBatchSize(module) == 0) return;
    ShapeRef shape = getShape(*output);
    if (shape.size() != 3 || !findTokens(predict, shape.drop_back(), shape.back())) return;

    func::FuncOp decode = predict.clone();
    setProgramKind(decode, ProgramKind::Decode);
    module.push_back(decode);
    auto ops = OpBuilder::atBlockTerminator(&decode.front());
    Builder builder(ops, decode.getLoc());
    Value scores = findWrite(decode.front(), (*output).getSymName()).getValue();
    for (WriteOp write : make_early_inc_range(decode.getOps<WriteOp>())) write.erase();

    IndexSlicer firstRow(builder.integer(0), getBatchSize(module));
    Tensor tokens = firstRow.getSlice(findTokens(decode, shape.drop_back(), shape.back()), {0});
    Tensor window = firstRow.getSlice(scores, {0});
    PositionSlicer slicer(builder.read(getRuntimeScalar(module, "position")), tokens, module);
    Tensor logits = reshape(toFloat(stripSoftmax(slicer.getSlice(window, {1}))), shape.back());
    builder.write(declareGlobal(module, "next_logits", "next_logits", Role::Runtime, shape.back()),
                  logits);
    eraseDeadOps(decode);
  }
};

}  // namespace
}  // namespace onnxc
