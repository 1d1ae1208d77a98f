// Estimates a nest's cycles with each loop vectorized, and chooses the cheapest.
#include "dialects/kernel/VectorLoop.h"

#include "dialects/kernel/OpCost.h"

namespace onnxc::kernel {
namespace {

constexpr double vectorAccessCycles = 0.5;
constexpr double laneAccessCycles = 1.5;  // A strided access moves one element at a time.
constexpr double transposedLaneCycles = 0.6;
constexpr double horizontalReduceCycles = 6;  // To reduce one vector to a scalar.
constexpr double sharedSerialLoopPenalty = 0.15, poorReusePenalty = 0.3;  // For each multiply-add.
constexpr double minImprovement = 0.97;  // A near tie keeps the graph's own loop order.

/// Extra cycles for each multiply-add of a contraction, unless `loop` is over the result's columns.
double getContractionPenalty(const NestInfo& info, int64_t loop, bool decidesResultLayout) {
  LoopSet first = info.matmulOperands[0]->loops;
  LoopSet second = info.matmulOperands[1]->loops;
  // With no operand to broadcast, a tile reuses less of what it loads.
  if (first & second & getLoopBit(loop))
    return info.isSerial(loop) ? sharedSerialLoopPenalty : poorReusePenalty;
  if (!decidesResultLayout) return 0;
  // Vectorizing the rows leaves a transposed result, which slows later nests.
  LoopSet last = llvm::bit_floor((first | second) & info.parallel);
  return (first & getLoopBit(loop) ? first & ~second : second & ~first) & last ? 0
                                                                               : poorReusePenalty;
}

std::pair<double, VectorChoice> estimateNestCycles(const NestInfo& info, int64_t loop,
                                                   int64_t lanes, const MemoryModel& memory) {
  auto countVectors = [&](LoopSet loops) {
    double count = static_cast<double>(info.countPoints(loops & ~getLoopBit(loop)));
    return loops & getLoopBit(loop) ? count * llvm::divideCeil(info.extents[loop], lanes) : count;
  };
  LoopSet all = info.parallel | info.serial;

  double cycles = 0;
  for (Operation& op : info.getBody())
    cycles += estimateCycles(&op) * countVectors(info.getLoops(&op));
  if (!info.matmulOperands.empty())
    cycles += countVectors(all) * getContractionPenalty(info, loop, memory.decidesResultLayout);
  if (info.isSerial(loop))
    cycles += horizontalReduceCycles *
              static_cast<double>(info.reductions.size() * info.countPoints(info.parallel));

  VectorChoice choice{loop};
  for (const Access& access : info.accesses) {
    // A contraction's loads overlap with its arithmetic.
    double contiguous = is_contained(info.matmulOperands, &access)
                            ? 0
                            : vectorAccessCycles * countVectors(access.loops);
    if (!(access.loops & getLoopBit(loop)) || memory.isContiguous(access, loop)) {
      cycles += contiguous;
      continue;
    }
    bool transposes = !access.isStore() && info.reductions.empty() &&
                      any_of(seq(info.getNumLoops()), [&](int64_t other) {
                        return info.extents[other] >= lanes && memory.isContiguous(access, other);
                      });
    double strided =
        (transposes ? transposedLaneCycles : laneAccessCycles) *
        static_cast<double>(info.countPoints(access.loops & info.serial ? all : info.parallel));
    auto repack =
        memory.estimateRepackCycles ? memory.estimateRepackCycles(access, loop) : std::nullopt;
    if (repack && *repack + contiguous < strided) {
      strided = *repack + contiguous;
      choice.repacked.push_back(&access);
    }
    cycles += strided;
  }
  return {cycles, choice};
}

}  // namespace

VectorChoice chooseVectorLoop(const NestInfo& info, int64_t lanes, const MemoryModel& memory) {
  VectorChoice best;
  double minCycles = std::numeric_limits<double>::infinity();
  // Innermost loops first, so that they win ties.
  for (bool serial : {false, true}) {
    for (int64_t loop : llvm::reverse(seq(info.getNumLoops()))) {
      if (info.isSerial(loop) != serial || info.extents[loop] == 1 || (serial && info.hasScatter))
        continue;
      auto [cycles, choice] = estimateNestCycles(info, loop, lanes, memory);
      if (cycles >= minImprovement * minCycles) continue;
      minCycles = cycles;
      best = choice;
    }
  }
  return best;
}

std::optional<int64_t> chooseVectorLoop(const NestInfo& info, int64_t lanes) {
  auto isContiguous = [](const Access& access, int64_t loop) {
    return access.getStride(loop) == 1;
  };
  return chooseVectorLoop(info, lanes, {isContiguous}).loop;
}

}  // namespace onnxc::kernel
