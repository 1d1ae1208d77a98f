// Follows a softmax to the matmuls on either side of it, through any masks, biases and dropout.
#include "compiler/transforms/MatchAttention.h"

#include "mlir/IR/Matchers.h"

namespace onnxc::layer {
namespace {

bool isZero(Value x) { return matchPattern(x, m_AnyZeroFloat()); }

/// Matches PyTorch's select(isnan(P), 0, P), which gives zeros to a fully masked query.
MapOp findNanGuard(Value weights) {
  for (Operation* user : weights.getUsers()) {
    auto guard = dyn_cast<MapOp>(user);
    if (!guard || guard.getKind() != Map::Select || !isZero(guard.getInputs()[1])) continue;
    auto test = guard.getInputs()[0].getDefiningOp<MapOp>();
    if (test && test.getKind() == Map::NotEqual && test->hasOneUse() && weights.hasNUses(3) &&
        llvm::count(test.getInputs(), weights) == 2)
      return guard;
  }
  return {};
}

/// Whether scaling a row of the operand scales that row of the result, as it does with dropout.
bool isProportional(OpOperand& use) {
  if (auto view = dyn_cast<ReshapeOp>(use.getOwner())) return keepsMatrices(view);
  auto op = dyn_cast<MapOp>(use.getOwner());
  if (op && op.getKind() == Map::Select) return any_of(op.getInputs(), isZero);
  return op &&
         (op.getKind() == Map::Mul || (op.getKind() == Map::Div && use.getOperandNumber() == 0));
}

/// The matmul that is the only user of `weights`, through proportional ops.
MatMulOp findValueMatmul(Value weights) {
  while (weights.hasOneUse()) {
    OpOperand& use = *weights.use_begin();
    if (auto valueMatmul = dyn_cast<MatMulOp>(use.getOwner());
        valueMatmul && use.getOperandNumber() == 0)
      return valueMatmul;
    if (!isProportional(use)) break;
    weights = use.getOwner()->getResult(0);
  }
  return {};
}

MatMulOp findScoreMatmul(Value scores) {
  Operation* op = scores.getDefiningOp();
  auto view = dyn_cast<ReshapeOp>(op);
  if (!scores.hasOneUse()) return {};
  if (!isa<MapOp>(op) && !(view && keepsMatrices(view))) return dyn_cast<MatMulOp>(op);
  for (Value operand : op->getOperands())
    if (MatMulOp found = findScoreMatmul(operand)) return found;
  return {};
}

}  // namespace

SmallVector<Attention> findAttentions(Block& program) {
  SmallVector<Attention> found;
  for (SoftmaxOp softmax : program.getOps<SoftmaxOp>()) {
    if (softmax.getLog() || softmax.getAxis() + 1 != std::ssize(getShape(softmax))) continue;
    MapOp guard = findNanGuard(softmax);
    Value weights = guard ? guard.getResult() : softmax.getResult();
    if (MatMulOp output = findValueMatmul(weights))
      found.push_back({findScoreMatmul(softmax.getInput()), softmax, weights, output});
  }
  return found;
}

Span findVisibleKeys(IntervalAnalysis& bounds, Value scores, Span queries, int64_t step) {
  auto boundScores = [&](int64_t beginKey, int64_t endKey) {
    Box box = Box::fromShape(getShape(scores));
    box.first.end()[-2] = queries.start, box.last.end()[-2] = queries.start + queries.size - 1;
    box.first.back() = beginKey, box.last.back() = endKey - 1;
    return bounds.getInterval(scores, box);
  };
  // A finite mask hides a key only if some other key is certainly unmasked.
  constexpr double low = -10 * IntervalAnalysis::maxMatmulMagnitude;
  int64_t keys = getShape(scores).back();
  double maskedScore = -infinity;
  for (int64_t firstKey = 0; firstKey < keys; firstKey += step)
    if (boundScores(firstKey, firstKey + 1).low > low) maskedScore = 2 * low;

  int64_t start = keys, end = 0;
  for (int64_t firstKey = 0; firstKey < keys; firstKey += step) {
    int64_t next = std::min(firstKey + step, keys);
    if (boundScores(firstKey, next).high > maskedScore)
      start = std::min(start, firstKey), end = next;
  }
  return start < end ? Span{start, end - start} : Span{0, keys};
}

}  // namespace onnxc::layer
