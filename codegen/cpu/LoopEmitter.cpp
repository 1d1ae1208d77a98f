// From the outside in: tasks, the parallel loops' tiles, and a pass over the serial loops for each
// stage of reductions. A loop that its tile does not divide ends in a smaller tile with its own
// code.
#include "codegen/cpu/LoopEmitter.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include "codegen/ReductionStages.h"
#include "codegen/cpu/CpuCostModel.h"
#include "codegen/cpu/LoopBounds.h"
#include "dialects/kernel/Combine.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {
namespace {

using Values = SmallVector<Value>;

class LoopEmitter {
 public:
  LoopEmitter(ImplicitLocOpBuilder& builder, const NestInfo& info, const Schedule& schedule)
      : builder(builder), info(info), schedule(schedule), stages(info) {}

  void emit(TileEmitter tile, Value begin, Value end) {
    if (schedule.amx) amx = std::make_unique<AmxMatmulEmitter>(builder, info, *schedule.amx);
    // Stores would keep LLVM from hoisting the loads of scalars out of the loops.
    for (Operation& op : info.getBody())
      if (op.getNumResults() == 1 && !info.getLoops(&op) && stages.getFirstPass(&op) == 0)
        tile.emitValue(op.getResult(0), Slot(info.getNumLoops()));
    emitLoop(tile, begin, end, {}, [&](TileEmitter inner, Value task, const Values&) {
      for (auto [axis, partitionCount] : llvm::reverse(schedule.partitions)) {
        Value count = inner.emitInteger(partitionCount);
        Value part = builder.create<arith::RemUIOp>(task, count);
        task = builder.create<arith::DivUIOp>(task, count);
        taskBounds[axis] = emitPartitionRange(inner, {axis, partitionCount}, part);
      }
      emitParallelLoops(inner, schedule.parallelOrder);
      return Values();
    });
    if (amx) amx->emitRelease();
  }

 private:
  /// The tiles of one part of a loop. Fewer valid tiles fill fewer parts, spread evenly over the
  /// tasks, so that every thread has some and none is much smaller than the schedule intends.
  std::pair<Value, Value> emitPartitionRange(TileEmitter& tile, Schedule::Partition partition,
                                             Value part) {
    auto [axis, partCount] = partition;
    int64_t tileCount = divideCeilSigned(info.extents[axis], schedule.tile[axis]);
    Value tiles = tile.emitInteger(tileCount), parts = tile.emitInteger(partCount);
    auto scale = [&](Value x, Value numerator, Value denominator) -> Value {
      return builder.create<arith::DivUIOp>(builder.create<arith::MulIOp>(x, numerator),
                                            denominator);
    };
    Value next = builder.create<arith::AddIOp>(part, tile.emitInteger(1));
    Value limit = NestOp(info.nest).getSliced() ? Value() : emitLimit(builder, tile, info, axis, 0);
    if (!limit) return {scale(part, tiles, parts), scale(next, tiles, parts)};

    tiles = emitCeilDiv(builder, limit, schedule.tile[axis]);
    int64_t minParts = divideCeilSigned(maxBusyThreads * partCount, schedule.countTasks());
    Value used = builder.create<arith::MaxSIOp>(
        emitCeilDiv(builder, builder.create<arith::MulIOp>(tiles, parts), tileCount),
        tile.emitInteger(std::min(minParts, partCount)));
    return {scale(scale(part, used, parts), tiles, used),
            scale(scale(next, used, parts), tiles, used)};
  }

  Values emitLoop(TileEmitter& tile, Value begin, Value end, const Values& carried,
                  function_ref<Values(TileEmitter, Value, const Values&)> body) {
    auto op =
        builder.create<scf::ForOp>(begin, end, tile.emitInteger(1), carried, [](auto&&...) {});
    OpBuilder::InsertionGuard guard(builder);
    builder.setInsertionPointToEnd(op.getBody());
    builder.create<scf::YieldOp>(body(tile, op.getInductionVar(), Values(op.getRegionIterArgs())));
    return op.getResults();
  }

  /// Calls `body` on every tile along a loop.
  Values emitTiledLoop(TileEmitter& tile, int64_t axis, Values carried,
                       function_ref<Values(TileEmitter&, const Values&)> body) {
    if (amx && axis == amx->shape.depthLoop) return emitDepthRemainder(tile, carried, body);
    if (Value limit =
            info.isSerial(axis) ? emitLimit(builder, tile, info, axis, info.parallel) : Value())
      return emitBoundedLoop(tile, axis, limit, carried, body);
    int64_t extent = info.extents[axis];
    int64_t size = schedule.tile[axis];
    int64_t span = size * schedule.unroll[axis];
    int64_t tripCount = extent / span > 1 ? extent / span : 0;
    auto visit = [&](const TileEmitter& outer, const Index& start, int64_t length, Values values) {
      for (int64_t done = 0; done < length; done += size) {
        TileEmitter inner = outer;
        inner.seekLoop(axis, start + done, std::min(size, length - done));
        values = body(inner, values);
      }
      return values;
    };
    if (tripCount)
      carried = emitLoop(tile, tile.emitInteger(0), tile.emitInteger(tripCount), carried,
                         [&](TileEmitter inner, Value iteration, const Values& values) {
                           Index start = inner.addVariable(iteration, tripCount) * span;
                           return visit(inner, start, span, values);
                         });
    return visit(tile, tripCount * span, extent - tripCount * span, carried);
  }

  /// A serial loop of `limit` iterations: whole unrolled spans, and then single registers, whose
  /// lanes beyond the limit keep their accumulators.
  Values emitBoundedLoop(TileEmitter& tile, int64_t axis, Value limit, Values carried,
                         function_ref<Values(TileEmitter&, const Values&)> body) {
    int64_t extent = info.extents[axis], size = schedule.tile[axis];
    int64_t span = size * schedule.unroll[axis];
    int64_t step = axis == schedule.vectorLoop ? schedule.lanes : 1;
    auto emitRange = [&](Value begin, Value end, int64_t stride, int64_t length, bool isMasked) {
      carried = emitLoop(tile, begin, end, carried, [&](TileEmitter outer, Value i, Values values) {
        Index start = outer.addVariable(i, divideCeilSigned(extent, stride)) * stride;
        Values before = values;
        for (int64_t done = 0; done < length; done += size) {
          TileEmitter inner = outer;
          inner.seekLoop(axis, start + done, std::min(size, length));
          values = body(inner, values);
        }
        if (isMasked)
          maskLanes(builder.create<arith::SubIOp>(limit, outer.emitIndex(start)), values, before);
        return values;
      });
    };
    Value done = tile.emitInteger(0);
    if (span > step && span <= extent) {
      Value spans = builder.create<arith::DivUIOp>(limit, tile.emitInteger(span));
      emitRange(done, spans, span, span, false);
      done = builder.create<arith::MulIOp>(spans, tile.emitInteger(span / step));
    }
    Value steps = emitCeilDiv(builder, limit, step), fullSteps = tile.emitInteger(extent / step);
    if (step <= extent)
      emitRange(done, builder.create<arith::MinUIOp>(steps, fullSteps), step, step, step > 1);
    if (extent % step != 0) emitRange(fullSteps, steps, step, extent % step, true);
    return carried;
  }

  /// The number of whole AMX steps along K, and the trip count of that loop.
  std::pair<Value, Value> emitDepthRange(TileEmitter& tile) {
    int64_t axis = amx->shape.depthLoop;
    Value limit = emitLimit(builder, tile, info, axis, info.parallel);
    if (!limit) limit = tile.emitInteger(info.extents[axis]);
    return {builder.createOrFold<arith::DivUIOp>(limit, tile.emitInteger(amx->shape.depth)), limit};
  }

  /// Sums the tile with AMX, over the whole steps of K.
  void emitAmxSum(TileEmitter& tile, ArrayRef<int64_t> axes) {
    if (axes.size() > 1) {
      emitTiledLoop(tile, axes.front(), {}, [&](TileEmitter& inner, const Values& none) {
        emitAmxSum(inner, axes.drop_front());
        return none;
      });
      return;
    }
    int64_t axis = axes.front(), depth = amx->shape.depth;
    emitLoop(tile, tile.emitInteger(0), emitDepthRange(tile).first, {},
             [&](TileEmitter inner, Value step, const Values& none) {
               inner.seekLoop(axis, inner.addVariable(step, info.extents[axis] / depth) * depth,
                              depth);
               amx->emitStep(inner);
               return none;
             });
  }

  /// The iterations of K that follow AMX's last whole step.
  Values emitDepthRemainder(TileEmitter& tile, const Values& carried,
                            function_ref<Values(TileEmitter&, const Values&)> body) {
    int64_t axis = amx->shape.depthLoop;
    auto [steps, limit] = emitDepthRange(tile);
    Value begin = builder.createOrFold<arith::MulIOp>(steps, tile.emitInteger(amx->shape.depth));
    if (isEqualConstantIntOrValue(begin, limit)) return carried;
    return emitLoop(tile, begin, limit, carried,
                    [&](TileEmitter inner, Value k, const Values& values) {
                      inner.seekLoop(axis, inner.addVariable(k, info.extents[axis]), 1);
                      return body(inner, values);
                    });
  }

  /// Restores the lanes of each accumulator from `validCount` on.
  void maskLanes(Value validCount, Values& accumulators, const Values& previous) {
    auto lanes = builder.getI32VectorAttr(llvm::to_vector_of<int32_t>(seq(schedule.lanes)));
    Value counts = builder.create<vector::BroadcastOp>(
        lanes.getType(), builder.create<arith::TruncIOp>(builder.getI32Type(), validCount));
    Value isValid = builder.create<arith::CmpIOp>(arith::CmpIPredicate::slt,
                                                  builder.create<arith::ConstantOp>(lanes), counts);
    for (auto [accumulator, old] : zip(accumulators, previous))
      if (accumulator != old)
        accumulator = builder.create<arith::SelectOp>(isValid, accumulator, old);
  }

  void emitParallelLoops(TileEmitter& tile, ArrayRef<int64_t> axes, LoopSet entered = 0) {
    if (axes.empty()) return emitTile(tile);
    int64_t axis = axes.front();
    auto body = [&](TileEmitter& inner, const Values&) {
      emitParallelLoops(inner, axes.drop_front(), entered | getLoopBit(axis));
      return Values();
    };
    int64_t size = schedule.tile[axis];
    int64_t tileCount = divideCeilSigned(info.extents[axis], size);
    Value limit = tileCount > 1 ? emitLimit(builder, tile, info, axis, entered) : Value();
    if (!limit && !taskBounds.contains(axis)) {
      emitTiledLoop(tile, axis, {}, body);
      return;
    }

    auto [begin, end] = taskBounds.contains(axis)
                            ? taskBounds[axis]
                            : std::pair(tile.emitInteger(0), tile.emitInteger(tileCount));
    if (limit) end = builder.create<arith::MinUIOp>(end, emitCeilDiv(builder, limit, size));
    int64_t fullTileCount = info.extents[axis] / size;
    Value fullEnd = builder.create<arith::MinUIOp>(end, tile.emitInteger(fullTileCount));
    emitLoop(tile, begin, fullEnd, {}, [&](TileEmitter inner, Value iteration, const Values& none) {
      inner.seekLoop(axis, inner.addVariable(iteration, fullTileCount) * size, size);
      return body(inner, none);
    });
    if (int64_t remainder = info.extents[axis] % size) {
      auto branch = builder.create<scf::IfOp>(builder.create<arith::CmpIOp>(
          arith::CmpIPredicate::sgt, end, builder.create<arith::MaxSIOp>(begin, fullEnd)));
      OpBuilder::InsertionGuard guard(builder);
      builder.setInsertionPointToStart(branch.thenBlock());
      TileEmitter inner = tile;
      inner.seekLoop(axis, fullTileCount * size, remainder);
      body(inner, {});
    }
  }

  void emitTile(TileEmitter& tile) {
    for (auto [access, loop, distance] : schedule.tilePrefetches)
      tile.emitPrefetch(access, loop, distance);
    amx ? emitAmxBlock(tile) : emitRegisterTile(tile);
  }

  /// AMX sums the block, and then a few of its rows at a time go through the registers.
  void emitAmxBlock(TileEmitter& block) {
    constexpr int64_t tileRows = 4;
    amx->beginBlock(block);
    emitAmxSum(block, schedule.serialOrder);
    amx->endBlock();
    int64_t axis = amx->shape.rowLoop, tripCount = block.getSize(axis) / tileRows;
    if (tripCount > 0)
      emitLoop(block, block.emitInteger(0), block.emitInteger(tripCount), {},
               [&](TileEmitter tile, Value i, const Values& none) {
                 tile.seekLoop(axis,
                               block.getStart(axis) + tile.addVariable(i, tripCount) * tileRows,
                               tileRows);
                 emitRegisterTile(tile);
                 return none;
               });
    if (int64_t remainder = block.getSize(axis) % tileRows) {
      block.seekLoop(axis, block.getStart(axis) + tripCount * tileRows, remainder);
      emitRegisterTile(block);
    }
  }

  void emitRegisterTile(TileEmitter& tile) {
    for (const ReductionStage& stage : stages.passes) emitStage(tile, stage);
    forEachSlot(tile, tile.getSlots(info.parallel), {{}, stages.finalStores},
                [&](const Slot& slot) { tile.emitStores(stages.finalStores, slot); });
  }

  /// Visits each slot, after emitting the stage's values for a group of slots in lockstep.
  void forEachSlot(TileEmitter& tile, ArrayRef<Slot> slots, const ReductionStage& stage,
                   function_ref<void(const Slot&)> visit) {
    size_t width = schedule.interleaveCount;
    for (; !slots.empty(); slots = slots.drop_front(std::min(width, slots.size()))) {
      ArrayRef<Slot> group = slots.take_front(width);
      if (group.size() > 1) {
        for (ReduceOp reduce : stage.reductions)
          if (info.matmulOperands.empty()) tile.emitInterleaved(reduce, group);
        for (StoreOp store : stage.stores) tile.emitInterleaved(store, group);
      }
      llvm::for_each(group, visit);
    }
  }

  void emitStage(TileEmitter& tile, const ReductionStage& stage) {
    // An accumulator for each reduction and each slot, those along a serial vector loop included.
    SmallVector<Slot> slots = tile.getSlots(info.parallel | info.serial);
    Values accumulators;
    for (ReduceOp reduce : stage.reductions)
      if (amx)
        for (const Slot& slot : slots) accumulators.push_back(amx->loadSum(tile, slot));
      else
        accumulators.append(slots.size(), tile.createAccumulator(reduce));
    auto getAccumulatorIndex = [&](size_t reduction, const Slot& slot) {
      return reduction * slots.size() + (llvm::find(slots, slot) - slots.begin());
    };
    hoistRowInvariants(tile, stage);

    auto emitSerialLoops = [&](this const auto& self, TileEmitter& outer, ArrayRef<int64_t> axes,
                               Values values) -> Values {
      if (!axes.empty())
        return emitTiledLoop(outer, axes.front(), values,
                             [&](TileEmitter& inner, const Values& carried) {
                               return self(inner, axes.drop_front(), carried);
                             });
      for (auto [access, loop, distance] : schedule.iterationPrefetches)
        outer.emitPrefetch(access, loop, distance);
      forEachSlot(outer, outer.getSlots(info.parallel | info.serial), stage, [&](const Slot& slot) {
        for (auto [number, reduce] : enumerate(stage.reductions)) {
          Value& accumulator = values[getAccumulatorIndex(number, slot)];
          accumulator = outer.accumulate(reduce, slot, accumulator);
        }
        outer.emitStores(stage.stores, slot);
      });
      return values;
    };
    accumulators = emitSerialLoops(tile, schedule.serialOrder, accumulators);

    SmallVector<Slot> alongRow = tile.getSlots(info.serial);
    bool acrossLanes = schedule.vectorLoop && info.isSerial(*schedule.vectorLoop);
    for (auto [number, op] : enumerate(stage.reductions)) {
      ReduceOp reduce = op;
      for (const Slot& slot : tile.getSlots(info.parallel)) {
        Value result = accumulators[getAccumulatorIndex(number, slot)];
        if (acrossLanes) {
          for (Slot along : drop_begin(alongRow)) {
            for (auto [offset, origin] : zip(along, slot)) offset += origin;
            result = combineValues(builder, reduce.getCombiner(), result,
                                   accumulators[getAccumulatorIndex(number, along)]);
          }
          result = tile.reduceLanes(reduce, result);
        }
        tile.bindValue(reduce, slot, result);
      }
    }
  }

  /// Emits, ahead of the serial loops, what the stage needs that does not depend on them.
  void hoistRowInvariants(TileEmitter& tile, const ReductionStage& stage) {
    llvm::SetVector<Operation*> needed(stage.reductions.begin(), stage.reductions.end());
    needed.insert(stage.stores.begin(), stage.stores.end());
    for (size_t next = 0; next < needed.size(); ++next) {
      for (Value operand : needed[next]->getOperands()) {
        if (!operand.getDefiningOp()) continue;
        if (info.getLoops(operand) & info.serial)
          needed.insert(operand.getDefiningOp());
        else
          for (const Slot& slot : tile.getSlots(info.getLoops(operand)))
            tile.emitValue(operand, slot);
      }
    }
  }

  ImplicitLocOpBuilder& builder;
  const NestInfo& info;
  const Schedule& schedule;
  ReductionStages stages;
  std::unique_ptr<AmxMatmulEmitter> amx;
  DenseMap<int64_t, std::pair<Value, Value>>
      taskBounds;  // The task's range of tiles along each partitioned loop.
};

}  // namespace

void emitTasks(ImplicitLocOpBuilder& builder, const NestInfo& info, const Schedule& schedule,
               ValueRange buffers, Value begin, Value end) {
  LoopEmitter(builder, info, schedule)
      .emit(TileEmitter(builder, info, schedule, buffers), begin, end);
}

}  // namespace onnxc::cpu
