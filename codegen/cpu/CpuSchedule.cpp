// Chooses tiles, loop orders and tasks from a rough model of a core with two vector pipes.
#include "codegen/cpu/CpuSchedule.h"

#include "codegen/cpu/CpuCostModel.h"
#include "dialects/kernel/OpCost.h"
#include "dialects/kernel/VectorLoop.h"

using namespace onnxc::kernel;
using llvm::divideCeilSigned;

namespace onnxc::cpu {
namespace {

constexpr double accumulateLatency = 4;
constexpr double maxBodyCycles = 40;    // More copies of a long body only slow the compiler.
constexpr double minTaskCycles = 6000;  // Handing a task to another core costs about 1000.
constexpr double bytesPerCycle = 12;
constexpr double gatherStrideBits = 20;   // A gather is treated as a very long stride.
constexpr int64_t minInnerTripCount = 6;  // Entering a loop costs as much as a few iterations.
constexpr int64_t maxShortDepth = 64;     // Up to this K, a matmul is bound by its stores.

class Scheduler {
 public:
  Scheduler(const NestInfo& info, RegisterFile registers)
      : info(info),
        registers(registers),
        schedule{{registers.lanes, chooseVectorLoop(info, registers.lanes)}} {
    for (Operation& op : info.getBody()) {
      bodyCycles += estimateCycles(&op);
      if (info.getLoops(&op) & info.serial) serialCycles += estimateCycles(&op);
    }
    for (BoundOp bound : info.bounds) {
      pinnedLoops |= info.parallel &
                     (bound.getMasks() ? info.getLoops(bound) : info.getLoops(bound.getCount()));
      boundedLoops |= info.getLoops(bound);
    }
  }

  Schedule run(const KernelUsage& usage, int64_t threadCount) {
    schedule.hasDot = registers.hasDot;
    schedule.hasBf16Type = false;
    orderLoops();
    if (registers.hasAmx) schedule.amx = chooseAmxShape(info, schedule.vectorLoop, pinnedLoops);
    schedule.tile = schedule.amx              ? chooseAmxTile(*schedule.amx)
                    : info.reductions.empty() ? chooseMapTile()
                                              : chooseReductionTile();
    if (!info.matmulOperands.empty())
      schedule.fastest = getResidentOperand(schedule.tile)->loops &
                         ~(info.matmulOperands[0]->loops & info.matmulOperands[1]->loops);
    if (schedule.vectorLoop) schedule.tile[*schedule.vectorLoop] *= schedule.lanes;
    if (!info.matmulOperands.empty()) orderMatmulLoops();
    std::ranges::stable_partition(schedule.parallelOrder,
                                  [&](int64_t loop) { return isPinned(loop); });
    chooseUnrolling();
    if (any_of(make_pointer_range(info.getBody()), isTranscendental)) schedule.interleaveCount = 4;
    choosePrefetches();
    if (usage.isParallel) partitionIntoTasks(findOwnerLoop(usage), threadCount);
    return schedule;
  }

 private:
  /// A tile in registers: along the vector loop it counts vectors.
  using RegisterTile = SmallVector<int64_t>;

  bool isPinned(int64_t loop) const { return pinnedLoops & getLoopBit(loop); }

  int64_t countRegisters(int64_t loop) const {
    return loop == schedule.vectorLoop ? divideCeilSigned(info.extents[loop], schedule.lanes)
                                       : info.extents[loop];
  }

  static int64_t countCopies(const RegisterTile& tile, LoopSet loops) {
    int64_t count = 1;
    for (auto [loop, size] : enumerate(tile))
      if (loops & getLoopBit(static_cast<int64_t>(loop))) count *= size;
    return count;
  }

  //===- Order ------------------------------------------------------------------------------===//

  /// Loops with the longest strides through the most memory go outside.
  void orderLoops() {
    SmallVector<double> spans(info.getNumLoops());
    for (const Access& access : info.accesses) {
      auto size =
          static_cast<double>(info.getFootprint(access, info.extents)) * (access.isStore() ? 2 : 1);
      for (int64_t loop : seq(info.getNumLoops())) {
        std::optional<int64_t> stride = access.getStride(loop);
        spans[loop] += size * (stride ? std::log2(1.0 + static_cast<double>(std::abs(*stride)))
                                      : gatherStrideBits);
      }
    }
    for (int64_t loop : seq(info.getNumLoops()))
      (info.isSerial(loop) ? schedule.serialOrder : schedule.parallelOrder).push_back(loop);
    auto isOutside = [&](int64_t a, int64_t b) {
      if (a == schedule.vectorLoop || b == schedule.vectorLoop) return a != schedule.vectorLoop;
      return spans[a] > spans[b];
    };
    llvm::stable_sort(schedule.parallelOrder, isOutside);
    if (info.hasScatter) return;
    llvm::stable_sort(schedule.serialOrder, isOutside);
    std::stable_partition(
        schedule.serialOrder.begin(), schedule.serialOrder.end(), [&](int64_t loop) {
          return info.extents[loop] < minInnerTripCount && loop != schedule.vectorLoop;
        });
  }

  /// One operand's tile stays in L1 while the other's tiles stream past.
  void orderMatmulLoops() {
    if (!schedule.vectorLoop || info.isSerial(*schedule.vectorLoop)) return;
    const Access* columns = info.matmulOperands[0];
    const Access* rows = info.matmulOperands[1];
    if (!(columns->loops & getLoopBit(*schedule.vectorLoop))) std::swap(columns, rows);
    SmallVector<int64_t> box = info.extents;
    for (int64_t loop : schedule.parallelOrder) box[loop] = schedule.tile[loop];
    // The results of a shallow matmul are best written a row at a time.
    bool holdsColumns = info.countPoints(info.serial) > maxShortDepth &&
                        info.getFootprint(*columns, box) * 4 <= l1ResidentBytes;
    const Access* resident = holdsColumns ? columns : rows;
    auto getNestingDepth = [&](int64_t loop) {
      return columns->loops & rows->loops & getLoopBit(loop) ? 0
             : resident->loops & getLoopBit(loop)            ? 1
                                                             : 2;
    };
    if (getNestingDepth(*schedule.vectorLoop) != 0)
      llvm::stable_sort(schedule.parallelOrder, [&](int64_t a, int64_t b) {
        return getNestingDepth(a) < getNestingDepth(b);
      });
  }

  //===- Registers ---------------------------------------------------------------------------===//

  RegisterTile chooseAmxTile(const AmxShape& shape) {
    std::ranges::stable_partition(schedule.serialOrder,
                                  [&](int64_t loop) { return loop != shape.depthLoop; });
    RegisterTile tile(info.getNumLoops(), 1);
    tile[shape.rowLoop] = shape.getBlockRows();
    tile[shape.columnLoop] = shape.columnTiles;
    return tile;
  }

  RegisterTile chooseMapTile() {
    RegisterTile tile(info.getNumLoops(), 1);
    if (!schedule.vectorLoop) return tile;
    int64_t vector = *schedule.vectorLoop;
    for (const Access& access : info.accesses) {
      if (access.isStore() || access.getStride(vector).value_or(0) <= 1 || info.hasScatter ||
          bodyCycles > maxBodyCycles / 2)
        continue;
      // A nest that packs pairs of bfloat16 reads every other element of a row.
      int64_t step = any_of(seq(info.getNumLoops()),
                            [&](int64_t loop) { return access.getStride(loop) == 1; }) ||
                             access.getStride(vector) == 2
                         ? 1
                         : 2;
      for (int64_t loop : schedule.parallelOrder)
        if (access.getStride(loop) == step && 2 * info.extents[loop] > schedule.lanes &&
            !isPinned(loop))
          schedule.transposeLoop = loop;
    }
    if (schedule.transposeLoop) {
      tile[*schedule.transposeLoop] =
          std::min(schedule.lanes, info.extents[*schedule.transposeLoop]);
      return tile;
    }
    auto affordable = static_cast<int64_t>(maxBodyCycles / std::max(bodyCycles, 1.0));
    tile[vector] = std::clamp<int64_t>(llvm::bit_floor<uint64_t>(affordable), 1, 4);
    tile[vector] = std::min(tile[vector], countRegisters(vector));
    return tile;
  }

  /// The mean number of cache lines that an access fetches in each iteration.
  double countNewCacheLines(const Access& access, const RegisterTile& tile) const {
    auto getClampedStride = [&](int64_t loop) {
      return std::min(std::abs(access.getStride(loop).value_or(cacheLineElements)),
                      cacheLineElements);
    };
    int64_t lines = 1;
    for (auto [number, size] : enumerate(tile)) {
      auto loop = static_cast<int64_t>(number);
      if (access.loops & getLoopBit(loop))
        lines *= divideCeilSigned((size * (loop == schedule.vectorLoop ? schedule.lanes : 1) - 1) *
                                          getClampedStride(loop) +
                                      1,
                                  cacheLineElements);
    }
    int64_t innermost = schedule.serialOrder.back();
    return static_cast<double>(lines * (innermost == schedule.vectorLoop
                                            ? cacheLineElements
                                            : getClampedStride(innermost))) /
           cacheLineElements;
  }

  /// The cycles of one iteration of the serial loops.
  double estimateIterationCycles(const RegisterTile& tile) const {
    double loads = 0;
    double cacheLines = 0;
    for (const Access& access : info.accesses) {
      if (!(access.loops & info.serial)) continue;
      loads += static_cast<double>(countCopies(tile, access.loops));
      cacheLines += countNewCacheLines(access, tile);
    }
    double each = info.matmulOperands.empty()
                      ? serialCycles + 0.5 * static_cast<double>(info.reductions.size())
                      : 0.5;
    double arithmetic = each * static_cast<double>(countCopies(tile, ~LoopSet{0}));
    // Even loads that the ports can take come from L2 now and then, so fewer are always better.
    return std::max({arithmetic, loads / 2, accumulateLatency}) + 0.2 * (loads + cacheLines);
  }

  /// The cycles of the nest: each loop has full tiles, and then a smaller one.
  double estimateNestCycles(RegisterTile& tile, int64_t loop = 0) const {
    if (loop == info.getNumLoops()) return estimateIterationCycles(tile);
    int64_t size = tile[loop];
    int64_t fullTileCount = countRegisters(loop) / size;
    double cycles = static_cast<double>(fullTileCount) * estimateNestCycles(tile, loop + 1);
    if ((tile[loop] = countRegisters(loop) % size))
      cycles = 1.002 * cycles + estimateNestCycles(tile, loop + 1);
    tile[loop] = size;
    return cycles;
  }

  bool fitsRegisters(const RegisterTile& tile) const {
    int64_t instances = countCopies(tile, ~LoopSet{0});
    int64_t accumulators = instances * static_cast<int64_t>(info.reductions.size());
    if (info.matmulOperands.empty())
      return accumulators <= registers.count / 2 &&
             bodyCycles * static_cast<double>(instances) <= 2 * maxBodyCycles;
    // A tile spans panels only once it takes the whole width of each.
    if (schedule.vectorLoop && !info.isSerial(*schedule.vectorLoop) &&
        tile[*schedule.vectorLoop] < countRegisters(*schedule.vectorLoop))
      for (const Access* operand : info.matmulOperands)
        if ((operand->loops & getLoopBit(*schedule.vectorLoop)) &&
            !(info.matmulOperands[0]->loops & info.matmulOperands[1]->loops &
              getLoopBit(*schedule.vectorLoop)) &&
            countCopies(tile, operand->loops) > tile[*schedule.vectorLoop])
          return false;
    // One register holds the other operand, and LLVM spills unless one more is free.
    return accumulators + countCopies(tile, getResidentOperand(tile)->loops) + 2 <= registers.count;
  }

  const Access* getResidentOperand(const RegisterTile& tile) const {
    // LLVM hoists an invariant operand, such as a mean's gradient, out of the innermost loop.
    for (const Access* operand : info.matmulOperands)
      if (info.serial && !(operand->loops & getLoopBit(schedule.serialOrder.back())))
        return operand;
    return info.matmulOperands[countCopies(tile, info.matmulOperands[1]->loops) <
                               countCopies(tile, info.matmulOperands[0]->loops)];
  }

  /// Tries every tile over the vector loop and up to two others.
  RegisterTile chooseReductionTile() {
    SmallVector<int64_t> loops;
    if (schedule.vectorLoop) loops.push_back(*schedule.vectorLoop);
    for (int64_t loop : llvm::reverse(schedule.parallelOrder))
      if (loop != schedule.vectorLoop && !isPinned(loop)) loops.push_back(loop);

    RegisterTile tile(info.getNumLoops(), 1);
    RegisterTile best = tile;
    double minCycles = estimateNestCycles(tile);
    auto searchTiles = [&](this const auto& self, ArrayRef<int64_t> remaining, int tiled) -> void {
      if (double cycles = estimateNestCycles(tile); cycles < 0.995 * minCycles)
        std::tie(minCycles, best) = std::tie(cycles, tile);
      for (; !remaining.empty() && tiled < 3; remaining = remaining.drop_front()) {
        int64_t loop = remaining.front();
        while (++tile[loop] <= countRegisters(loop) && fitsRegisters(tile))
          self(remaining.drop_front(), tiled + 1);
        tile[loop] = 1;
      }
    };
    searchTiles(loops, 0);
    return best;
  }

  /// Short serial loops are fully unrolled, since entering them would cost as much as their work.
  void chooseUnrolling() {
    schedule.unroll.assign(info.getNumLoops(), 1);
    double cycles = (info.matmulOperands.empty() ? serialCycles + 1 : 0.5) *
                    static_cast<double>(countCopies(schedule.tile, ~LoopSet{0})) /
                    static_cast<double>(schedule.vectorLoop ? schedule.lanes : 1);
    for (int64_t loop : llvm::reverse(schedule.serialOrder)) {
      int64_t tripCount = countTiles(loop);
      if ((cycles *= static_cast<double>(tripCount)) > 1.5 * maxBodyCycles ||
          (boundedLoops & getLoopBit(loop))) {
        if (!info.matmulOperands.empty() && loop == schedule.serialOrder.back() &&
            tripCount % 2 == 0)
          schedule.unroll[loop] = 2;
        return;
      }
      schedule.unroll[loop] = tripCount;
    }
  }

  /// A store needs its cache line first, often from another core's cache. Hardware prefetchers miss
  /// that, and also long strides and dozens of streams.
  void choosePrefetches() {
    constexpr int64_t elementsAhead = 128;
    constexpr size_t maxHardwareStreams = 16;
    bool hasManyStreams = !info.serial && info.accesses.size() > maxHardwareStreams &&
                          getTaskBytes({}) > l1ResidentBytes;
    for (const Access& access : info.accesses) {
      if (access.indirectLoops || !schedule.vectorLoop) continue;
      if (hasManyStreams) {
        if (access.getStride(*schedule.vectorLoop) == 1)
          schedule.tilePrefetches.push_back({access.op, *schedule.vectorLoop, elementsAhead / 2});
        continue;
      }
      if (4 * info.getFootprint(access, info.extents) <= l1ResidentBytes) continue;
      auto overwrites = [&](const Access& other) {
        return other.isStore() && other.buffer == access.buffer;
      };
      if (!info.serial) {
        if (access.isStore() && access.getStride(*schedule.vectorLoop) == 1)
          schedule.tilePrefetches.push_back({access.op, *schedule.vectorLoop, elementsAhead});
      } else if (is_contained(info.matmulOperands, &access)) {
        prefetchOperand(access);
      } else if (!info.matmulOperands.empty() &&
                 (access.isStore() || none_of(info.accesses, overwrites))) {
        schedule.tilePrefetches.push_back(
            {access.op, 0, 0});  // The epilogue's lines arrive while the tile is summed.
      }
    }
  }

  void prefetchOperand(const Access& operand) {
    constexpr int64_t iterationsAhead = 8;
    int64_t loop = schedule.serialOrder.back();
    bool hasOuterLoop = schedule.serialOrder.size() > 1;
    // A very large operand comes from main memory, which has several times the latency.
    bool isUncached = operand.buffer.getType().getNumElements() > 64 * l2Elements;
    auto addPrefetch = [&](int64_t along, int64_t distance) {
      schedule.iterationPrefetches.push_back({operand.op, along, distance});
    };
    if (std::abs(operand.getStride(loop).value_or(0)) < 32) {
      // Dot products with rows that lie in panels take only a little from each panel.
      if (isUncached && loop == schedule.vectorLoop && hasOuterLoop &&
          !schedule.parallelOrder.empty())
        addPrefetch(schedule.parallelOrder.back(),
                    2 * schedule.tile[schedule.parallelOrder.back()]);
    } else if (info.extents[loop] >= 4 * iterationsAhead) {
      addPrefetch(loop, isUncached && info.extents[loop] >= 64 * iterationsAhead
                            ? 4 * iterationsAhead
                            : iterationsAhead);
    } else if (info.extents[loop] >= minInnerTripCount && hasOuterLoop) {
      addPrefetch(schedule.serialOrder.end()[-2], 1);
    }
  }

  //===- Tasks -------------------------------------------------------------------------------===//

  int64_t countTiles(int64_t loop) const {
    return divideCeilSigned(info.extents[loop], schedule.tile[loop]);
  }

  int64_t getTaskBytes(ArrayRef<int64_t> counts, bool operandsOnly = false) const {
    SmallVector<int64_t> box = info.extents;
    for (auto [extent, count] : zip(box, counts)) extent = divideCeilSigned(extent, count);
    int64_t elements = 0;
    for (const Access& access : info.accesses)
      if (!operandsOnly || is_contained(info.matmulOperands, &access))
        elements += info.getFootprint(access, box);
    return 4 * elements;
  }

  double estimateTotalCycles() const {
    double cycles = static_cast<double>(getTaskBytes({})) / bytesPerCycle;
    RegisterTile registerCounts =
        map_to_vector(seq(info.getNumLoops()), [&](int64_t loop) { return countRegisters(loop); });
    for (Operation& op : info.getBody())
      cycles += std::max(estimateCycles(&op), isa<StoreOp>(op) ? 1.0 : 0.0) *
                static_cast<double>(countCopies(registerCounts, info.getLoops(&op)));
    return cycles;
  }

  /// The outermost loop of the largest buffer. If every kernel partitions it first, each part of
  /// that buffer stays in one core's cache.
  std::optional<int64_t> findOwnerLoop(const KernelUsage& usage) const {
    std::optional<int64_t> owner;
    std::tuple<int64_t, bool, int64_t> maxRank;
    for (const Access& access : info.accesses) {
      if (is_contained(usage.sharedArguments, cast<BlockArgument>(access.buffer).getArgNumber()))
        continue;
      for (int64_t loop : schedule.parallelOrder) {
        std::tuple rank(info.getFootprint(access, info.extents), access.isStore(),
                        std::abs(access.getStride(loop).value_or(0)));
        if (countTiles(loop) > 1 && std::get<2>(rank) > 0 && rank > maxRank)
          std::tie(maxRank, owner) = std::tie(rank, loop);
      }
    }
    return owner;
  }

  void partitionIntoTasks(std::optional<int64_t> owner, int64_t threadCount) {
    // The count doubles, so it ends above half of the target.
    double targetTaskCount = std::min<double>(estimateTotalCycles() / minTaskCycles,
                                              static_cast<double>(2 * threadCount - 1));
    SmallVector<int64_t> counts(info.getNumLoops(), 1);
    llvm::SmallSetVector<int64_t, 4> order;
    auto doubleCount = [&](int64_t loop) {
      SmallVector<int64_t> finer = counts;
      finer[loop] = std::min(2 * counts[loop], countTiles(loop));
      return finer;
    };
    while (2.0 * static_cast<double>(countCopies(counts, info.parallel)) <= targetTaskCount ||
           getTaskBytes(counts, /*operandsOnly=*/true) > l2ResidentBytes) {
      std::optional<int64_t> next = order.empty() ? owner : std::nullopt;
      if (!next) {
        for (int64_t loop : schedule.parallelOrder) {
          if (counts[loop] == countTiles(loop)) continue;
          // A matmul is split where that shrinks its operands most, other nests from the outside.
          if (!next ||
              getTaskBytes(doubleCount(loop), true) < getTaskBytes(doubleCount(*next), true))
            next = loop;
        }
      }
      if (!next) break;
      // Beyond the tasks that threads need, a split must shrink the working set.
      if (2.0 * static_cast<double>(countCopies(counts, info.parallel)) > targetTaskCount &&
          5 * getTaskBytes(doubleCount(*next), true) > 4 * getTaskBytes(counts, true))
        break;
      counts = doubleCount(*next);
      order.insert(*next);
    }
    for (int64_t loop : order) schedule.partitions.push_back({loop, counts[loop]});
  }

  const NestInfo& info;
  RegisterFile registers;
  Schedule schedule;
  /// Other loops' run-time trip counts depend on these, so they are outermost and not tiled.
  LoopSet pinnedLoops = 0;
  LoopSet boundedLoops = 0;
  double bodyCycles = 0;
  double serialCycles = 0;
};

}  // namespace

int64_t Schedule::countTasks() const {
  int64_t count = 1;
  for (const Partition& partition : partitions) count *= partition.count;
  return count;
}

Schedule createSchedule(NestOp nest, RegisterFile registers, const KernelUsage& usage) {
  if (!nest.getSliced()) return Scheduler(NestInfo(nest), registers).run(usage, maxBusyThreads);
  // A slice is scheduled as if it were the whole.
  auto loop = static_cast<int64_t>(*nest.getSliced());
  SmallVector<int64_t> extents(nest.getParallel());
  int64_t slices = std::exchange(extents[loop], 1);
  nest.setParallel(extents);
  Schedule schedule =
      Scheduler(NestInfo(nest), registers).run(usage, divideCeilSigned(maxBusyThreads, slices));
  schedule.partitions.insert(schedule.partitions.begin(), {loop, extents[loop] = slices});
  nest.setParallel(extents);
  return schedule;
}

}  // namespace onnxc::cpu
