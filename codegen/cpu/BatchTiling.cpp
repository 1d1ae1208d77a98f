// `cpu-tile-batch`: nests that pass large buffers to one another, and treat each image or row
// independently, run depth first. One slice of the batch goes through all of them while it is in a
// core's cache, and a buffer that only they use shrinks to one slice for each thread.
#include <deque>

#include "codegen/cpu/CpuCostModel.h"
#include "codegen/cpu/CpuPasses.h"
#include "dialects/kernel/VectorLoop.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {

#define GEN_PASS_DEF_CPUTILEBATCH
#include "codegen/cpu/CpuPasses.h.inc"

namespace {

constexpr int64_t minMatmulRows = 12;  // Per slice, to amortize reading a matmul's weights.
constexpr size_t maxGroupSize = 32;
constexpr int64_t maxSharedTemporaries = 8;
constexpr size_t maxMoveDistance = 8;  // In nests.

/// A stride of two bfloat16 elements is contiguous once `cpu-pair-bf16` has made words of them.
bool isContiguousInWords(const Access& access, int64_t loop) {
  return access.getStride(loop) == 1 ||
         (access.getStride(loop) == 2 && access.getElementBytes() == 2);
}

struct Candidate {
  Candidate(NestOp nest, int64_t lanes)
      : info(nest), vectorLoop(chooseVectorLoop(info, lanes, {isContiguousInWords}).loop) {
    for (const Access& access : info.accesses)
      maxFootprint = std::max(maxFootprint, info.getFootprint(access, info.extents));
  }

  NestInfo info;
  std::optional<int64_t> vectorLoop;
  int64_t maxFootprint = 0;
};

/// The buffers that a set of nests reads and writes.
class AccessSet {
 public:
  void add(const NestInfo& info) {
    for (const Access& access : info.accesses) isWritten[access.buffer] |= access.isStore();
  }
  bool conflictsWith(const Access& access) const {
    auto found = isWritten.find(access.buffer);
    return found != isWritten.end() && (found->second || access.isStore());
  }
  bool conflictsWith(const NestInfo& info) const {
    return any_of(info.accesses, [&](const Access& access) { return conflictsWith(access); });
  }

 private:
  DenseMap<Value, bool> isWritten;
};

class TileGroup {
 public:
  TileGroup(int64_t sliceCount, int64_t lanes) : sliceCount(sliceCount), lanes(lanes) {}

  /// Adds a nest, sliced along the outer part of `loop`, if no slice would then need another's
  /// data.
  bool tryAdd(const Candidate& candidate, int64_t loop) {
    if (!isEfficient(candidate, loop)) return false;
    bool sharesData = members.empty();
    for (const Access& access : candidate.info.accesses) {
      auto* known = uses.find(access.buffer);
      if (known == uses.end()) continue;
      int64_t pitch = getPitch(candidate.info, access, loop).first;
      bool hasSamePitch = pitch > 0 && pitch == known->second.pitch;
      if (!hasSamePitch && accessSet.conflictsWith(access)) return false;
      sharesData |= hasSamePitch;
    }
    if (!sharesData) return false;

    members.push_back({&candidate, loop});
    accessSet.add(candidate.info);
    for (const Access& access : candidate.info.accesses) {
      auto [pitch, isContiguous] = getPitch(candidate.info, access, loop);
      Use& use = uses.try_emplace(access.buffer, Use{pitch}).first->second;
      if (use.pitch != pitch) use.pitch = 0;
      use.isContiguous &= isContiguous;
      use.isReadByAllSlices |= access.indirectLoops || !(access.loops & getLoopBit(loop));
      use.elements[&candidate] += candidate.info.getFootprint(access, candidate.info.extents);
      ++use.accesses;
    }
    return true;
  }

  /// The elements that now stay in the cache, minus those of weights that every slice rereads. A
  /// matmul's arithmetic hides most of the latter, if L2 holds them.
  int64_t estimateSavings() const {
    int64_t saved = 0;
    for (const auto& [buffer, use] : uses) {
      int64_t size = cast<MemRefType>(buffer.getType()).getNumElements();
      for (auto [number, touched] : enumerate(make_second_range(use.elements))) {
        int64_t elements = std::min(touched, size);
        if (use.isReadByAllSlices && 4 * elements > l2Elements)
          saved -= elements * sliceCount / (elements < l2Elements ? 4 : 1);
        if (use.pitch > 0 && size >= l2Elements && (number > 0 || isPrivate(buffer)))
          saved += elements;
      }
    }
    return saved;
  }

  /// The large temporaries that it passes to or from other nests. They are all live at once.
  int64_t countSharedTemporaries() const {
    return count_if(make_first_range(uses), [&](Value buffer) {
      return cast<MemRefType>(buffer.getType()).getNumElements() >= l2Elements &&
             !buffer.getDefiningOp<BufferOp>().getGlobal() && !isPrivate(buffer);
    });
  }

  void createTileOp(Operation* before) const {
    auto tileOp = OpBuilder(before).create<BatchTileOp>(before->getLoc(), sliceCount);
    Block& body = tileOp.getRegion().emplaceBlock();
    auto privateBuffers =
        filter_to_vector(make_first_range(uses), [&](Value buffer) { return isPrivate(buffer); });
    for (auto [candidate, loop] : members) {
      NestOp nest = candidate->info.nest;
      if (int64_t inner = candidate->info.extents[loop] / sliceCount; inner > 1)
        splitLoop(nest, loop, inner);
      nest.setSliced(loop);
      nest->moveBefore(&body, body.end());
      for (const Access& access : NestInfo(nest).accesses)
        if (is_contained(privateBuffers, access.buffer))
          setIndices(access.op, access.indices[0] - Index::makeLoop(loop, sliceCount) *
                                                        uses.find(access.buffer)->second.pitch);
    }
    for (Value buffer : privateBuffers)
      buffer.setType(getPrivateBufferType(uses.find(buffer)->second.pitch,
                                          cast<MemRefType>(buffer.getType()).getElementType()));
  }

  SmallVector<std::pair<const Candidate*, int64_t>> members;
  AccessSet accessSet;

 private:
  struct Use {
    int64_t pitch;  ///< From one slice's elements to the next one's; 0 if slices share elements.
    bool isContiguous = true;
    bool isReadByAllSlices = false;  ///< Unlike columns of padded rows, which have no pitch either.
    int64_t accesses = 0;
    llvm::SmallMapVector<const Candidate*, int64_t, 2> elements;
  };

  bool isEfficient(const Candidate& candidate, int64_t loop) const {
    const NestInfo& info = candidate.info;
    int64_t inner = info.extents[loop] / sliceCount;
    if (info.extents[loop] % sliceCount != 0 ||
        (loop == candidate.vectorLoop && inner % (8 * lanes) != 0))
      return false;
    // Slices must not share the cache lines of a large buffer, as they would in a transposition.
    for (const Access& access : info.accesses)
      if (int64_t pitch = access.getStride(loop).value_or(0) * inner;
          pitch > 0 && pitch < cacheLineElements &&
          info.getFootprint(access, info.extents) == candidate.maxFootprint)
        return false;
    // Small weights stay in the caches of the cores that own them in the forward pass.
    for (const Access& access : info.accesses)
      if (access.isStore() && access.buffer.getDefiningOp<BufferOp>().getGlobal() &&
          access.buffer.getType().getNumElements() <= 4 * l2Elements &&
          !info.matmulOperands.empty())
        return false;
    return all_of(info.matmulOperands, [&](const Access* operand) {
      return (operand->loops & getLoopBit(loop)) ||
             info.countPoints(info.parallel & ~operand->loops) >= minMatmulRows * sliceCount;
    });
  }

  /// The pitch, and whether each slice's elements lie together.
  std::pair<int64_t, bool> getPitch(const NestInfo& info, const Access& access,
                                    int64_t loop) const {
    int64_t inner = info.extents[loop] / sliceCount;
    int64_t pitch = access.getStride(loop).value_or(0) * inner;
    if (pitch <= 0) return {0, false};
    Index first = access.indices[0].substitute([&](const Index::Atom& atom) {
      bool isSliced = atom.kind == Index::Atom::Loop && atom.number == loop;
      return isSliced ? Index::makeLoop(loop, inner) : Index(atom);
    });
    if (first / pitch % sliceCount != Index(0)) return {0, false};
    return {pitch, first / pitch == Index(0)};
  }

  bool isPrivate(Value buffer) const {
    const Use& use = uses.find(buffer)->second;
    return use.pitch > 0 && use.isContiguous && !buffer.getDefiningOp<BufferOp>().getGlobal() &&
           buffer.hasNUses(use.accesses);
  }

  int64_t sliceCount, lanes;
  llvm::MapVector<Value, Use> uses;
};

/// A group, and the interleaved nests that move before it. The other interleaved nests move after
/// it.
struct Plan {
  TileGroup group;
  SmallVector<const Candidate*> hoisted;
};

/// Extends a group with nests from `later`, and returns the prefix that saves most.
Plan growGroup(TileGroup group, ArrayRef<const Candidate*> later) {
  Plan plan{std::move(group)};
  Plan best = plan;
  AccessSet deferred;
  size_t distance = 0;
  for (const Candidate* candidate : later) {
    if (plan.group.members.size() == maxGroupSize || distance++ == maxMoveDistance) break;
    bool mayMove = !deferred.conflictsWith(candidate->info);
    if (mayMove && any_of(seq<int64_t>(llvm::popcount(candidate->info.parallel)),
                          [&](int64_t loop) { return plan.group.tryAdd(*candidate, loop); })) {
      distance = 0;
      if (plan.group.estimateSavings() > best.group.estimateSavings() &&
          plan.group.countSharedTemporaries() <= maxSharedTemporaries)
        best = plan;
    } else if (mayMove && !plan.group.accessSet.conflictsWith(candidate->info)) {
      plan.hoisted.push_back(candidate);
    } else {
      deferred.add(candidate->info);
    }
  }
  return best;
}

std::optional<Plan> findBestPlan(ArrayRef<const Candidate*> candidates, int64_t lanes) {
  const Candidate& first = *candidates.front();
  std::optional<Plan> best;
  for (int64_t sliceCount = maxBatchSlices;
       sliceCount >= minBatchSlices && 4 * first.maxFootprint >= l2Elements; --sliceCount) {
    for (int64_t loop : seq<int64_t>(llvm::popcount(first.info.parallel))) {
      TileGroup group(sliceCount, lanes);
      if (!group.tryAdd(first, loop)) continue;
      Plan plan = growGroup(std::move(group), candidates.drop_front());
      if (plan.group.estimateSavings() >
          (best ? best->group.estimateSavings() * 9 / 8 : l2Elements / 2))
        best = std::move(plan);
    }
  }
  return best;
}

/// Tiles a sequence of consecutive nests.
void tileNests(std::deque<Candidate>& nests, int64_t lanes) {
  auto remaining = llvm::to_vector_of<const Candidate*>(make_pointer_range(nests));
  for (size_t next = 0; next < remaining.size();) {
    std::optional<Plan> plan = findBestPlan(ArrayRef(remaining).drop_front(next), lanes);
    if (!plan) {
      ++next;
      continue;
    }
    NestOp first = remaining[next]->info.nest;
    for (const Candidate* candidate : plan->hoisted) candidate->info.nest->moveBefore(first);
    plan->group.createTileOp(first);
    llvm::erase_if(remaining, [&](const Candidate* candidate) {
      return isa<BatchTileOp>(candidate->info.nest->getParentOp()) ||
             is_contained(plan->hoisted, candidate);
    });
  }
  nests.clear();
}

struct TileBatchPass : impl::CpuTileBatchBase<TileBatchPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>()) {
      std::deque<Candidate> nests;
      // Nests move up, so the buffers that they name go first.
      for (BufferOp buffer : to_vector(program.getOps<BufferOp>()))
        buffer->moveBefore(&program.front(), program.front().begin());
      for (Operation* op : to_vector(make_pointer_range(program.front()))) {
        if (auto nest = dyn_cast<NestOp>(op))
          nests.emplace_back(nest, lanes);
        else if (!isa<BufferOp>(op))
          tileNests(nests, lanes);
      }
    }
  }
};

}  // namespace
}  // namespace onnxc::cpu
