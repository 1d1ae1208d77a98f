// `layer-chunk-logits`: computes a large vocabulary's logits, their loss and their gradient's
// matmuls one chunk of rows at a time. Only one chunk is stored, and nothing is recomputed.
#include "compiler/Passes.h"
#include "compiler/transforms/Slicer.h"
#include "dialects/layer/Module.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERCHUNKLOGITS
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

int64_t getElementCount(Value value) { return countElements(getShape(value)); }

/// The values from some logits to the last value of their size, and the sub-axis of their chunks.
class LogitsRegion {
 public:
  LogitsRegion(MatMulOp logits, int64_t chunkCount, SubAxis subAxis)
      : logits(logits), chunkCount(chunkCount) {
    subAxes[logits] = subAxis;
    DenseSet<Value> derived{logits};
    SmallVector<Operation*> dependents;
    for (Operation* op = logits; op; op = op->getNextNode()) {
      auto isDerived = [&](Value x) { return derived.contains(x); };
      if (op != logits && none_of(op->getOperands(), isDerived)) continue;
      dependents.push_back(op);
      derived.insert_range(op->getResults());
      if (std::optional<SubAxis> reached = inferSubAxis(op)) subAxes[op->getResult(0)] = *reached;
    }
    for (Operation* op : llvm::reverse(dependents)) classifyOp(op);
    std::ranges::reverse(exits);

    // A chunk cannot depend on a value that needs every chunk, such as the loss.
    for (Operation* op : dependents)
      if (isInside(op) || (op->getNumResults() > 0 && is_contained(exits, op->getResult(0))))
        for (Value operand : op->getOperands())
          isLegal &= !derived.contains(operand) || inside.contains(operand);
  }

  /// A sum over the chunks, such as the weight's gradient, stays in memory throughout.
  bool savesMemory() const {
    int64_t peakElements = getElementCount(logits) / chunkCount;
    for (Value exit : exits)
      peakElements += subAxes.at(exit).axis == reducedAxis ? getElementCount(exit) : 0;
    return isLegal && !exits.empty() && peakElements < getElementCount(logits);
  }

  void rewrite() {
    Operation* anchor = exits.back().getDefiningOp();
    OpBuilder ops(anchor);
    Builder builder(ops, logits.getLoc());
    Operation* before = anchor->getPrevNode();
    SmallVector<SmallVector<Tensor>> exitSlices(exits.size());
    for (int64_t index = 0; index < chunkCount; ++index) {
      ChunkSlicer slicer(builder.integer(index), *this);
      for (auto [exit, slices] : zip(exits, exitSlices)) slicer.appendSlice(exit, slices);
    }
    for (auto [exit, slices] : zip(exits, exitSlices)) {
      int64_t axis = subAxes[exit].axis;
      exit.replaceAllUsesWith(
          axis == reducedAxis ? slices[0] : reshape(concat(slices, axis + 1), getShape(exit)));
    }
    delayUsers(before, anchor);
  }

 private:
  struct ChunkSlicer : IndexSlicer {
    ChunkSlicer(Tensor index, LogitsRegion& region)
        : IndexSlicer(index, region.chunkCount), region(region) {}

    bool isRecomputed(Value value) const override {
      return region.subAxes.contains(value) || region.isLarge(value);
    }

    /// Appends this chunk's slice of `exit`, or adds it to the running sum.
    void appendSlice(Value exit, SmallVector<Tensor>& slices) {
      SubAxis subAxis = region.subAxes[exit];
      if (subAxis.axis != reducedAxis) {
        Tensor chunk = getSlice(exit, subAxis);
        return slices.push_back(reshape(chunk, splitSubAxis(chunk.shape(), subAxis, 1)));
      }
      Operation* op = exit.getDefiningOp();
      auto operands = map_to_vector(op->getOpOperands(), [&](OpOperand& x) {
        auto found = region.subAxes.find(x.get());
        bool isKnown = found != region.subAxes.end();
        return getSlice(x.get(), isKnown ? found->second : *getOperandSubAxis(x, subAxis, count));
      });
      builder.loc = op->getLoc();
      Tensor addend = builder.clone(op, operands, getShape(exit));
      slices = {accumulateEagerly(slices.empty() ? Tensor() : slices[0], addend)};
    }

    LogitsRegion& region;
  };

  bool isLarge(Value value) const {
    return getElementCount(value) >= getElementCount(logits) &&
           is_contained(getShape(value), getShape(logits).back());
  }
  bool isInside(Operation* op) const {
    return op->getNumResults() > 0 && inside.contains(op->getResult(0));
  }

  /// The sub-axis of the chunks in the op's result, if all its operands imply the same one.
  std::optional<SubAxis> inferSubAxis(Operation* op) const {
    std::optional<SubAxis> common;
    for (OpOperand& operand : op->getOpOperands()) {
      auto found = subAxes.find(operand.get());
      if (op->getNumResults() == 0 || found == subAxes.end() || found->second.axis < 0) continue;
      std::optional<SubAxis> reached = getResultSubAxis(operand, found->second, chunkCount);
      if (!reached || (common && common != reached)) return {};
      common = reached;
    }
    auto reduce = dyn_cast<ReduceOp>(op);
    bool isSum = !reduce || reduce.getCombiner() == Combiner::Add;
    return common && common->axis == reducedAxis && !isSum ? std::nullopt : common;
  }

  void classifyOp(Operation* op) {
    bool readsLarge =
        any_of(op->getOperands(), [&](Value x) { return subAxes.contains(x) && isLarge(x); });
    if (op->getNumResults() == 0 || !subAxes.contains(op->getResult(0))) {
      isLegal &= !readsLarge;
      return;
    }
    Value value = op->getResult(0);
    auto isInner = [&](Operation* user) { return isInside(user); };
    if (subAxes[value].axis >= 0 && (isLarge(value) || any_of(op->getUsers(), isInner)))
      inside.insert(value);
    if (!isInside(op) ? readsLarge : !isLarge(value) && !all_of(op->getUsers(), isInner))
      exits.push_back(value);
  }

  /// Moves the ops up to `last` that now depend on the chunks, such as the loss, before `anchor`.
  void delayUsers(Operation* last, Operation* anchor) {
    SmallVector<Operation*> candidates;
    for (Operation* op = logits; op != last->getNextNode(); op = op->getNextNode())
      candidates.push_back(op);
    DenseSet<Operation*> unmoved(candidates.begin(), candidates.end());
    for (Operation& op : llvm::make_range(logits->getBlock()->begin(), logits->getIterator()))
      unmoved.insert(&op);
    for (Operation* op : candidates) {
      if (all_of(op->getOperands(), [&](Value x) { return unmoved.contains(x.getDefiningOp()); }))
        continue;
      unmoved.erase(op);
      op->moveBefore(anchor);
    }
  }

  mutable MatMulOp logits;
  int64_t chunkCount;
  DenseMap<Value, SubAxis> subAxes;
  DenseSet<Value> inside;
  SmallVector<Value> exits;  ///< The small values that ops outside the region use.
  bool isLegal = true;
};

struct ChunkLogitsPass : impl::LayerChunkLogitsBase<ChunkLogitsPass> {
  using LayerChunkLogitsBase::LayerChunkLogitsBase;

  void runOnOperation() override {
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
      if (!findWrite(program.front(), "loss")) continue;
      auto isWide = [&](MatMulOp op) { return getShape(op).back() >= minClasses; };
      for (MatMulOp logits : filter_to_vector(program.getOps<MatMulOp>(), isWide))
        if (tryChunking(logits)) break;
      eraseDeadOps(program);
    }
  }

  /// The chunks must survive reshapes, such as that of [rows · positions] to [rows, positions].
  bool tryChunking(MatMulOp logits) {
    constexpr int64_t maxChunkCount = 64;
    int64_t axis = std::ssize(getShape(logits)) - 2;
    int64_t rows = getShape(logits)[axis];
    for (int64_t chunkCount = std::min(rows / minRows, maxChunkCount); chunkCount > 1;
         --chunkCount) {
      for (int64_t outer = 1; outer * chunkCount <= rows; ++outer) {
        if (rows % (outer * chunkCount) != 0) continue;
        LogitsRegion region(logits, chunkCount, {axis, rows / outer / chunkCount});
        if (!region.savesMemory()) continue;
        region.rewrite();
        return true;
      }
    }
    return false;
  }
};

}  // namespace
}  // namespace onnxc
