// Maps and reductions. Neighbouring threads take neighbouring memory, in vectors where alignment
// allows, and a group of threads combines its partial results in one fixed order.
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include "codegen/ReductionStages.h"
#include "codegen/cuda/CudaCostModel.h"
#include "codegen/cuda/Emitter.h"
#include "dialects/kernel/Combine.h"
#include "dialects/kernel/OpCost.h"
#include "dialects/kernel/VectorLoop.h"

using namespace onnxc::kernel;
using llvm::divideCeilSigned;

namespace onnxc::cuda {
namespace {

class ReductionEmitter : public Emitter {
 public:
  explicit ReductionEmitter(const NestInfo& info) : Emitter(info), stages(info) {
    LoopSet pointLoops = info.parallel;
    if (auto loops = NestOp(info.nest).getBlockLoops()) {
      blockLoops = {info, *loops};
      for (int64_t loop : *loops) pointLoops &= ~getLoopBit(loop);
    }
    auto accesses = llvm::to_vector_of<const Access*>(make_pointer_range(info.accesses));
    points = {info, pointLoops, accesses};
    elements = {info, info.serial, accesses};
    std::optional<int64_t> contiguous = chooseVectorLoop(info, sectorElements);
    if (!((pointLoops | info.serial) & getLoopBit(contiguous.value_or(0)))) contiguous.reset();
    if (contiguous) {
      points.moveInnermost(*contiguous);
      elements.moveInnermost(*contiguous);
      isContiguousSerial = info.isSerial(*contiguous);
    }

    double minCycles = std::numeric_limits<double>::infinity();
    for (int64_t lanes : {8, 4, 1}) {
      if (lanes > 1 && !(contiguous && allowsVectors(*contiguous, lanes))) continue;
      for (int64_t size = 1; size <= blockThreads; size *= 2) {
        Mapping candidate = createMapping(lanes, size);
        if (double cycles = estimateCycles(candidate); cycles < minCycles)
          std::tie(minCycles, mapping) = std::pair(cycles, candidate);
        if (candidate.tripCount == 1) break;
      }
    }
    setVectorLoop(contiguous.value_or(0), mapping.lanes);
  }

  int64_t getBlockCount() const override {
    return blockLoops ? blockLoops->count : mapping.roundCount;
  }
  std::optional<Index> locateBlock() const override {
    return blockLoops ? std::optional(blockLoops->flatten(info)) : std::nullopt;
  }
  int64_t getMinBlocksPerSm() const override {
    return countLiveValues(mapping.lanes) <= maxPreloadedValues ? 2 : 1;
  }

 private:
  /// A thread has about this many loaded values in flight.
  static constexpr int64_t maxPreloadedValues = 64;

  struct Mapping {
    int64_t lanes;
    int64_t groupSize;    ///< The threads that share a point.
    int64_t tripCount;    ///< Of each of them through the serial loops,
    int64_t unrollCount;  ///< of which this many load at once.
    int64_t roundCount;   ///< A block for each, unless the nest has block loops.
  };

  bool allowsVectors(int64_t loop, int64_t lanes) const {
    bool hasBf16 = any_of(info.accesses, [&](const Access& access) {
      return access.getElementBytes() == 2 && (access.loops & getLoopBit(loop));
    });
    return (lanes <= 4 || hasBf16) && info.extents[loop] % lanes == 0 &&
           all_of(info.accesses, [&](const Access& access) {
             return !(access.loops & getLoopBit(loop)) ||
                    isAlignedVector(info, access, loop, lanes);
           });
  }

  /// The loaded values of one point or trip.
  int64_t countLiveValues(int64_t lanes) const {
    return lanes * count_if(info.accesses, [&](const Access& access) {
             return !access.isStore() &&
                    (access.loops & (info.serial ? info.serial : info.parallel));
           });
  }

  Mapping createMapping(int64_t lanes, int64_t groupSize) const {
    int64_t tripCount =
        divideCeilSigned(elements.count / (isContiguousSerial ? lanes : 1), groupSize);
    int64_t maxUnroll =
        std::clamp<int64_t>(maxPreloadedValues / std::max(countLiveValues(lanes), lanes), 1, 8);
    return {lanes, groupSize, tripCount,
            divideCeilSigned(tripCount, divideCeilSigned(tripCount, maxUnroll)),
            divideCeilSigned(points.count / (isContiguousSerial ? 1 : lanes),
                             blockThreads / groupSize)};
  }

  double estimateCycles(const Mapping& candidate) const {
    constexpr double indexInstructions = 8, shuffleCycles = 30, barrierCycles = 120;
    constexpr int64_t residentBlocks = 4, sectorBytes = 32, lineBytes = 128;
    auto [lanes, groupSize, tripCount, unrollCount, roundCount] = candidate;
    LoopSet all = info.parallel | info.serial;
    double bytesPerElement = 0, instructionsPerElement = 0, accessCount = 0;
    int64_t elementBytes = sizeof(float);
    for (const Access& access : info.accesses) {
      if (access.loops != all) continue;
      bytesPerElement += static_cast<double>(access.getElementBytes());
      elementBytes = std::min(elementBytes, access.getElementBytes());
      ++accessCount;
    }
    for (Operation& op : info.getBody())
      if (info.getLoops(&op) == all) instructionsPerElement += 2 * kernel::estimateCycles(&op);

    int64_t runBytes =
        lanes * elementBytes * (isContiguousSerial ? groupSize : blockThreads / groupSize);
    bool isWholeRow = isContiguousSerial ? tripCount == 1 : roundCount == 1;
    double waste =
        isWholeRow || runBytes >= lineBytes
            ? 1
            : 1.2 * std::max(1.0, static_cast<double>(sectorBytes) / static_cast<double>(runBytes));
    int64_t blockCount = blockLoops ? blockLoops->count : roundCount;
    auto blockRounds = static_cast<double>(blockLoops ? roundCount : 1);
    auto trips = static_cast<double>(tripCount), laneCount = static_cast<double>(lanes);
    auto passCount = static_cast<double>(std::max<size_t>(stages.passes.size(), 1));
    double shuffleCount = std::log2(groupSize) * static_cast<double>(info.reductions.size()) *
                          (isContiguousSerial ? 1 : laneCount);
    double memoryCycles =
        blockThreads * trips * laneCount * bytesPerElement * waste / busyBytesPerCycle;
    // A multiprocessor issues an instruction for half of a block's warps in each cycle.
    double issueCycles = 2 * (trips * (laneCount * instructionsPerElement +
                                       passCount * (accessCount + indexInstructions)) +
                              4 * shuffleCount + 4 * indexInstructions);
    double loadRounds = tripCount == unrollCount
                            ? 1
                            : passCount * std::ceil(trips / static_cast<double>(unrollCount));
    double latencyCycles = loadRounds * l2LatencyCycles +
                           passCount * std::log2(groupSize) * shuffleCycles +
                           (spansWarps(groupSize) ? passCount * barrierCycles : 0);
    double busyCycles =
        std::max(memoryCycles, issueCycles) + 0.3 * std::min(memoryCycles, issueCycles);
    return blockRounds *
           (static_cast<double>(divideCeilSigned(blockCount, smCount)) * busyCycles +
            static_cast<double>(divideCeilSigned(blockCount, residentBlocks * smCount)) *
                latencyCycles);
  }

  bool spansWarps(int64_t groupSize) const {
    return groupSize > (isContiguousSerial ? warpThreads : 1);
  }

  void emitBlock(Thread& thread, const Index& block, Value mayStore) const override {
    if (!blockLoops) return emitRound(thread, block, mayStore);
    thread.seek(*blockLoops, block);
    thread.repeat(mapping.roundCount, {}, [&](Thread& at, const Index& round, ValueRange) {
      emitRound(at, round, mayStore);
      return Values();
    });
  }

  /// A thread's position in one trip through the serial loops.
  struct Trip {
    Thread thread;
    Value isValid;
  };

  void emitRound(Thread& thread, const Index& round, Value mayStore) const {
    int64_t groupCount = blockThreads / mapping.groupSize;
    auto [slow, fast] =
        thread.divide(thread.threadIndex, isContiguousSerial ? mapping.groupSize : groupCount);
    auto [group, member] = isContiguousSerial ? std::pair(slow, fast) : std::pair(fast, slow);
    Value isValid = thread.conjoin(mayStore, thread.seek(points, round * groupCount + group,
                                                         isContiguousSerial ? 1 : mapping.lanes));
    // Loads that no serial loop moves stay out of those loops, and overlap the first pass's.
    for (const Access& access : info.accesses)
      if (!access.isStore() && !(access.loops & info.serial) && access.getSymbols().empty() &&
          (!info.serial || countInvariantValues() <= maxPreloadedValues / 2 || !access.loops))
        if (countLiveValues(mapping.lanes) <= maxPreloadedValues) thread.preload(access.op);

    auto createTrips = [&](Thread& at, const Index& batch) {
      std::vector<Trip> trips;
      for (int64_t offset : seq(mapping.unrollCount)) {
        Thread trip = at;
        Value isElement =
            trip.seek(elements, (batch * mapping.unrollCount + offset) * mapping.groupSize + member,
                      isContiguousSerial ? mapping.lanes : 1);
        trips.push_back({trip, isElement});
      }
      return trips;
    };
    // A short row stays in registers from one pass to the next.
    int64_t batchCount = divideCeilSigned(mapping.tripCount, mapping.unrollCount);
    std::vector<Trip> residentTrips;
    if (batchCount == 1 && !stages.passes.empty()) {
      residentTrips = createTrips(thread, 0);
      for (const ReductionStage& stage : stages.passes) preloadTrips(residentTrips, stage);
    }
    for (const ReductionStage& stage : stages.passes) {
      Values sums = map_to_vector(stage.reductions,
                                  [&](ReduceOp op) { return thread.createAccumulator(op); });
      if (batchCount == 1)
        sums = runTrips(residentTrips, stage, sums, isValid);
      else
        sums = thread.repeat(batchCount, sums, [&](Thread& at, const Index& batch, ValueRange in) {
          std::vector<Trip> trips = createTrips(at, batch);
          preloadTrips(trips, stage);
          return runTrips(trips, stage, in, isValid);
        });
      for (auto [reduction, total] :
           zip(stage.reductions, combineGroup(thread, stage.reductions, sums))) {
        Value result = ReduceOp(reduction).getResult();
        thread.setValue(result, total);
        for (Trip& trip : residentTrips) trip.thread.setValue(result, total);
      }
    }

    if (stages.finalStores.empty()) return;
    // The other members may still be reading what the first is about to overwrite.
    if (mapping.groupSize > 1 && !stages.passes.empty() && stages.passes.back().reductions.empty())
      thread.kernel.synchronizeBlock();
    thread.storeIf(thread.conjoin(isValid, thread.isLess(member, 1)), stages.finalStores);
  }

  int64_t countInvariantValues() const {
    return (isContiguousSerial ? 1 : mapping.lanes) *
           count_if(info.accesses, [&](const Access& access) {
             return !access.isStore() && access.loops && !(access.loops & info.serial);
           });
  }

  void preloadTrips(std::vector<Trip>& trips, const ReductionStage& stage) const {
    if (countLiveValues(mapping.lanes) > maxPreloadedValues) return;
    for (Trip& trip : trips) {
      for (ReduceOp reduction : stage.reductions) trip.thread.preload(reduction);
      for (StoreOp store : stage.stores) trip.thread.preload(store);
    }
  }

  static Values runTrips(std::vector<Trip>& trips, const ReductionStage& stage,
                         ValueRange partialSums, Value isValidPoint) {
    Values sums(partialSums);
    for (auto& [thread, isElement] : trips) {
      for (auto [reduction, sum] : zip(stage.reductions, sums))
        sum = thread.kernel.create<arith::SelectOp>(
            isElement, thread.accumulate(reduction, thread.origin, sum), sum);
      thread.storeIf(thread.conjoin(isValidPoint, isElement), stage.stores);
    }
    return sums;
  }

  /// Gives every member of a group the combination of all members' partial results.
  Values combineGroup(Thread& thread, ArrayRef<ReduceOp> reductions, Values sums) const {
    KernelBuilder& kernel = thread.kernel;
    bool isVector = mapping.lanes > 1 && !isContiguousSerial;
    SmallVector<std::pair<Combiner, Value>> scalars;
    for (auto [reduction, sum] : zip(reductions, sums)) {
      ReduceOp op = reduction;
      if (mapping.lanes > 1 && isContiguousSerial) sum = thread.reduceLanes(op, sum);
      for (int64_t lane : seq(isVector ? mapping.lanes : 1))
        scalars.emplace_back(op.getCombiner(),
                             isVector ? kernel.create<vector::ExtractOp>(sum, lane) : sum);
    }
    // Members lie `distance` threads apart, within a span of `end` threads.
    int64_t distance = isContiguousSerial ? 1 : blockThreads / mapping.groupSize;
    int64_t end = distance * mapping.groupSize;
    for (; distance < std::min(end, warpThreads); distance *= 2)
      for (auto& [combiner, value] : scalars)
        value = combineValues(kernel.builder, combiner, value, kernel.shuffleXor(value, distance));
    constexpr size_t maxExchangedValues = 16;
    for (size_t first = 0; distance < end && first < scalars.size(); first += maxExchangedValues)
      combineWarps(thread,
                   MutableArrayRef(scalars).drop_front(first).take_front(maxExchangedValues),
                   distance, end);

    auto values = to_vector(make_second_range(scalars));
    if (!isVector) return values;
    for (auto [index, sum] : enumerate(sums))
      sum = kernel.create<vector::FromElementsOp>(
          sum.getType(), ArrayRef(values).slice(index * mapping.lanes, mapping.lanes));
    return sums;
  }

  static void combineWarps(Thread& thread, MutableArrayRef<std::pair<Combiner, Value>> scalars,
                           int64_t distance, int64_t end) {
    KernelBuilder& kernel = thread.kernel;
    constexpr int64_t sliceBytes = blockThreads * sizeof(int64_t);
    kernel.reserveShared(std::ssize(scalars) * sliceBytes);
    auto getCell = [&](size_t index, const Index& owner) {
      int64_t cellBytes = scalars[index].second.getType().isInteger(64) ? 8 : 4;
      return thread.getSharedAddress(owner * cellBytes + static_cast<int64_t>(index) * sliceBytes);
    };
    for (auto [index, scalar] : enumerate(scalars))
      kernel.store(scalar.second, getCell(index, thread.threadIndex));
    kernel.synchronizeBlock();
    Index first = thread.threadIndex / end * end + thread.threadIndex % distance;
    for (auto [index, scalar] : enumerate(scalars)) {
      auto& [combiner, total] = scalar;
      for (int64_t other = 0; other < end; other += distance) {
        Value part = kernel.load(total.getType(), getCell(index, first + other));
        total = other == 0 ? part : combineValues(kernel.builder, combiner, total, part);
      }
    }
    kernel.synchronizeBlock();
  }

  ReductionStages stages;
  std::optional<LoopGroup> blockLoops;
  LoopGroup points, elements;
  bool isContiguousSerial = false;
  Mapping mapping{};
};

}  // namespace

std::unique_ptr<Emitter> createReductionEmitter(const NestInfo& info) {
  return std::make_unique<ReductionEmitter>(info);
}

}  // namespace onnxc::cuda
