// Counts, for each op, the passes that must finish before it.
#include "codegen/ReductionStages.h"

#include "dialects/kernel/OpCost.h"

namespace onnxc {

/// On a load of what the store just before it wrote.
constexpr StringLiteral spillAttribute = "spilled";

ReductionStages::ReductionStages(const kernel::NestInfo& info) {
  SmallVector<kernel::StoreOp> rowStores;
  for (Operation& op : info.getBody()) {
    size_t pass = 0;
    if (auto load = dyn_cast<kernel::LoadOp>(op); load && load->hasAttr(spillAttribute)) {
      pass = passesBefore.lookup(rowStores.back()) + 1;
      passes[pass - 1].stores.push_back(rowStores.pop_back_val());
    }
    for (Value operand : op.getOperands())
      pass = std::max(pass, passesBefore.lookup(operand.getDefiningOp()));
    auto reduce = dyn_cast<kernel::ReduceOp>(op);
    auto store = dyn_cast<kernel::StoreOp>(op);
    bool isRowStore = store && (info.getLoops(&op) & info.serial);
    if (reduce || isRowStore) passes.resize(std::max(passes.size(), pass + 1));
    if (reduce) passes[pass].reductions.push_back(reduce);
    if (store) (isRowStore ? rowStores : finalStores).push_back(store);
    passesBefore[&op] = reduce ? pass + 1 : pass;
  }
  if (!rowStores.empty()) passes.back().stores = rowStores;
}

void spillExpensiveValue(kernel::NestOp nest) {
  kernel::NestInfo info(nest);
  ReductionStages stages(info);
  const auto* results = find_if(info.accesses, [&](const kernel::Access& access) {
    return access.isStore() && access.loops & info.serial && access.buffer.hasOneUse() &&
           access.buffer.getType().getElementType().isF32() && access.getSymbols().empty();
  });
  if (results == info.accesses.end() || info.hasScatter) return;

  DenseMap<Value, double> cycles;
  for (Operation& op : info.getBody()) {
    if (op.getNumResults() != 1 || !(info.getLoops(&op) & info.serial)) continue;
    Value value = op.getResult(0);
    double before = 0;
    for (Value operand : op.getOperands()) before = std::max(before, cycles.lookup(operand));
    cycles[value] = before + kernel::estimateCycles(&op);
    auto isLater = [&](OpOperand& use) {
      return !isa<kernel::ReduceOp>(use.getOwner()) &&
             stages.getFirstPass(use.getOwner()) > stages.getFirstPass(&op);
    };
    if (cycles[value] < kernel::transcendentalCycles || !value.getType().isF32() ||
        all_of(value.getUses(), isLater) || none_of(value.getUses(), isLater))
      continue;

    OpBuilder builder(nest.getContext());
    builder.setInsertionPointAfter(&op);
    auto store = cast<kernel::StoreOp>(builder.clone(*results->op));
    store.getValueMutable().set(value);
    auto load = builder.create<kernel::LoadOp>(op.getLoc(), value.getType(), store.getBuffer(),
                                               store.getMap(), ValueRange{});
    load->setAttr(spillAttribute, builder.getUnitAttr());
    return value.replaceUsesWithIf(load, isLater);
  }
}

}  // namespace onnxc
