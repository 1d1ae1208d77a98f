// Each contraction is an einsum whose result is channels-last in memory. A transpose, which fusion
// makes free, restores the order that the graph expects.
#include "compiler/fusion/ExpandContractions.h"

#include "dialects/layer/Module.h"

using namespace onnxc::layer;

namespace onnxc {
namespace {

IntVector findIndices(IntArrayRef labels, IntArrayRef all) {
  return map_to_vector(labels, [&](int64_t label) { return llvm::find(all, label) - all.begin(); });
}

/// Rewrites a stack along a new first axis as a concat along the existing one, or returns null.
Tensor rewriteStackAsConcat(ConcatOp op, ArrayRef<Tensor> inputs) {
  SmallVector<Tensor> squeezed;
  for (Tensor input : inputs) {
    auto view = input.getDefiningOp<ReshapeOp>();
    if (op.getAxis() != 0 || !view || input.rank() < 3 ||
        getShape(view.getInput()) != input.shape().drop_front())
      return {};
    squeezed.push_back(input.builder().wrap(view.getInput()));
  }
  return reshape(concat(squeezed, 0), getShape(op));
}

/// Concatenates a recurrence's steps once for all their users.
void deduplicateConcats(Block& program) {
  for (ConcatOp op : to_vector(program.getOps<ConcatOp>())) {
    OpBuilder position(op);
    layer::Builder builder(position, op.getLoc());
    if (Tensor result = rewriteStackAsConcat(op, builder.wrap(op.getInputs())))
      op.replaceAllUsesWith(result.value());
  }
  // MLIR's CSE would also undo `layer-rematerialize`.
  DenseMap<Value, SmallVector<ConcatOp, 1>> byFirstInput;
  for (ConcatOp op : program.getOps<ConcatOp>()) {
    auto& earlier = byFirstInput[op.getInputs()[0]];
    auto* same = find_if(earlier, [&](ConcatOp other) {
      return other.getAxis() == op.getAxis() && llvm::equal(other.getInputs(), op.getInputs());
    });
    if (same != earlier.end()) op.replaceAllUsesWith(same->getResult());
    earlier.push_back(op);
  }
}

}  // namespace

int64_t getSmallerOperandSize(Value x) {
  while (isa<ReshapeOp, TransposeOp>(x.getDefiningOp())) x = x.getDefiningOp()->getOperand(0);
  auto map = x.getDefiningOp<MapOp>();
  if (!map || map.getKind() != Map::Mul) return 0;
  auto lhs = map.getInputs()[0].getDefiningOp<BroadcastOp>();
  auto rhs = map.getInputs()[1].getDefiningOp<BroadcastOp>();
  if (!lhs || !rhs) return 0;
  return std::min(countElements(getShape(lhs.getInput())), countElements(getShape(rhs.getInput())));
}

Tensor splitAxis(Tensor x, int64_t axis, int64_t groupCount) {
  return reshape(x, replaceDim(x.shape(), axis, {groupCount, x.dim(axis) / groupCount}));
}

// The index algebra cancels the divisions that flattening leaves, or splits the loop at them.
Tensor splitIntoChunks(Tensor x, AxesRef axes, int64_t chunkCount) {
  Axes kept = dropDims(makeRange(0, x.rank()), axes);
  int64_t length = countElements(selectDims(x.shape(), axes));
  return reshape(transpose(x, concatDims(axes, kept)),
                 concatDims({chunkCount, length / chunkCount}, selectDims(x.shape(), kept)));
}

Tensor reduceInChunks(Combiner combiner, Tensor x, AxesRef axes, int64_t chunkCount) {
  if (chunkCount == 1) return reduce(combiner, x, axes);
  return reduce(combiner, reduce(combiner, splitIntoChunks(x, axes, chunkCount), 1), 0);
}

PhaseTaps getPhaseTaps(ConvOp op, size_t axis) {
  int64_t stride = op.getStrides()[axis], pad = op.getPads()[axis];
  // Phases need adjacent taps, so with a stride the dilation becomes zeros in the filter.
  int64_t dilation = stride == 1 ? 1 : op.getDilations()[axis];
  int64_t span = (getShape(op.getRhs())[2 + axis] - 1) * dilation + 1;
  int64_t first = llvm::divideFloorSigned(-pad, stride);
  return {dilation, first, llvm::divideFloorSigned(span - 1 - pad, stride) - first + 1};
}

void ContractionExpander::expandProgram(Block& program) {
  deduplicateConcats(program);
  for (Operation* op : to_vector(make_pointer_range(program))) {
    if (!isa<MatMulOp, ConvOp, ReduceOp>(op) || getTypedAttr<InlineAttr>(op) ||
        getTypedAttr<AttentionKernelAttr>(op))
      continue;
    OpBuilder position(op);
    layer::Builder builder(position, op->getLoc());
    SmallVector<Tensor> inputs = builder.wrap(op->getOperands());
    Value result;
    if (auto reduce = dyn_cast<ReduceOp>(op))
      result = expandReduction(reduce.getCombiner(), inputs[0], reduce.getAxes(), 1);
    else if (auto conv = dyn_cast<ConvOp>(op))
      result = expandConv(conv, inputs[0], inputs[1]);
    else
      result = expandMatmul(inputs[0], inputs[1]);
    op->getResult(0).replaceAllUsesWith(result);
  }
  eraseDeadOps(program.getParentOp());
}

Tensor ContractionExpander::emitEinsum(const LabeledTensor& a, const LabeledTensor& b,
                                       const Labels& kept, const Labels& summed,
                                       const Labels& result, int64_t minChunkCount) {
  Labels all = kept + summed;
  Shape shape(all.size());
  for (const auto& [tensor, labels] : {a, b})
    for (auto [axis, size] : zip(findIndices(labels, all), tensor.shape())) shape[axis] = size;
  auto broadcastOperand = [&](const LabeledTensor& operand) {
    Axes axes = findIndices(operand.labels, all);
    llvm::sort(axes);
    return broadcastInDim(
        transpose(operand.tensor, findIndices(selectDims(all, axes), operand.labels)), shape, axes);
  };
  Tensor lhs = broadcastOperand(a);
  Tensor sums = expandReduction(Combiner::Add, lhs * broadcastOperand(b),
                                makeRange(std::ssize(kept), std::ssize(all)), minChunkCount);
  return transpose(sums, findIndices(result, kept));
}

Tensor ContractionExpander::emitMatmul(Tensor lhs, Tensor rhs, int64_t minChunkCount) {
  enum : int8_t { m = -3, n, k };
  Labels batch = makeRange(0, lhs.rank() - 2);
  Labels result = batch + Labels{m, n};
  return emitEinsum({lhs, batch + Labels{m, k}}, {rhs, batch + Labels{k, n}}, result, {k}, result,
                    minChunkCount);
}

Tensor ContractionExpander::unfoldWindows(Tensor x, ShapeRef positions, ShapeRef taps,
                                          const ConvGeometry& geometry) {
  const auto& [strides, dilations, pads, groups] = geometry;
  Shape low = concatDims({0, 0}, pads), high{0, 0};
  for (auto [size, positionCount, tapCount, stride, dilation, pad] :
       zip(x.shape().drop_front(2), positions, taps, strides, dilations, pads)) {
    int64_t span = (positionCount - 1) * stride + (tapCount - 1) * dilation + 1;
    high.push_back(std::max<int64_t>(span - pad - size, 0));
  }
  Value& padded = paddedInputs[{x.value().getAsOpaquePointer(), low, high}];
  if (!padded) padded = padEdges(x, 0, low, high);
  return splitAxis(unfold(x.builder().wrap(padded), positions, taps, strides, dilations), 1,
                   groups);
}

// y[n, g, f, o] = Σ_{c, k} x[n, g, c, s·o + d·k − p] · w[g, f, c, k], and dw sums over n and o.
Tensor ContractionExpander::emitDirectConv(ConvOp op, Tensor lhs, Tensor rhs,
                                           int64_t minChunkCount) {
  if (op.getRole() == ConvRole::InputGradient) return emitPhasedInputGradient(op, lhs, rhs);
  ConvLabels l(op);
  auto [x, w, y] = getConvShapes(op);
  int64_t groups = op.getGroups();
  ConvGeometry geometry{IntVector(op.getStrides()), IntVector(op.getDilations()),
                        IntVector(op.getPads()), groups};
  LabeledTensor input{unfoldWindows(lhs, y.drop_front(2), w.drop_front(2), geometry),
                      Labels{l.n, l.g, l.c} + l.positions + l.taps};
  Labels weights = Labels{l.g, l.f, l.c} + l.taps;
  Labels output = Labels{l.n, l.g, l.f} + l.positions;
  if (op.getRole() == ConvRole::Forward)
    return reshape(emitEinsum(input, {splitAxis(rhs, 0, groups), weights},
                              Labels{l.n} + l.positions + Labels{l.g, l.f}, l.taps + Labels{l.c},
                              output, minChunkCount),
                   y);
  return reshape(
      emitEinsum(input, {splitAxis(rhs, 1, groups), output}, l.taps + Labels{l.g, l.c, l.f},
                 Labels{l.n} + l.positions, weights, minChunkCount),
      w);
}

// Input i = s·q + r, of phase r, meets tap k at output o where i + p = s·o + k. With
// k = s·j + r + p that is o = q − j, so
//   dx[s·q + r] = Σ_j dy[q − j] · w[s·j + r + p],
// a convolution of stride 1 with the reversed filter, and with s results for each position.
Tensor ContractionExpander::emitPhasedInputGradient(ConvOp op, Tensor dy, Tensor w) {
  ConvLabels l(op);
  ShapeRef x = getShape(op);
  int64_t groups = op.getGroups();
  Shape paddedShape(w.shape().take_front(2)), splitShape{groups, w.dim(0) / groups, w.dim(1)};
  Shape positions, taps, coveredShape(x.take_front(2));
  IntVector starts{0, 0}, steps{1, 1}, tapAxes;
  Labels tapLabels, positionLabels;
  ConvGeometry geometry{.strides = IntVector(l.rank, 1), .groups = groups};
  for (const auto& [i, stride, dilation, pad] :
       enumerate(op.getStrides(), op.getDilations(), op.getPads())) {
    PhaseTaps phase = getPhaseTaps(op, i);
    positions.push_back(divideCeilSigned(x[2 + i], stride));
    taps.push_back(phase.count);
    geometry.dilations.push_back(dilation / phase.dilation);
    geometry.pads.push_back(phase.first + (phase.count - 1) * geometry.dilations.back());
    paddedShape.push_back(phase.count * stride);
    starts.push_back(-pad - phase.first * stride);
    steps.push_back(phase.dilation);
    tapAxes.push_back(std::ssize(splitShape));
    splitShape.append({phase.count, stride});
    coveredShape.push_back(positions.back() * stride);
    tapLabels.append({l.taps[i], l.phases[i]});
    positionLabels.append({l.positions[i], l.phases[i]});
  }
  LabeledTensor weights{
      reverse(reshape(pad(w, 0, paddedShape, starts, steps), splitShape), tapAxes),
      Labels{l.g, l.f, l.c} + tapLabels};
  LabeledTensor gradient{unfoldWindows(dy, positions, taps, geometry),
                         Labels{l.n, l.g, l.f} + l.positions + l.taps};
  Tensor dx = emitEinsum(gradient, weights, Labels{l.n} + positionLabels + Labels{l.g, l.c},
                         l.taps + Labels{l.f}, Labels{l.n, l.g, l.c} + positionLabels);
  return slice(reshape(dx, coveredShape), x, IntVector(x.size(), 0), IntVector(x.size(), 1));
}

}  // namespace onnxc
