// `cuda-fuse-attention`: finds the values that are computed element by element from Q·Kᵀ, in the
// forward and the backward pass, and has each kernel that sums over them compute them afresh. So
// they are never stored, whatever masks, biases and dropout lie between the matmuls.
#include "mlir/IR/Matchers.h"

#include "codegen/cuda/CudaPasses.h"
#include "codegen/cuda/CudaTarget.h"
#include "compiler/fusion/Materialization.h"
#include "compiler/transforms/MatchAttention.h"
#include "dialects/layer/Module.h"

using namespace onnxc::layer;

namespace onnxc::cuda {

#define GEN_PASS_DEF_CUDAFUSEATTENTION
#include "codegen/cuda/CudaPasses.h.inc"

namespace {

constexpr int64_t minSequenceLength = 16;
constexpr int64_t bandStep = 64;

bool swapsMatrixAxes(TransposeOp op) {
  int64_t rank = std::ssize(getShape(op));
  return op.getPermutation() ==
         IntArrayRef(concatDims(makeRange(0, rank - 2), {rank - 1, rank - 2}));
}

bool isMap(Operation* op, Map kind) {
  auto map = dyn_cast<MapOp>(op);
  return map && map.getKind() == kind;
}

/// The op under the views of a matmul's operand. Null if the operand repeats along a matrix axis,
/// where a kernel could not tell its loops apart.
Operation* findOperandSource(Value operand) {
  Operation* op = operand.getDefiningOp();
  bool hasSameMatrices = true;
  for (; isView(op); op = op->getOperand(0).getDefiningOp()) {
    auto repeated = dyn_cast<BroadcastOp>(op);
    auto reshaped = dyn_cast<ReshapeOp>(op);
    auto turned = dyn_cast<TransposeOp>(op);
    if (isa<UnfoldOp>(op) || (repeated && (!hasSameMatrices || repeated.getAxes().back() + 2 >=
                                                                   std::ssize(getShape(repeated)))))
      return nullptr;
    hasSameMatrices &=
        repeated || (reshaped && keepsMatrices(reshaped)) || (turned && swapsMatrixAxes(turned));
  }
  return isa<ConstantOp, IotaOp>(op) ? nullptr : op;
}

/// The values of one attention that have the scores' shape.
class ScoreRegion {
 public:
  ScoreRegion(MatMulOp scores, IntervalAnalysis& bounds)
      : scores(scores), headSize(getShape(scores.getLhs()).back()), bounds(bounds) {}

  /// False if something needs the values in memory.
  bool collectValues() {
    members[scores] = {};
    roots.push_back(scores);
    for (Operation* op = scores->getNextNode(); op; op = op->getNextNode()) {
      if (none_of(op->getOperands(), [&](Value x) { return members.contains(x); })) continue;
      if (!(isa<MatMulOp, ReduceOp>(op) ? addExit(op) : addMember(op))) return false;
    }
    return weights && roots.size() <= 2 && classifyExits();
  }

  void rewrite(int64_t& nextId) {
    auto [low, high] = findBand();
    for (auto& [value, member] : members)
      if (auto op = value.getDefiningOp<MapOp>(); op && !member.isTransposed)
        for (OpOperand& operand : op->getOpOperands())
          if (!members.contains(operand.get())) inlineTriangle(operand);
    for (auto& [value, member] : members) markInlined(value);
    for (Exit& exit : exits) {
      Operation* reduction = isa<ReduceOp>(exit.op) ? exit.op : expandExit(exit);
      int64_t kernel = exit.isForward ? 0 : exit.isTransposed ? 1 : 2;
      setTypedAttr<AttentionKernelAttr>(
          reduction, nextId + kernel, std::ssize(getShape(exit.operand->get())) - 2, headSize,
          exit.isTransposed ? -high : low, exit.isTransposed ? -low : high, exit.isForward);
    }
    nextId += 3;
    for (MatMulOp root : roots) {
      OpBuilder position(root);
      layer::Builder builder(position, root.getLoc());
      Tensor result =
          expandMatmul(storeOperand(builder, root.getLhs()), storeOperand(builder, root.getRhs()));
      markInlined(result);
      root.replaceAllUsesWith(result.value());
    }
  }

 private:
  struct Member {
    bool isTransposed = false;
    /// It is proportional to this power of the weights. Absent if it depends on them otherwise.
    std::optional<int> degree = 0;
  };

  /// An op that sums over one axis of the scores.
  struct Exit {
    Operation* op;
    OpOperand* operand;
    bool isTransposed;  ///< It sums over the queries.
    bool isForward = false;
  };

  static void markInlined(Value value) { setTypedAttr<InlineAttr>(value.getDefiningOp()); }

  /// dO·Vᵀ joins the region where it meets the scores.
  void addRootsOf(Value value, bool isTransposed) {
    Operation* op = value.getDefiningOp();
    if (members.contains(value) || !value.hasOneUse()) return;
    if (auto matmul = dyn_cast<MatMulOp>(op)) {
      if (!isContraction(matmul)) return;
      roots.push_back(matmul);
    } else if (auto view = dyn_cast<ReshapeOp>(op);
               isa<MapOp>(op) || (view && keepsMatrices(view))) {
      for (Value operand : op->getOperands()) addRootsOf(operand, isTransposed);
      if (none_of(op->getOperands(), [&](Value x) { return members.contains(x); })) return;
    } else {
      return;
    }
    members[value] = {isTransposed};
  }

  bool isContraction(MatMulOp op) const {
    return getShape(op.getLhs()).back() == headSize && findOperandSource(op.getLhs()) &&
           findOperandSource(op.getRhs());
  }

  bool addMember(Operation* op) {
    if (op->getNumResults() != 1) return false;
    Value first = *find_if(op->getOperands(), [&](Value x) { return members.contains(x); });
    Member member = members[first];
    if (auto map = dyn_cast<MapOp>(op)) {
      for (Value operand : map.getInputs()) {
        if (weights) addRootsOf(operand, member.isTransposed);
        if (members.contains(operand) && members[operand].isTransposed != member.isTransposed)
          return false;
      }
      member.degree = getDegree(map);
      if (!weights && isShiftedExp(map)) {
        weights = map;
        member.degree = 1;
      }
    } else if (auto turned = dyn_cast<TransposeOp>(op); turned && swapsMatrixAxes(turned)) {
      member.isTransposed = !member.isTransposed;
    } else if (auto view = dyn_cast<ReshapeOp>(op); !view || !keepsMatrices(view)) {
      return false;
    }
    members[op->getResult(0)] = member;
    return true;
  }

  /// Whether it is exp(x − m), with one m for each query.
  bool isShiftedExp(MapOp op) {
    Operation* shifted = op.getInputs()[0].getDefiningOp();
    if (op.getKind() != Map::Exp || !isMap(shifted, Map::Sub) || !shifted->hasOneUse())
      return false;
    auto shift = shifted->getOperand(1).getDefiningOp<BroadcastOp>();
    return shift && !members[op.getInputs()[0]].isTransposed &&
           shift.getAxes() == IntArrayRef(std::ssize(getShape(op)) - 1);
  }

  std::optional<int> getDegree(MapOp op) {
    auto getDegree = [&](Value x) { return members.contains(x) ? members[x].degree : 0; };
    auto isZero = [](Value x) { return matchPattern(x, m_AnyZeroFloat()); };
    ValueRange in = op.getInputs();
    if (all_of(in, [&](Value x) { return getDegree(x) == 0; })) return 0;
    std::optional<int> first = getDegree(in.front()), last = getDegree(in.back());
    switch (op.getKind()) {
      case Map::Neg: return first;
      case Map::Mul: return first && last ? std::optional(*first + *last) : std::nullopt;
      case Map::Div: return last == 0 ? first : std::nullopt;
      case Map::Add:
      case Map::Sub: return first == last ? first : std::nullopt;
      case Map::Select:
        if (first != 0) return std::nullopt;
        return isZero(in[1])                               ? last
               : isZero(in[2]) || getDegree(in[1]) == last ? getDegree(in[1])
                                                           : std::nullopt;
      default: return std::nullopt;
    }
  }

  bool addExit(Operation* op) {
    bool isRight = !members.contains(op->getOperand(0));
    OpOperand& operand = op->getOpOperand(isRight);
    if (auto reduce = dyn_cast<ReduceOp>(op)) {
      if (reduce.getAxes() != IntArrayRef(std::ssize(getShape(operand.get())) - 1)) return false;
    } else {
      Value other = op->getOperand(!isRight);
      if (members.contains(other) || !findOperandSource(other) ||
          getShape(other).end()[isRight ? -2 : -1] != headSize)
        return false;
    }
    exits.push_back({op, &operand, members[operand.get()].isTransposed != isRight});
    return true;
  }

  /// The rows' maximum that the weights are shifted by, if this region computes it.
  ReduceOp findMaximum() {
    Operation* shifted = weights.getInputs()[0].getDefiningOp();
    Operation* shift = shifted->getOperand(1).getDefiningOp()->getOperand(0).getDefiningOp();
    if (isMap(shift, Map::Max) && isa<ConstantOp>(shift->getOperand(1).getDefiningOp()))
      shift = shift->getOperand(0).getDefiningOp();
    auto maximum = dyn_cast<ReduceOp>(shift);
    return maximum && maximum.getCombiner() == Combiner::Max &&
                   maximum.getInput() == shifted->getOperand(0)
               ? maximum
               : nullptr;
  }

  /// The forward kernel has the exits that need the maximum only through the weights.
  bool classifyExits() {
    ReduceOp maximum = findMaximum();
    DenseSet<Operation*> needsResults;
    auto isExit = [&](Operation* op) {
      return is_contained(llvm::map_range(exits, std::mem_fn(&Exit::op)), op);
    };
    for (Operation* op = maximum; op; op = op->getNextNode())
      if (op != weights && any_of(op->getOperands(), [&](Value x) {
            return isExit(x.getDefiningOp()) || needsResults.contains(x.getDefiningOp());
          }))
        needsResults.insert(op);

    std::array<int, 3> matmulCounts{};
    for (Exit& exit : exits) {
      exit.isForward = maximum && !exit.isTransposed && !needsResults.contains(exit.op);
      auto reduce = dyn_cast<ReduceOp>(exit.op);
      bool isSum = !reduce || (exit.isForward && reduce.getCombiner() == Combiner::Add);
      if (exit.op != maximum && (!isSum || members[exit.operand->get()].degree != 1)) return false;
      // The members of a kernel share their loops.
      IntArrayRef batch = getShape(exit.operand->get()).drop_back(2);
      if (batch != getShape(weights).drop_back(2)) return false;
      if (!reduce) ++matmulCounts[exit.isForward ? 0 : exit.isTransposed ? 1 : 2];
    }
    return std::ranges::max(matmulCounts) <= 2;
  }

  /// The least and greatest key − query at which a weight may be other than zero.
  std::pair<int64_t, int64_t> findBand() {
    Value masked = weights.getInputs()[0].getDefiningOp()->getOperand(0);
    int64_t queryCount = getShape(masked).end()[-2];
    int64_t low = getShape(masked).back(), high = -queryCount;
    for (int64_t first = 0; first < queryCount; first += bandStep) {
      Span queries{first, std::min(bandStep, queryCount - first)};
      Span keys = findVisibleKeys(bounds, masked, queries, bandStep);
      low = std::min(low, keys.start - (queries.start + queries.size - 1));
      high = std::max(high, keys.start + keys.size - 1 - queries.start);
    }
    if (std::optional<int64_t> diagonal = findHidingDiagonal(masked))
      high = std::min(high, *diagonal);
    return {low, high};
  }

  /// Of the keys `first` to `last` of one query.
  Interval getRowInterval(Value value, int64_t query, int64_t first, int64_t last) {
    Box box = Box::fromShape(getShape(value));
    box.first.end()[-2] = box.last.end()[-2] = query;
    box.first.back() = first, box.last.back() = last;
    return bounds.getInterval(value, box);
  }

  /// The d for which a causal mask hides each key beyond query + d, as it does the last query's.
  std::optional<int64_t> findHidingDiagonal(Value masked) {
    int64_t queryCount = getShape(masked).end()[-2], keyCount = getShape(masked).back();
    int64_t diagonal = keyCount - queryCount;
    for (int64_t query = 0; query + 1 < queryCount; ++query)
      if (diagonal < 0 ||
          getRowInterval(masked, query, query + diagonal + 1, keyCount - 1).high != -infinity)
        return std::nullopt;
    return diagonal;
  }

  /// A mask that has one value up to the diagonal and another beyond becomes a comparison of
  /// indices, which costs less than a load.
  void inlineTriangle(OpOperand& operand) {
    Value mask = operand.get();
    int64_t queryCount = getShape(mask).end()[-2], keyCount = getShape(mask).back();
    int64_t diagonal = keyCount - queryCount;
    if (diagonal < 0) return;
    double below = getRowInterval(mask, 0, 0, 0).low,
           above = getRowInterval(mask, 0, keyCount - 1, keyCount - 1).low;
    if (below == above) return;
    auto isOnly = [](Interval x, double value) { return x.low == value && x.high == value; };
    for (int64_t query = 0; query < queryCount; ++query)
      if (!isOnly(getRowInterval(mask, query, 0, query + diagonal), below) ||
          (query + 1 < queryCount &&
           !isOnly(getRowInterval(mask, query, query + diagonal + 1, keyCount - 1), above)))
        return;

    OpBuilder position(operand.getOwner());
    layer::Builder builder(position, operand.getOwner()->getLoc());
    ShapeRef shape = getShape(mask);
    Tensor limit = builder.iota(shape, std::ssize(shape) - 2, Element::I64) + diagonal;
    Tensor isBelow = builder.iota(shape, std::ssize(shape) - 1, Element::I64) <= limit;
    Tensor triangle = select(isBelow, builder.full(below, shape, getElementType(mask)),
                             builder.full(above, shape, getElementType(mask)));
    for (Tensor part : {limit, isBelow, triangle}) markInlined(part);
    operand.set(triangle);
  }

  /// A tile is copied from memory.
  static Tensor storeOperand(layer::Builder& builder, Value operand) {
    Operation* source = findOperandSource(operand);
    if (isa<MapOp, PadOp, GatherOp, FoldOp>(source)) setTypedAttr<MaterializeAttr>(source);
    return builder.wrap(operand);
  }

  /// As a reduction along the last axis of [batch..., rows, columns, depth].
  static Tensor expandMatmul(Tensor lhs, Tensor rhs) {
    int64_t rank = lhs.rank();
    Shape shape = concatDims(lhs.shape().drop_back(), {rhs.dim(-1), lhs.dim(-1)});
    Tensor products =
        broadcast(lhs, shape, rank - 1) * broadcast(matrixTranspose(rhs), shape, rank - 2);
    markInlined(products);
    return sum(products, rank);
  }

  /// With the scores on the left.
  static Operation* expandExit(Exit& exit) {
    OpBuilder position(exit.op);
    layer::Builder builder(position, exit.op->getLoc());
    bool isRight = exit.operand->getOperandNumber() == 1;
    Tensor left = builder.wrap(exit.operand->get());
    Tensor right = storeOperand(builder, exit.op->getOperand(!isRight));
    Tensor result = isRight ? expandMatmul(matrixTranspose(left), matrixTranspose(right))
                            : expandMatmul(left, right);
    exit.op->getResult(0).replaceAllUsesWith(isRight ? matrixTranspose(result) : result);
    return result.value().getDefiningOp();
  }

  MatMulOp scores;
  int64_t headSize;
  IntervalAnalysis& bounds;
  llvm::MapVector<Value, Member> members;
  SmallVector<MatMulOp, 2> roots;
  SmallVector<Exit> exits;
  MapOp weights;  ///< exp(scores − maximum)
};

struct FuseAttentionPass : impl::CudaFuseAttentionBase<FuseAttentionPass> {
  using Base::Base;

  void runOnOperation() override {
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
      IntervalAnalysis bounds;
      int64_t nextId = 0;
      for (MatMulOp scores : to_vector(program.getOps<MatMulOp>())) {
        if (scores->use_empty() || !isCandidate(scores)) continue;
        if (ScoreRegion region(scores, bounds); region.collectValues()) region.rewrite(nextId);
      }
      eraseDeadOps(program);
    }
  }

  bool isCandidate(MatMulOp op) const {
    return isFusibleHeadSize(getShape(op.getLhs()).back(), getMaxFusedHeadSize(precision)) &&
           getShape(op).size() > 2 &&
           std::ranges::min(getShape(op).take_back(2)) >= minSequenceLength &&
           findOperandSource(op.getLhs()) && findOperandSource(op.getRhs());
  }
};

}  // namespace
}  // namespace onnxc::cuda
