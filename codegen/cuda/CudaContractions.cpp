// `cuda-expand-contractions`: direct contractions, with split-K as the cost model chooses.
#include "codegen/cuda/CudaCostModel.h"
#include "codegen/cuda/CudaPasses.h"
#include "compiler/fusion/ExpandContractions.h"
#include "dialects/layer/Math.h"

using namespace onnxc::layer;

namespace onnxc::cuda {

#define GEN_PASS_DEF_CUDAEXPANDCONTRACTIONS
#include "codegen/cuda/CudaPasses.h.inc"

namespace {

/// The operands of `x`, if it is a map of this kind.
SmallVector<Tensor> matchMap(Tensor x, Map kind) {
  auto op = x.getDefiningOp<MapOp>();
  return op && op.getKind() == kind ? x.builder().wrap(op.getInputs()) : SmallVector<Tensor>();
}

/// The axes along which `x` repeats.
Axes getBroadcastAxes(Tensor x) {
  auto op = x.getDefiningOp<BroadcastOp>();
  return op ? IntVector(op.getAxes()) : IntVector();
}

bool includesAll(IntArrayRef all, IntArrayRef some) { return std::ranges::includes(all, some); }

ReductionShape describeReduction(Combiner combiner, Tensor elements, AxesRef axes) {
  int64_t length = countElements(selectDims(elements.shape(), axes));
  ReductionShape shape{elements.size() / length, length, elements.shape()[axes.back()]};
  shape.isOverRows = axes.front() == 0 || std::ssize(axes) <= axes.back() - axes.front();
  SmallVector<Tensor> operands = matchMap(elements, Map::Mul);
  if (combiner != Combiner::Add || operands.empty()) return shape;
  shape.columns = countElements(selectDims(elements.shape(), getBroadcastAxes(operands[0])));
  shape.rows = countElements(selectDims(elements.shape(), getBroadcastAxes(operands[1])));
  bool isMatmul = none_of(axes, [&](int64_t axis) {
    return is_contained(getBroadcastAxes(operands[0]), axis) ||
           is_contained(getBroadcastAxes(operands[1]), axis);
  });
  if (!isMatmul) shape.rows = shape.columns = 1;
  shape.isOverRows |= isMatmul && shape.results > 1 && axes.size() > 1;
  return shape;
}

/// Σ(x − μ)² without a pass over x after μ is known, or null if the sum is not of that form. With
/// d = x − p and δ = p − μ, a chunk of n elements gives Σd² + δ · (2 Σd + n δ). Its pivot p is its
/// own first element, so nothing large cancels however far μ is from zero.
Tensor sumSquaredDeviations(Tensor elements, AxesRef axes, int64_t chunkCount) {
  layer::Builder& builder = elements.builder();
  IntVector kept = dropDims(makeRange(0, elements.rank()), axes);
  Tensor isCounted = builder.full(1, elements.shape(), Element::Bool);
  if (SmallVector<Tensor> select = matchMap(elements, Map::Select);
      !select.empty() && select[2].getSplatValue() == 0 &&
      includesAll(getBroadcastAxes(select[0]), kept)) {
    isCounted = select[0];
    elements = select[1];
  }
  SmallVector<Tensor> square = matchMap(elements, Map::Mul);
  if (square.empty() || square[0].value() != square[1].value()) return {};
  SmallVector<Tensor> difference = matchMap(square[0], Map::Sub);
  if (difference.empty() || !includesAll(getBroadcastAxes(difference[1]), axes)) return {};

  Tensor x = splitIntoChunks(difference[0], axes, chunkCount);
  Tensor mask = splitIntoChunks(isCounted, axes, chunkCount);
  Tensor pivot = take(x, 1, 0);
  Tensor d = x - unreduce(pivot, x, 1);
  Tensor firstMoment = sum(select(mask, d, 0), 1);
  Tensor secondMoment = sum(select(mask, d * d, 0), 1);
  while (mask.rank() > 2) mask = take(mask, 2, 0);
  Tensor count = mask.getSplatValue() ? fullLike(pivot, static_cast<double>(x.dim(1)))
                                      : broadcastInDim(sum(toFloat(mask), 1), pivot.shape(), 0);
  Tensor mean = builder.wrap(difference[1].getDefiningOp<BroadcastOp>().getInput());
  Axes meanAxes = dropDims(makeRange(0, elements.rank()), getBroadcastAxes(difference[1]));
  for (int64_t& axis : meanAxes) axis = 1 + (llvm::find(kept, axis) - kept.begin());
  Tensor delta = pivot - broadcastInDim(mean, pivot.shape(), meanAxes);
  return relu(sum(secondMoment + delta * (2 * firstMoment + count * delta), 0));
}

class CudaExpander : public ContractionExpander {
 public:
  explicit CudaExpander(Precision precision) : precision(precision) {}

 private:
  Tensor expandReduction(Combiner combiner, Tensor x, AxesRef axes, int64_t) override {
    int64_t chunkCount = countChunks(describeReduction(combiner, x, axes), precision);
    if (chunkCount > 1 && combiner == Combiner::Add && x.isFloat())
      if (Tensor deviations = sumSquaredDeviations(x, axes, chunkCount)) return deviations;
    return reduceInChunks(combiner, x, axes, chunkCount);
  }

  Precision precision;
};

struct ExpandContractionsPass : impl::CudaExpandContractionsBase<ExpandContractionsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>())
      CudaExpander(precision).expandProgram(program.front());
  }
};

}  // namespace
}  // namespace onnxc::cuda
