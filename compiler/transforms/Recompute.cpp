// `layer-recompute`: saves memory by giving the backward pass copies of some forward ops, just
// before it needs them. It runs after the last common subexpression elimination, which would merge
// them.
#include "compiler/Passes.h"
#include "dialects/kernel/OpCost.h"
#include "dialects/layer/Module.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERRECOMPUTE
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

auto getForwardOps(WriteOp loss) {
  return llvm::make_range(loss->getBlock()->begin(), loss->getIterator());
}

/// Finds the large activations that are a few simple ops from at most two others that the backward
/// pass keeps anyway, as a normalization's output and its ReLU are.
class CheapActivationFinder {
 public:
  explicit CheapActivationFinder(WriteOp loss) : loss(loss) {}

  DenseSet<Value> run() {
    constexpr int64_t minSavedElements = 1 << 24;  // Less memory is not worth any time.
    int64_t savedElements = 0;
    for (Operation& op : getForwardOps(loss)) {
      if (op.getNumResults() == 0 || !isLarge(op.getResult(0))) continue;
      Value value = op.getResult(0);
      if (getTypedAttr<RecomputeAttr>(&op)) continue;
      std::optional<Recipe> recipe = findRecipe(&op);
      if (recipe) recipes[value] = *recipe;
      if (!isSaved(value) || (recipe && recipe->sources.empty())) continue;
      if (recipe) {
        markRecipe(value);
        savedElements += isa<MapOp>(op) ? countElements(getShape(value)) : 0;
      } else {
        recipes[value].sources.insert(value);
      }
    }
    return savedElements >= minSavedElements ? marked : DenseSet<Value>();
  }

 private:
  struct Recipe {
    llvm::SmallSetVector<Value, 2> sources;
    int opCount = 0;
  };

  static bool isLarge(Value value) {
    constexpr int64_t minElements = 1 << 18;
    return countElements(getShape(value)) >= minElements &&
           !isa<BroadcastOp, ConstantOp, ReadOp>(value.getDefiningOp());
  }

  bool isSaved(Value value) const {
    return any_of(value.getUsers(), [&](Operation* user) {
      return loss->isBeforeInBlock(user) ||
             (isa<ReshapeOp, TransposeOp>(user) && isSaved(user->getResult(0)));
    });
  }

  std::optional<Recipe> findRecipe(Operation* op) const {
    constexpr int maxOpCount = 16;
    if (!isa<MapOp, ReshapeOp, TransposeOp>(op) || kernel::isTranscendental(op) ||
        getElementType(op->getResult(0)) == Element::I64 || getTypedAttr<MaterializeAttr>(op))
      return std::nullopt;
    Recipe recipe{.opCount = isa<MapOp>(op)};
    for (Value operand : llvm::make_filter_range(op->getOperands(), isLarge)) {
      auto found = recipes.find(operand);
      if (found == recipes.end()) return std::nullopt;
      recipe.sources.insert_range(found->second.sources);
      recipe.opCount += found->second.opCount;
    }
    if (recipe.sources.size() > 2 || recipe.opCount > maxOpCount) return std::nullopt;
    return recipe;
  }

  void markRecipe(Value value) {
    if (!isLarge(value) || recipes[value].sources.contains(value) || !marked.insert(value).second)
      return;
    for (Value operand : value.getDefiningOp()->getOperands()) markRecipe(operand);
  }

  WriteOp loss;
  DenseMap<Value, Recipe> recipes;  ///< A value that is kept is its own source.
  DenseSet<Value> marked;
};

void recomputeAfter(WriteOp loss, bool includesCheap) {
  DenseSet<Value> marked = includesCheap ? CheapActivationFinder(loss).run() : DenseSet<Value>();
  for (Operation& op : getForwardOps(loss))
    if (getTypedAttr<RecomputeAttr>(&op)) marked.insert(op.getResult(0));
  IRMapping copies;
  for (Operation* user = loss->getNextNode(); user; user = user->getNextNode()) {
    OpBuilder builder(user);
    auto recompute = [&](this const auto& self, Value value) -> Value {
      if (!marked.contains(value) || copies.contains(value)) return copies.lookupOrDefault(value);
      for (Value operand : value.getDefiningOp()->getOperands()) self(operand);
      return builder.clone(*value.getDefiningOp(), copies)->getResult(0);
    };
    for (OpOperand& operand : user->getOpOperands()) operand.set(recompute(operand.get()));
  }
}

struct RecomputePass : impl::LayerRecomputeBase<RecomputePass> {
  using LayerRecomputeBase::LayerRecomputeBase;

  void runOnOperation() override {
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>())
      if (WriteOp loss = findWrite(program.front(), "loss")) recomputeAfter(loss, includesCheap);
  }
};

}  // namespace
}  // namespace onnxc
