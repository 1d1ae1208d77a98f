// `layer-rematerialize`: activation checkpointing. It splits the forward pass into segments and
// keeps only the values that cross a boundary. The backward pass recomputes the others.

#include "compiler/fusion/FusionPasses.h"
#include "compiler/fusion/Materialization.h"
#include "dialects/layer/Module.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERREMATERIALIZE
#include "compiler/fusion/FusionPasses.h.inc"

namespace {

class Rematerializer {
 public:
  /// The forward pass is everything up to the loss.
  explicit Rematerializer(layer::WriteOp loss) {
    for (Operation& op : llvm::make_range(loss->getBlock()->begin(), loss->getIterator())) {
      if (op.getNumResults() == 0) continue;
      positions[&op] = forward.size();
      forward.push_back(&op);
    }
    for (Operation* op : forward) {
      if (op->getNumOperands() == 0 || isa<layer::BroadcastOp>(op) ||
          (isView(op) && freeValues.contains(op->getOperand(0))))
        freeValues.insert(op->getResult(0));
      if (isa<layer::ConvOp, layer::MatMulOp>(op))
        totalElements += getElementCount(op->getResult(0));
    }
    backward = to_vector(
        make_pointer_range(llvm::make_range(loss->getIterator(), loss->getBlock()->end())));
  }

  void run(int64_t segmentCount) {
    chooseBoundaries(segmentCount);
    for (Operation* op : backward) {
      OpBuilder builder(op);
      for (OpOperand& operand : op->getOpOperands())
        operand.set(recomputeValue(builder, operand.get()));
    }
  }

 private:
  size_t findLastForwardUse(Operation* op) const {
    size_t last = positions.at(op);
    for (Operation* user : op->getUsers()) last = std::max(last, positions.lookup(user));
    return last;
  }

  /// Each boundary is where the fewest elements are live, near the position that would give every
  /// segment an equal share of the contractions' results.
  void chooseBoundaries(int64_t segmentCount) {
    SmallVector<int64_t> liveChanges(forward.size() + 1);
    for (Operation* op : forward) {
      if (freeValues.contains(op->getResult(0))) continue;
      liveChanges[positions[op] + 1] += getElementCount(op->getResult(0));
      liveChanges[findLastForwardUse(op) + 1] -= getElementCount(op->getResult(0));
    }
    SmallVector<std::pair<int64_t, size_t>> best(segmentCount + 1,
                                                 {std::numeric_limits<int64_t>::max(), 0});
    int64_t liveElements = 0;
    int64_t doneElements = 0;
    for (auto [position, op] : enumerate(forward)) {
      auto& nearest = best[(2 * doneElements * segmentCount + totalElements) /
                           (2 * std::max<int64_t>(totalElements, 1))];
      nearest = std::min(nearest, {liveElements += liveChanges[position], position});
      if (isa<layer::ConvOp, layer::MatMulOp>(op))
        doneElements += getElementCount(op->getResult(0));
    }
    for (auto [size, position] : ArrayRef(best).drop_front().drop_back())
      if (position > 0) boundaries.push_back(position);
  }

  /// Values of the last segment are needed immediately, and small ones, such as a normalization's
  /// statistics, cost more to recompute than to keep.
  bool isKept(Operation* op) const {
    const auto* next = llvm::upper_bound(boundaries, positions.at(op));
    if (next == boundaries.end() || op->getNumOperands() == 0) return true;
    if (freeValues.contains(op->getResult(0))) return false;
    return findLastForwardUse(op) >= *next ||
           (isa<layer::ReduceOp>(op) &&
            16 * getElementCount(op->getResult(0)) <= getElementCount(op->getOperand(0)));
  }

  Value recomputeValue(OpBuilder& builder, Value value) {
    Operation* op = value.getDefiningOp();
    if (!positions.contains(op) || copies.contains(value)) return copies.lookupOrDefault(value);
    if (isKept(op)) return value;
    for (Value operand : op->getOperands()) recomputeValue(builder, operand);
    return builder.clone(*op, copies)->getResult(0);
  }

  SmallVector<Operation*> forward, backward;
  DenseMap<Operation*, size_t> positions;
  DenseSet<Value> freeValues;  // Values that need no storage: globals, their views, broadcasts.
  int64_t totalElements = 0;
  SmallVector<size_t> boundaries;  // The first position of each segment but the first.
  IRMapping copies;
};

struct RematerializePass : impl::LayerRematerializeBase<RematerializePass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>())
      if (layer::WriteOp loss = layer::findWrite(program.front(), "loss"))
        Rematerializer(loss).run(segmentCount);
  }
};

}  // namespace
}  // namespace onnxc
