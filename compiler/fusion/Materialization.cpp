// Weighs storing each value against computing it again wherever it is read.
#include "compiler/fusion/Materialization.h"

#include "dialects/kernel/OpCost.h"
#include "dialects/layer/Layer.h"

namespace onnxc {
namespace {

constexpr int maxCheapWork = 3;           // The arithmetic that a second memory access would cost.
constexpr int maxCheapUncachedWork = 24;  // The same for a tensor outside the cache.
constexpr int maxInlineWork = 200;        // Bounds the depth of every walk over an expression.

/// How a value is read, looking through views.
struct Usage {
  int readerCount = 0;
  bool isRepeated = false;  ///< Some reader loads each element several times.
};

/// What one element costs while its value stays an expression.
struct Cost {
  int work = 0;
  int streamCount = 0;  ///< Loads that fetch a new element each time.
  bool readsTensor = false;
  bool replacesStore =
      false;  ///< As the only reader of a reduction, it can be stored instead of that.
};

Cost getLoadCost(Value value) {
  return {.streamCount = 1, .readsTensor = getElementCount(value) > 1};
}

int estimateWork(Operation* op) {
  if (isView(op) || isa<layer::ConstantOp, layer::ReadOp, layer::IotaOp, layer::PrefixMaskOp>(op))
    return 0;
  auto map = dyn_cast<layer::MapOp>(op);
  if (!map) return maxCheapWork;
  if (kernel::classifyFunction(map) != kernel::FunctionClass::Simple) return 8;
  return layer::getElementType(map) == layer::Element::I64 ? 3 : 1;
}

llvm::SmallSetVector<Value, 4> getDistinctOperands(Operation& op) {
  return {op.operand_begin(), op.operand_end()};
}

DenseMap<Value, Usage> analyzeUsages(Block& program) {
  DenseMap<Value, Usage> usages;
  for (Operation& op : llvm::reverse(program)) {
    Usage inherited = isView(&op) ? usages.lookup(op.getResult(0)) : Usage{1, false};
    for (Value operand : getDistinctOperands(op)) {
      bool repeats = isa<layer::BroadcastOp, layer::UnfoldOp, layer::GatherOp>(op) &&
                     getElementCount(op.getResult(0)) > getElementCount(operand);
      Usage& usage = usages[operand];
      usage.readerCount = std::min(usage.readerCount + inherited.readerCount, 2);
      usage.isRepeated |= inherited.isRepeated || repeats;
    }
  }
  return usages;
}

bool isWorthStoring(Value value, Cost cost, Usage usage, int64_t minUncachedElements) {
  if (cost.work > maxInlineWork) return true;
  bool isCheap = cost.work <= maxCheapWork && !cost.replacesStore;
  if (usage.isRepeated) return !isCheap || cost.readsTensor;
  if (getElementCount(value) >= minUncachedElements &&
      layer::getElementType(value) == layer::Element::F32)
    isCheap = cost.work <= maxCheapUncachedWork && !cost.replacesStore;
  return usage.readerCount > 1 && (!isCheap || cost.streamCount > 1);
}

}  // namespace

bool isView(Operation* op) {
  return isa<layer::ReshapeOp, layer::TransposeOp, layer::BroadcastOp, layer::ReverseOp,
             layer::SliceOp, layer::UnfoldOp>(op);
}

DenseSet<Value> chooseStoredValues(Block& program, int64_t minUncachedElements) {
  DenseMap<Value, Usage> usages = analyzeUsages(program);
  DenseMap<Value, Cost> costs;
  DenseSet<Value> stored;
  for (Operation& op : program) {
    if (op.getNumResults() == 0) continue;
    Value value = op.getResult(0);
    Usage usage = usages.lookup(value);

    if (layer::getTypedAttr<layer::InlineAttr>(&op)) continue;

    Cost cost{estimateWork(&op)};
    for (Value operand : getDistinctOperands(op)) {
      Cost operandCost = costs.lookup(operand);
      cost.work += operandCost.work;
      cost.readsTensor |= operandCost.readsTensor;
      if (isa<layer::BroadcastOp>(op) && getElementCount(value) > getElementCount(operand))
        continue;
      cost.streamCount += operandCost.streamCount;
      cost.replacesStore |= operandCost.replacesStore;
    }
    auto constant = dyn_cast<layer::ConstantOp>(op);
    if (isa<layer::ReadOp>(op) || (constant && !constant.getValue().isSplat()))
      cost = getLoadCost(value);

    if (isa<layer::ReduceOp, layer::ConcatOp, layer::ScatterOp, layer::CustomOp>(op) ||
        layer::getTypedAttr<layer::MaterializeAttr>(&op) ||
        (estimateWork(&op) > 0 && isWorthStoring(value, cost, usage, minUncachedElements))) {
      stored.insert(value);
      cost = getLoadCost(value);
      cost.replacesStore = isa<layer::ReduceOp>(op) && usage.readerCount == 1;
    }
    costs[value] = cost;
  }
  return stored;
}

}  // namespace onnxc
