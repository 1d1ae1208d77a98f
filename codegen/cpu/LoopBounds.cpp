// A bound Σ cᵢ·dᵢ < n limits each of its loops, given the outer loops' positions and the inner ones
// at 0. That is exact for the innermost, provided that no other is tiled.
#include "codegen/cpu/LoopBounds.h"

#include "dialects/kernel/Combine.h"
#include "dialects/kernel/Limit.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {
namespace {

bool canBeTripCount(const NestInfo& info, BoundOp bound, LoopSet vectorLoop) {
  Index index = getIndices(bound)[0];
  LoopSet countLoops = info.getLoops(bound.getCount());
  if (!linearizeBound(index) || (countLoops & (info.serial | vectorLoop | index.getLoops())))
    return false;
  return !bound.getMasks() ||
         ((index.getLoops() & info.serial) && !(index.getLoops() & info.parallel & vectorLoop));
}

void maskReductions(BoundOp bound) {
  Block& body = *bound->getBlock();
  auto builder = ImplicitLocOpBuilder::atBlockBegin(bound.getLoc(), &body);
  Value isValid = emitIsBelow(builder, bound.getMap(), {},
                              Limit::fromBound(bound).emitCount(builder, bound.getLoc()));
  auto maskOperand = [&](OpOperand& operand, Combiner combiner) {
    builder.setInsertionPoint(operand.getOwner());
    Value identity =
        builder.create<arith::ConstantOp>(getIdentity(combiner, operand.get().getType()));
    operand.set(builder.create<arith::SelectOp>(isValid, operand.get(), identity));
  };
  for (ReduceOp reduce : body.getOps<ReduceOp>()) {
    auto dot = reduce.getInput().getDefiningOp<DotOp>();  // It must stay the input of its sum.
    for (OpOperand& operand : dot ? dot->getOpOperands() : reduce->getOpOperands())
      maskOperand(operand, reduce.getCombiner());
  }
  for (StoreOp store : body.getOps<StoreOp>())
    if (std::optional<Combiner> combiner = store.getCombiner())
      maskOperand(store.getValueMutable(), *combiner);
}

}  // namespace

bool replaceBoundsWithMasks(NestOp nest, std::optional<int64_t> vectorLoop) {
  NestInfo info(nest);
  auto replaced = filter_to_vector(info.bounds, [&](BoundOp bound) {
    return !canBeTripCount(info, bound, vectorLoop ? getLoopBit(*vectorLoop) : 0);
  });
  for (BoundOp bound : replaced) {
    if (bound.getMasks()) maskReductions(bound);
    Operation* count = bound.getCount().getDefiningOp();
    bound.erase();
    if (count->use_empty()) count->erase();
  }
  return !replaced.empty();
}

Value emitLimit(ImplicitLocOpBuilder& builder, TileEmitter& tile, const NestInfo& info,
                int64_t loop, LoopSet entered) {
  Value limit;
  for (BoundOp bound : info.bounds) {
    std::optional<LinearBound> linear = linearizeBound(getIndices(bound)[0]);
    int64_t stride = linear ? linear->sum.getStride(loop).value_or(0) : 0;
    if (stride == 0 || bound.getMasks() != info.isSerial(loop) ||
        (info.getLoops(bound.getCount()) & ~entered))
      continue;
    Value count = tile.emitValue(bound.getCount(), Slot(info.getNumLoops()));
    Value remaining = builder.create<arith::SubIOp>(
        builder.create<arith::MulIOp>(count, tile.emitInteger(linear->scale)),
        tile.emitIndexAtOrigin(linear->sum));
    limit = builder.create<arith::MinSIOp>(
        limit ? limit : tile.emitInteger(info.extents[loop]),
        emitCeilDiv(builder, builder.create<arith::MaxSIOp>(remaining, tile.emitInteger(0)),
                    stride));
  }
  return limit;
}

Value emitCeilDiv(ImplicitLocOpBuilder& builder, Value dividend, int64_t divisor) {
  if (divisor == 1) return dividend;
  auto emitConstant = [&](int64_t value) -> Value {
    return builder.create<arith::ConstantOp>(builder.getI64IntegerAttr(value));
  };
  Value raised = builder.create<arith::AddIOp>(dividend, emitConstant(divisor - 1));
  return builder.create<arith::DivUIOp>(raised, emitConstant(divisor));
}

}  // namespace onnxc::cpu
