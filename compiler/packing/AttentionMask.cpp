// The mask is what the scores would be if Q·Kᵀ and every learned bias were zero. So it needs no
// pattern, and any values of the inputs are handled: left padding, holes, or a mask that leaks.
#include "compiler/packing/AttentionMask.h"

#include "compiler/transforms/Slicer.h"
#include "dialects/layer/Math.h"

namespace onnxc::layer {
namespace {

// A hidden key's weight underflows to 0 beside a visible one's, if their scores differ by less
// than 8,000 before masking. The original BERT masks with −10,000.
constexpr double maxHiddenScore = -9000, minVisibleScore = -800;

/// The operands of an activation through which a mask reaches its value.
ValueRange getMaskOperands(const TokenAnalysis& analysis, Operation* op) {
  if (isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp>(op)) return op->getOperands();
  auto map = dyn_cast<MapOp>(op);
  if (!map) return {};
  ValueRange in = map.getInputs();
  bool passesMask = is_contained({Map::Add, Map::Sub, Map::Mul}, map.getKind()) ||
                    (map.getKind() == Map::Max && analysis.isMask(in[1])) ||
                    (map.getKind() == Map::Div && analysis.isMask(in[1])) ||
                    (map.getKind() == Map::Select && analysis.isMask(in[0]));
  return passesMask ? in : ValueRange();
}

/// Finds a mask's terms, without following a residual stream exponentially often.
class MaskBuilder {
 public:
  MaskBuilder(const TokenAnalysis& analysis, Builder& builder)
      : analysis(analysis), builder(builder) {}

  Tensor build(Value scores) {
    if (analysis.isMask(scores)) return builder.wrap(scores);
    if (Tensor known = masks.lookup(scores)) return known;
    Operation* op = scores.getDefiningOp();
    auto operands = map_to_vector(getMaskOperands(analysis, op), [&](Value x) { return build(x); });
    auto isZero = [](Tensor x) { return x.getSplatValue() == 0; };
    auto map = dyn_cast<MapOp>(op);
    bool vanishes =
        all_of(operands, isZero) ||
        (map && is_contained({Map::Mul, Map::Div}, map.getKind()) && any_of(operands, isZero));
    return masks[scores] = vanishes ? builder.full(0, getShape(scores), getElementType(scores))
                                    : builder.clone(op, operands, getShape(scores));
  }

 private:
  const TokenAnalysis& analysis;
  Builder& builder;
  DenseMap<Value, Tensor> masks;
};

/// `x` with one element along each of `axes` that it only repeats along.
Tensor dropRepeats(Tensor x, AxesRef axes) {
  auto op = x.getDefiningOp<BroadcastOp>();
  for (int64_t axis : op ? op.getAxes() : AxesRef())
    if (is_contained(axes, axis)) x = sliceAxis(x, axis, 0, 1);
  return x;
}

/// [rows, heads, queries, keys]
struct KeyMask {
  Tensor scores;
  bool hasLiveQueries;  ///< Otherwise every query counts.

  Tensor getQueries(Tensor tokens) const {
    ShapeRef shape = scores.shape().drop_back();
    return hasLiveQueries ? broadcast(tokens, shape, 1)
                          : tokens.builder().full(1, shape, Element::Bool);
  }
  Tensor findKeys(Tensor tokens) const {
    Tensor isHidden = scores <= maxHiddenScore;
    return reduceAny(broadcast(getQueries(tokens), scores.shape(), 3) & logicalNot(isHidden),
                     {1, 2});
  }
  /// A query that sees no key may weigh the hidden ones.
  Tensor findBlindRows(Tensor tokens) const {
    return reduceAny(getQueries(tokens) & logicalNot(reduceAny(scores >= minVisibleScore, 3)),
                     {1, 2});
  }
};

SmallVector<KeyMask> buildKeyMasks(const TokenAnalysis& analysis, Builder& builder) {
  MaskBuilder maskBuilder(analysis, builder);
  DenseSet<std::pair<Value, int>> seen;
  SmallVector<KeyMask> masks;
  for (auto [output, attention] : analysis.attentions) {
    if (!attention.hasKeys) continue;
    Tensor scores = maskBuilder.build(attention.ops.softmax.getInput());
    bool hasLiveQueries = analysis.getDemand(output) != Demand::All;
    if (!seen.insert({scores, hasLiveQueries}).second) continue;
    SubAxis rows = attention.scoreRows;
    int64_t rowCount = analysis.grid.rowCount;
    Axes heads = makeRange(0, scores.rank() - 2);
    if (rowCount > 1) llvm::erase(heads, rows.axis);
    scores = dropRepeats(scores, heads);
    Shape shape{rowCount, scores.size() / rowCount / scores.dim(-2) / scores.dim(-1),
                scores.dim(-2), scores.dim(-1)};
    scores =
        moveAxis(reshape(scores, splitSubAxis(scores.shape(), rows, rowCount)), rows.axis + 1, 0);
    masks.push_back({reshape(scores, shape), hasLiveQueries});
  }
  return masks;
}

}  // namespace

bool hasDataMask(const TokenAnalysis& analysis, Attention attention) {
  SetVector<Value> sources;
  sources.insert(attention.softmax.getInput());
  for (size_t next = 0; next < sources.size(); ++next) {
    Value value = sources[next];
    if (analysis.isDataMask(value)) return true;
    if (!analysis.isMask(value))
      sources.insert_range(getMaskOperands(analysis, value.getDefiningOp()));
  }
  return false;
}

Tensor reduceAny(Tensor mask, AxesRef axes) {
  return reduce(Combiner::Max, toFloat(dropRepeats(mask, axes)), axes) > 0;
}

Tensor addAttendedTokens(const TokenAnalysis& analysis, Tensor isRead) {
  SmallVector<KeyMask> masks = buildKeyMasks(analysis, isRead.builder());
  auto addKeys = [&](Tensor tokens, Tensor queries) {
    for (const KeyMask& mask : masks) tokens = tokens | mask.findKeys(queries);
    return materialize(tokens);
  };
  // One step usually reaches a fixed point. With a sliding window it does not, and a row then keeps
  // every key that any query sees.
  Tensor reached = addKeys(isRead, isRead);
  Tensor keepsGrowing = reduceAny(addKeys(reached, reached) & logicalNot(reached), 1);
  Tensor live = materialize(select(broadcast(keepsGrowing, isRead.shape(), 1),
                                   addKeys(isRead, fullLike(isRead, 1)), reached));
  Tensor result = live;
  for (const KeyMask& mask : masks)
    result = result | broadcast(mask.findBlindRows(live), isRead.shape(), 1);
  return result;
}

}  // namespace onnxc::layer
