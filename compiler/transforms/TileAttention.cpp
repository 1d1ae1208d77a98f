// `layer-tile-attention`: rewrites softmax(S)·V as (E·V) / ΣE, with E = exp(S − max S), for one
// block of queries at a time and only over the keys that are not masked for that block.
//
// The division is then of the small result rather than of every score. Likewise the gradient
// dS = E · (dU·Vᵀ + dΣ) needs no pass over a row of scores, and so is a matmul's epilogue.
//
// For a long sequence the blocks have a fixed size and the backward pass recomputes each one's
// scores, so memory is linear in the length.
#include "compiler/Passes.h"
#include "compiler/transforms/MatchAttention.h"
#include "compiler/transforms/Slicer.h"
#include "dialects/layer/Module.h"
#include "mlir/IR/Matchers.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERTILEATTENTION
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

/// Passes a value from each block to the next. Its gradient is then summed after each block, where
/// otherwise every block's addend would stay in memory until the last.
struct GradientChains {
  Tensor advance(Tensor x) {
    if (!isEnabled) return x;
    Tensor& last = links[x];
    last = detach(x, last ? last : x);
    if (auto link = last.getDefiningOp<DetachOp>()) setTypedAttr<MaterializeAttr>(link);
    return last;
  }

  bool isEnabled;
  DenseMap<Value, Tensor> links{};
};

/// Slices a block of queries and keys out of the matrices in the last two axes.
class BlockSlicer : public Slicer {
 public:
  BlockSlicer(Builder& builder, int64_t queryCount, Span queries, Span keys, GradientChains& chains)
      : Slicer(builder, queryCount), queries(queries), keys(keys), chains(chains) {}

  Tensor getBlock(Value value) { return getSlice(value, {std::ssize(getShape(value)) - 2}); }

  DenseMap<Value, Tensor> replacements;  ///< Blocks that the caller has already built.

 private:
  bool isRecomputed(Value value) const override {
    if (replacements.contains(value)) return false;
    if (auto view = value.getDefiningOp<ReshapeOp>()) return keepsMatrices(view);
    if (auto op = value.getDefiningOp<BroadcastOp>())
      return op.getAxes().back() < std::ssize(getShape(op)) - 2;
    return isa<MapOp>(value.getDefiningOp());
  }

  Shape getSliceShape(ShapeRef shape, SubAxis) const override {
    return concatDims(shape.drop_back(2), {queries.size, keys.size});
  }

  Tensor extractSlice(Tensor x, SubAxis, Location loc) override {
    if (Tensor replacement = replacements.lookup(x)) return replacement;
    auto sliceRows = [&](Tensor y) {
      return sliceAxis(y, x.rank() - 2, queries.start, queries.size);
    };
    auto sliceColumns = [&](Tensor y) { return sliceAxis(y, x.rank() - 1, keys.start, keys.size); };
    // Each block samples its own dropout mask, so that none has the size of all the scores.
    if (auto random = x.getDefiningOp<RandomOp>()) {
      constexpr int blockShift = 40;  // Above the bits of the node and of the accumulated batch.
      return builder.create<RandomOp>(getSliceShape(x.shape(), {}), Element::F32, Value(),
                                      random.getStream() + (queries.start << blockShift),
                                      random.getPerRow());
    }
    auto scores = x.getDefiningOp<MatMulOp>();
    if (!scores) return sliceColumns(sliceRows(x));
    double scale = 1;
    Tensor lhs = sliceRows(stripScale(scores.getLhs(), scale));
    Tensor rhs = sliceColumns(chains.advance(stripScale(scores.getRhs(), scale)));
    builder.loc = loc;
    return scale == 1 ? matmul(lhs, rhs) : matmul(lhs, rhs) * scale;
  }

  /// A scaled operand would be stored, whereas scaling the result is a free epilogue.
  Tensor stripScale(Value operand, double& scale) {
    // Without a smaller scale, the scores could exceed the magnitude that the analysis assumes.
    constexpr double minScale = 1e-2;
    auto op = operand.getDefiningOp<MapOp>();
    if (!op || op.getKind() != Map::Mul) return builder.wrap(operand);
    std::optional<double> number = builder.wrap(op.getInputs()[1]).getSplatValue();
    if (!number || std::abs(*number) < minScale || std::abs(*number) > 1)
      return builder.wrap(operand);
    scale *= *number;
    return builder.wrap(op.getInputs()[0]);
  }

  Span queries, keys;
  GradientChains& chains;
};

/// The mask that `layer-pack-sequences` puts on the keys beyond each sequence's end, or null.
Value findLengthMask(Value scores) {
  auto select = scores.getDefiningOp<MapOp>();
  if (!select || select.getKind() != Map::Select) return {};
  Operation* source = select.getInputs()[0].getDefiningOp();
  while (isa<ReshapeOp, BroadcastOp>(source)) source = source->getOperand(0).getDefiningOp();
  APFloat fill(0.0F);
  bool hidesKeys =
      matchPattern(select.getInputs()[2], m_ConstantFloat(&fill)) && fill.isNegInfinity();
  return isa<PrefixMaskOp>(source) && hidesKeys ? select.getInputs()[0] : Value();
}

/// Has the backward pass recompute the values of a block's shape that lead to `value`. The masks
/// among them are computed wherever they are read. Returns whether `value` depends on the scores.
bool markRecomputed(Value value, ShapeRef blockShape) {
  Operation* op = value.getDefiningOp();
  if (getShape(value).take_back(2) != blockShape || op->getNumOperands() == 0) return false;
  if (getTypedAttr<RecomputeAttr>(op) || getTypedAttr<InlineAttr>(op))
    return getTypedAttr<RecomputeAttr>(op) != nullptr;
  if (!isa<MapOp, ReshapeOp, BroadcastOp, MatMulOp>(op)) return false;
  bool isScore = isa<MatMulOp>(op);
  if (!isScore)
    for (Value operand : op->getOperands()) isScore |= markRecomputed(operand, blockShape);
  isScore ? setTypedAttr<RecomputeAttr>(op) : setTypedAttr<InlineAttr>(op);
  return isScore;
}

Tensor attendBlock(Builder& builder, Attention attention, Span queries, Span keys,
                   GradientChains& chains, bool recomputes) {
  auto [scoreMatmul, softmax, weights, valueMatmul] = attention;
  Value scores = softmax.getInput(), lengthMask = findLengthMask(scores);
  int64_t keyAxis = softmax.getAxis();
  BlockSlicer slicer(builder, getShape(scores)[keyAxis - 1], queries, keys, chains);
  Tensor values = chains.advance(builder.wrap(valueMatmul.getRhs()));
  Tensor x = slicer.getBlock(scores);
  builder.loc = softmax.getLoc();
  bool isGuarded = lengthMask || weights != softmax.getResult();
  // The scores are stored, so each reduction repeats the length mask for `kernel-infer-bounds`.
  auto maskKeys = [&](Tensor y, double fill) {
    return lengthMask ? select(slicer.getBlock(lengthMask), y, fill) : y;
  };
  Tensor rowMax = reduce(Combiner::Max, maskKeys(detach(x), -infinity), keyAxis);
  if (isGuarded) rowMax = maximum(rowMax, std::numeric_limits<float>::lowest());
  Tensor e = maskKeys(exp(x - unreduce(rowMax, x, keyAxis)), 0);
  slicer.replacements[weights] = e;
  Tensor total = sum(e, keyAxis);
  if (isGuarded) total = select(equal(total, 0), 1, total);

  Tensor probabilities = slicer.getBlock(valueMatmul.getLhs());
  if (recomputes) markRecomputed(probabilities, {queries.size, keys.size});
  builder.loc = valueMatmul.getLoc();
  int64_t last = probabilities.rank() - 1;
  Tensor output = matmul(probabilities, sliceAxis(values, last - 1, keys.start, keys.size));
  return output / unreduce(reshape(total, output.shape().drop_back()), output, last);
}

struct TileAttentionPass : impl::LayerTileAttentionBase<TileAttentionPass> {
  using LayerTileAttentionBase::LayerTileAttentionBase;

  void runOnOperation() override {
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
      IntervalAnalysis bounds;
      for (Attention attention : findAttentions(program.front())) tile(attention, bounds);
      eraseDeadOps(program);
    }
  }

  void tile(Attention attention, IntervalAnalysis& bounds) {
    Value scores = attention.softmax.getInput();
    // A fused kernel skips the masked blocks itself, and stores no scores.
    bool isFused = isFusibleHeadSize(getShape(attention.output).back(), maxFusedHeadSize);
    Span allQueries{0, getShape(scores).end()[-2]}, allKeys{0, getShape(scores).back()};
    SmallVector<std::pair<Span, Span>> blocks;
    if (!isFused) blocks = chooseBlocks(bounds, scores);
    if (blocks.empty()) blocks.emplace_back(allQueries, allKeys);

    bool recomputes = !isFused && std::min(allQueries.size, allKeys.size) >= minRecomputedKeys;
    GradientChains chains{std::ssize(blocks) > maxBlocks};
    OpBuilder ops(attention.output);
    Builder builder(ops, attention.softmax.getLoc());
    auto results = map_to_vector(blocks, [&](std::pair<Span, Span> block) {
      return attendBlock(builder, attention, block.first, block.second, chains, recomputes);
    });
    attention.output.replaceAllUsesWith(concat(results, results[0].rank() - 2).value());
  }

  /// The queries of each block, and the keys that they may attend to. Empty if blocks gain nothing.
  SmallVector<std::pair<Span, Span>> chooseBlocks(IntervalAnalysis& bounds, Value scores) {
    int64_t queries = getShape(scores).end()[-2], keys = getShape(scores).back();
    // Blocks with equal spans of keys share their kernels.
    auto keyStep =
        static_cast<int64_t>(llvm::alignTo(llvm::divideCeil(queries, maxBlocks), minQueries));
    int64_t maxStep = 4 * minQueries, step = std::min(keyStep, maxStep);
    SmallVector<std::pair<Span, Span>> blocks;
    int64_t area = 0;
    for (int64_t start = 0; start < queries && step < queries; start += step) {
      Span block{start, std::min(step, queries - start)};
      blocks.emplace_back(block, findVisibleKeys(bounds, scores, block, keyStep));
      area += block.size * blocks.back().second.size;
    }
    // Each block adds kernels, and an addend to the gradients of the keys and values.
    constexpr int64_t maxVisiblePercent = 80;
    if (100 * area > maxVisiblePercent * queries * keys && step < maxStep) blocks.clear();
    return blocks;
  }
};

}  // namespace

}  // namespace onnxc
