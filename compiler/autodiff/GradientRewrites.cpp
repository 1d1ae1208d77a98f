// Rewrites gradients as they are built, while the structure that makes them cheaper is visible.
#include "compiler/autodiff/GradientRewrites.h"

namespace onnxc::layer {
namespace {

/// The one axis along which `addend` is padded with zeros, if it is the gradient of such a slice.
std::optional<int64_t> getPaddedAxis(Tensor addend) {
  auto padded = addend.getDefiningOp<PadOp>();
  if (!padded || addend.builder().wrap(padded.getFill()).getSplatValue() != 0) return {};
  IntArrayRef sliceShape = getShape(padded.getInput());
  int64_t axis = std::ranges::mismatch(sliceShape, addend.shape()).in1 - sliceShape.begin();
  if (dropDims(sliceShape, axis) != dropDims(addend.shape(), axis) || padded.getSteps()[axis] != 1)
    return {};
  return axis;
}

/// The gradients of disjoint slices are concatenated, rather than padded and added.
void concatSliceGradients(Addends& addends) {
  auto first = find_if(addends, getPaddedAxis);
  if (first == addends.end()) return;
  Tensor example = *first;
  int64_t axis = *getPaddedAxis(example);
  Addends slices = filter_to_vector<2>(addends, [&](Tensor x) { return getPaddedAxis(x) == axis; });
  if (slices.size() < 2) return;
  auto getStart = [&](Tensor addend) { return addend.getDefiningOp<PadOp>().getStarts()[axis]; };
  llvm::stable_sort(slices, [&](Tensor a, Tensor b) { return getStart(a) < getStart(b); });
  llvm::erase_if(addends, [&](Tensor addend) { return getPaddedAxis(addend) == axis; });

  Addends pieces;
  int64_t end = 0;
  auto appendZerosUpTo = [&](int64_t position) {
    pieces.push_back(example.builder().full(0, replaceDim(example.shape(), axis, position - end)));
  };
  for (Tensor slice : slices) {
    if (getStart(slice) < end) {
      addends.push_back(slice);
      continue;
    }
    appendZerosUpTo(getStart(slice));
    pieces.push_back(example.builder().wrap(slice.getDefiningOp<PadOp>().getInput()));
    end = getStart(slice) + pieces.back().dim(axis);
  }
  appendZerosUpTo(example.dim(axis));
  addends.push_back(concat(pieces, axis));
}

/// A weight that a recurrence reads at every step gets one matmul with a long K, not one per step.
void mergeMatmuls(Addends& addends) {
  constexpr int minMatmulCount = 4;  // With fewer, the concatenation costs more than it saves.
  auto isMatmul = [](Tensor addend) {
    return addend.rank() == 2 && addend.getDefiningOp<MatMulOp>();
  };
  if (count_if(addends, isMatmul) < minMatmulCount) return;
  Addends lhs, rhs;
  for (Tensor addend : llvm::make_filter_range(llvm::reverse(addends), isMatmul)) {
    auto operands = addend.builder().wrap(addend.getDefiningOp<MatMulOp>()->getOperands());
    lhs.push_back(matrixTranspose(operands[0]));
    rhs.push_back(operands[1]);
  }
  llvm::erase_if(addends, isMatmul);
  addends.push_back(matmul(matrixTranspose(concat(lhs, 0)), concat(rhs, 0)));
}

/// Moves the factors that are constant along `axes` out of the sum. In a normalization, the
/// gradients of the mean and of the bias then share one sum, which saves a pass over the data.
Tensor sumFactored(Tensor x, AxesRef axes) {
  auto op = x.getDefiningOp<MapOp>();
  if (!op) return sum(x, axes);
  SmallVector<Tensor> inputs = x.builder().wrap(op.getInputs());
  if (op.getKind() == Map::Neg) return -sumFactored(inputs[0], axes);
  auto factor = inputs.back().getDefiningOp<BroadcastOp>();
  if (op.getKind() == Map::Mul && factor && factor.getAxes() == axes)
    return sumFactored(inputs[0], axes) * x.builder().wrap(factor.getInput());
  return sum(x, axes);
}

}  // namespace

Tensor sumGradients(Addends addends, bool isWeight) {
  concatSliceGradients(addends);
  if (isWeight) mergeMatmuls(addends);
  return *std::ranges::fold_left_first(addends, [](Tensor a, Tensor b) { return a + b; });
}

Tensor rewriteViewGradient(Operation* op, Tensor dy) {
  if (auto view = dyn_cast<BroadcastOp>(op)) return sumFactored(dy, view.getAxes());
  // (A B)ᵀ = Bᵀ Aᵀ, so that a weight's gradient is a matmul in the weight's own orientation.
  auto matmulOp = dy.getDefiningOp<MatMulOp>();
  if (!isa<TransposeOp>(op) || !matmulOp || dy.rank() != 2 || !matmulOp->use_empty()) return {};
  SmallVector<Tensor> operands = dy.builder().wrap(matmulOp->getOperands());
  return matmul(matrixTranspose(operands[1]), matrixTranspose(operands[0]));
}

}  // namespace onnxc::layer
