// `cuda-schedule-launches`: a launch costs more than most small nests, so nests share launches in
// two ways. Independent ones run side by side in different blocks (horizontal fusion). A nest whose
// every block needs only what one block of a chain of nests wrote continues that chain.
#include <deque>

#include "codegen/cuda/CudaPasses.h"
#include "codegen/cuda/Emitter.h"
#include "dialects/kernel/OpCost.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {

#define GEN_PASS_DEF_CUDASCHEDULELAUNCHES
#include "codegen/cuda/CudaPasses.h.inc"

namespace {

constexpr size_t maxAdvance = 3;  // An early start lengthens the lifetimes of what a nest writes.
constexpr size_t maxAccesses = 256;  // A launch's buffers are its parameters.
/// What one block of a chain gets through in less time than another launch would take.
constexpr int64_t maxBlockBytes = 128 << 10, maxBlockPoints = 32 << 10;
constexpr double maxLoneBlockCycles = 24 << 10;
/// Beyond these a nest fills the GPU, and its occupancy matters more than a launch.
constexpr int64_t largeBytes = 16 << 20, largePoints = int64_t{1} << 30;

/// A conditional store must follow the plain store of its buffer, but no other conditional one.
bool isConditional(const Access& access) {
  return access.isStore() && cast<StoreOp>(access.op).getCondition();
}

struct Node {
  Node(NestOp nest, Precision precision) : nest(nest), precision(precision) { analyze(); }

  /// After any change to the nest.
  void analyze() {
    info = std::make_unique<NestInfo>(nest);
    emitter = createEmitter(*info, precision);
    bytes = 0;
    for (const Access& access : info->accesses)
      bytes += info->getFootprint(access, info->extents) * access.getElementBytes();
  }

  int64_t countPoints() const { return info->countPoints(info->parallel | info->serial); }
  bool isLarge() const { return bytes > largeBytes || (isTiled() && countPoints() > largePoints); }
  bool isTiled() const { return !emitter->getTiledOperands().empty(); }
  /// A launch has the occupancy of its most demanding nest.
  int getDemand() const { return emitter->getMinBlocksPerSm() == 1 ? 2 : isTiled() ? 1 : 0; }
  bool fitsBlocks(int64_t count) const {
    return !info->hasScatter && info->contractions.empty() && bytes <= count * maxBlockBytes &&
           countPoints() <= count * maxBlockPoints;
  }
  bool fitsOneBlock() const {
    double cycles = 0;
    for (Operation& op : info->getBody())
      cycles += estimateCycles(&op) * static_cast<double>(info->countPoints(info->getLoops(&op)));
    return emitter->getBlockCount() == 1 || (fitsBlocks(1) && cycles <= maxLoneBlockCycles);
  }

  /// Plain stores of two nests to one buffer fill different pieces of it, in any order.
  bool conflicts(const Access& own, const Access& earlier) const {
    return own.buffer == earlier.buffer &&
           (own.isStore() != earlier.isStore() || (own.isStore() && info->hasScatter) ||
            isConditional(own) != isConditional(earlier));
  }
  bool dependsOn(const Node& earlier) const {
    return any_of(info->accesses, [&](const Access& own) {
      return any_of(earlier.info->accesses,
                    [&](const Access& other) { return conflicts(own, other); });
    });
  }

  NestOp nest;
  Precision precision;
  std::unique_ptr<NestInfo> info;
  std::unique_ptr<Emitter> emitter;
  int64_t bytes = 0;
  size_t pathLength = 0;  ///< Of the longest chain of dependent nests through it.
};

/// Numbers nests so that each comes after those that it conflicts with.
class Levels {
 public:
  size_t findEarliest(const Node& node) const {
    size_t level = 0;
    for (const Access& access : node.info->accesses) {
      if (access.isStore()) level = std::max(level, afterReads.lookup(access.buffer));
      if (!access.isStore() || node.info->hasScatter)
        level = std::max(level, afterWrites.lookup(access.buffer));
      if (isConditional(access)) level = std::max(level, afterPlainWrites.lookup(access.buffer));
    }
    return level;
  }

  size_t assign(const Node& node, size_t level) {
    for (const Access& access : node.info->accesses) {
      auto raise = [&](size_t& after) { after = std::max(after, level + 1); };
      raise((access.isStore() ? afterWrites : afterReads)[access.buffer]);
      if (access.isStore() && !isConditional(access)) raise(afterPlainWrites[access.buffer]);
    }
    return level;
  }

 private:
  DenseMap<Value, size_t> afterReads, afterWrites, afterPlainWrites;
};

/// The block of `writer` whose `store` writes the element at `address`, if any does.
std::optional<Index> locateWriter(const Node& writer, const Access& store, const Index& address) {
  std::optional<Index> block = writer.emitter->locateBlock();
  auto terms = to_vector(store.indices[0].getTerms());
  if (!block || (block->getLoops() & ~store.loops) || any_of(terms, [](const Index::Term& term) {
        return term.atom.kind != Index::Atom::Loop || term.coefficient < 0;
      }))
    return std::nullopt;
  llvm::sort(terms, [](const auto& a, const auto& b) { return a.coefficient > b.coefficient; });
  Indices loops(writer.info->getNumLoops());
  Index offset = address - store.indices[0].getConstant();
  int64_t span = store.indices[0].getMax() - store.indices[0].getConstant();
  for (const auto& [atom, stride] : terms) {
    if ((span -= stride * atom.max) >= stride) return std::nullopt;
    loops[atom.number] = offset / stride;
    offset = offset % stride;
  }
  return block->substitute([&](const Index::Atom& atom) { return loops[atom.number]; });
}

/// Nests that run in order in the same blocks.
struct Chain : SmallVector<Node*, 1> {
  int64_t getBlockCount() const { return front()->emitter->getBlockCount(); }

  /// The blocks that wrote what this op of `reader` loads. An entry is absent where that is
  /// unknown.
  SmallVector<std::optional<Index>> locateWriters(Operation* op) const {
    SmallVector<std::optional<Index>> blocks;
    auto load = dyn_cast<LoadOp>(op);
    for (const Node* writer : *this)
      for (const Access& store : writer->info->accesses)
        if (load && store.isStore() && store.buffer == load.getBuffer())
          blocks.push_back(load.getSymbols().empty()
                               ? locateWriter(*writer, store, getIndices(op)[0])
                               : std::nullopt);
    return blocks;
  }

  /// The parallel loops of `reader` that count this chain's blocks, after splitting some.
  std::optional<SmallVector<int64_t>> findBlockLoops(NestOp reader) const {
    splitAtDivisions(reader, [&](Operation* op) {
      return map_to_vector<4>(locateWriters(op),
                              [](const auto& block) { return block.value_or(0); });
    });
    SmallVector<std::optional<Index>> blocks;
    for (Operation& op : *reader.getBody()) blocks.append(locateWriters(&op));
    if (blocks.empty() || !llvm::all_equal(blocks)) return std::nullopt;
    Index block = blocks[0].value_or(-1);
    auto terms = to_vector(block.getTerms());
    llvm::sort(terms, [](const auto& a, const auto& b) { return a.coefficient > b.coefficient; });
    SmallVector<int64_t> loops;
    for (const auto& [atom, factor] : terms) {
      if (atom.kind != Index::Atom::Loop || atom.number >= std::ssize(reader.getParallel()))
        return std::nullopt;
      loops.push_back(atom.number);
    }
    NestInfo info(reader);
    LoopGroup group(info, loops);
    if (group.count != getBlockCount() || group.flatten(info) != block) return std::nullopt;
    return loops;
  }
};

struct Launch {
  bool accepts(const Node& node) const {
    return accessCount + node.info->accesses.size() <= maxAccesses &&
           all_of(chains, [&](const Chain& chain) {
             const Node& other = *chain.front();
             return !(node.isLarge() && other.getDemand() > node.getDemand()) &&
                    !(other.isLarge() && node.getDemand() > other.getDemand());
           });
  }

  /// Appends the nest to the chains of this launch that it depends on, if it can.
  bool tryContinue(Node& node, bool isCritical) {
    if (accessCount + node.info->accesses.size() > maxAccesses) return false;
    auto isIndependent = [&](const Chain& chain) {
      return none_of(chain, [&](const Node* other) { return node.dependsOn(*other); });
    };
    auto* first = std::stable_partition(chains.begin(), chains.end(), isIndependent);
    MutableArrayRef<Chain> producers(first, chains.end());
    if (producers.empty()) return false;
    if (isCritical && node.fitsOneBlock() && all_of(producers, [](const Chain& chain) {
          return all_of(chain, [](const Node* other) { return other->fitsOneBlock(); });
        })) {
      for (const Chain& other : producers.drop_front()) first->append(other);
      chains.erase(first + 1, chains.end());
      first->push_back(&node);
      for (Node* member : *first) {
        member->nest.setBlockLoopsAttr(member->isTiled() && member->emitter->getBlockCount() == 1
                                           ? nullptr
                                           : DenseI64ArrayAttr::get(node.nest.getContext(), {}));
        member->analyze();
      }
    } else if (producers.size() > 1 || !tryContinueBlocks(*first, node)) {
      return false;
    }
    accessCount += node.info->accesses.size();
    return true;
  }

  static bool tryContinueBlocks(Chain& chain, Node& node) {
    bool overwritesInput = any_of(chain, [&](const Node* other) {
      return any_of(node.info->accesses, [&](const Access& own) {
        return own.isStore() && any_of(other->info->accesses, [&](const Access& earlier) {
                 return node.conflicts(own, earlier);
               });
      });
    });
    if (overwritesInput || chain.getBlockCount() == 1 || !chain.front()->isTiled() ||
        node.isTiled() || !node.fitsBlocks(chain.getBlockCount()))
      return false;
    std::optional<SmallVector<int64_t>> loops = chain.findBlockLoops(node.nest);
    if (loops) {
      node.nest.setBlockLoops(ArrayRef(*loops));
      chain.push_back(&node);
    } else {
      mergeLoops(node.nest);
    }
    node.analyze();
    return loops.has_value();
  }

  SmallVector<Chain> chains;
  size_t accessCount = 0;
};

/// Returns the length of the critical path.
size_t measurePaths(std::deque<Node>& nodes) {
  Levels forward, backward;
  size_t longest = 0;
  for (Node& node : nodes) node.pathLength = forward.assign(node, forward.findEarliest(node));
  for (Node& node : llvm::reverse(nodes))
    longest =
        std::max(longest, node.pathLength += backward.assign(node, backward.findEarliest(node)));
  return longest;
}

/// Reorders the nests in [begin, end).
void scheduleNests(Block::iterator begin, Operation* end, Precision precision) {
  std::deque<Node> nodes;
  for (Operation& op : llvm::make_range(begin, end->getIterator()))
    if (auto nest = dyn_cast<NestOp>(op)) nodes.emplace_back(nest, precision);
  size_t criticalLength = measurePaths(nodes);

  std::vector<Launch> launches;
  Levels levels;
  for (Node& node : nodes) {
    size_t earliest = levels.findEarliest(node);
    size_t index = std::max(earliest, launches.size() - std::min(launches.size(), maxAdvance));
    // A lone block runs its nests one after another, so it takes only those that others wait for.
    if (earliest > 0 && index == earliest &&
        launches[earliest - 1].tryContinue(node, node.pathLength == criticalLength)) {
      levels.assign(node, earliest - 1);
      continue;
    }
    while (index < launches.size() && !launches[index].accepts(node)) ++index;
    if (index == launches.size()) launches.emplace_back();
    launches[index].chains.emplace_back().push_back(&node);
    launches[index].accessCount += node.info->accesses.size();
    levels.assign(node, index);
  }

  for (Launch& launch : launches) {
    // Blocks start in order, so the slowest go first.
    llvm::stable_sort(launch.chains, [](const Chain& a, const Chain& b) {
      return a.front()->countPoints() / a.getBlockCount() >
             b.front()->countPoints() / b.getBlockCount();
    });
    for (Chain& chain : launch.chains)
      for (Node* node : chain) {
        node->nest.setOverlaps(node != launch.chains.front().front());
        node->nest.setContinues(node != chain.front());
        node->nest->moveBefore(end);
      }
  }
}

struct ScheduleLaunchesPass : impl::CudaScheduleLaunchesBase<ScheduleLaunchesPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>()) {
      Block::iterator begin = program.front().begin();
      for (CallOp call : to_vector(program.getOps<CallOp>()))
        scheduleNests(std::exchange(begin, std::next(call->getIterator())), call, precision);
      scheduleNests(begin, program.front().getTerminator(), precision);
    }
  }
};

}  // namespace
}  // namespace onnxc::cuda
