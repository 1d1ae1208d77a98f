// Fusion: a value joins a group if each of its elements needs just one point of the group's loops.
#include "compiler/fusion/FusionGroups.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

#include "compiler/fusion/ExpandContractions.h"
#include "compiler/fusion/Materialization.h"

using onnxc::kernel::Index;
using onnxc::kernel::Indices;
using onnxc::layer::getShape;

namespace onnxc {
namespace {

constexpr int64_t maxRevisitedRowLength = 1 << 16;  // A longer row leaves the cache between passes.
constexpr size_t maxKernelBuffers = 400;  // Buffers are kernel parameters, and CUDA allows 512.
constexpr size_t maxJoinDistance = 8;     // In groups.

/// The items at `axes`, and the others.
template <typename Range>
auto partitionByAxes(const Range& items, ArrayRef<int64_t> axes) {
  SmallVector<std::remove_cvref_t<decltype(items[0])>, 4> selected;
  auto others = selected;
  for (auto [axis, item] : enumerate(items))
    (is_contained(axes, static_cast<int64_t>(axis)) ? selected : others).push_back(item);
  return std::pair(selected, others);
}

/// The inverse of `partitionByAxes`.
Indices mergeByAxes(const Indices& selected, const Indices& others, ArrayRef<int64_t> axes) {
  Indices all;
  const auto* nextSelected = selected.begin();
  const auto* nextOther = others.begin();
  for (int64_t axis = 0; std::cmp_less(axis, selected.size() + others.size()); ++axis)
    all.push_back(is_contained(axes, axis) ? *nextSelected++ : *nextOther++);
  return all;
}

kernel::LoopSet getLoops(const Indices& indices) {
  kernel::LoopSet loops = 0;
  for (const Index& index : indices) loops |= index.getLoops();
  return loops;
}

Indices getSerialLoops(const FusionGroup& group) {
  return kernel::makeLoopIndices(group.serial, static_cast<int64_t>(group.parallel.size()));
}

layer::ReduceOp getReduction(const GroupMember& member) {
  return member.destination ? nullptr : member.value.getDefiningOp<layer::ReduceOp>();
}

}  // namespace

/// Finds the element of an expression that one point of a group's loops can compute.
class FusionGroups::Alignment {
 public:
  struct Result {
    bool isPossible = true;
    std::optional<Indices> indices;  ///< Absent if the expression reads nothing of the group's.
  };

  Alignment(const FusionGroups& groups, const FusionGroup& group) : groups(groups), group(group) {}

  Result alignOperand(Value value) {
    if (groups.stored.contains(value)) {
      auto found = groups.definitions.find(value);
      if (found != groups.definitions.end() && found->second.first == &group)
        return {true, found->second.second};
      return {!is_contained(groups.producers.lookup(value), &group)};
    }
    if (auto found = known.find(value); found != known.end()) return found->second;
    Result result = alignResult(value.getDefiningOp());
    return known[value] = result;
  }

  Result alignResult(Operation* op) {
    Result result;
    for (Value operand : op->getOperands()) {
      Result part = alignOperand(operand);
      if (!part.isPossible || (part.indices && result.indices && *part.indices != *result.indices))
        return {false};
      if (part.indices) result.indices = part.indices;
    }
    if (!result.indices || isa<layer::MapOp>(op)) return result;
    if (auto reshape = dyn_cast<layer::ReshapeOp>(op))
      return {true, kernel::reshapeIndices(*result.indices, getShape(reshape.getInput()),
                                           getShape(reshape))};
    if (auto transpose = dyn_cast<layer::TransposeOp>(op))
      return {true,
              Indices(applyPermutation(ArrayRef(*result.indices), transpose.getPermutation()))};
    if (auto broadcast = dyn_cast<layer::BroadcastOp>(op))
      return alignBroadcast(broadcast, *result.indices);
    return {false};
  }

 private:
  Result alignBroadcast(layer::BroadcastOp op, const Indices& indices) const {
    SmallVector<int64_t, 4> added = partitionByAxes(getShape(op), op.getAxes()).first;
    if (layer::countElements(added) == 1)
      return {true, mergeByAxes(Indices(added.size()), indices, op.getAxes())};
    if (group.attention) {  // A statistic of a row, as each of that row's results needs it.
      Index width = kernel::makeLoopIndices(group.parallel).back();
      if (layer::countElements(added) != group.parallel.back() ||
          (getLoops(indices) & width.getLoops()))
        return {false};
      return {true, mergeByAxes(kernel::reshapeIndices(width, group.parallel.back(), added),
                                indices, op.getAxes())};
    }
    Indices row = getSerialLoops(group);
    if (!group.revisitsRows || layer::countElements(added) != layer::countElements(group.serial) ||
        (getLoops(indices) & getLoops(row)))
      return {false};
    return {true,
            mergeByAxes(kernel::reshapeIndices(row, group.serial, added), indices, op.getAxes())};
  }

  const FusionGroups& groups;
  const FusionGroup& group;
  DenseMap<Value, Result> known;
};

void FusionGroups::addDefinition(Value value) {
  Operation* op = value.getDefiningOp();
  FusionGroup singleton{0, op->getLoc(), to_vector(getShape(value))};
  GroupMember member{value, kernel::makeLoopIndices(singleton.parallel)};
  if ((singleton.attention = layer::getTypedAttr<layer::AttentionKernelAttr>(op))) {
    ArrayRef<int64_t> input = getShape(op->getOperand(0));
    if (std::ssize(singleton.parallel) == singleton.attention.getBatchRank() + 1)
      singleton.parallel.push_back(singleton.attention.getHeadSize());
    singleton.serial = {input.back(), singleton.attention.getHeadSize()};
    member.inputIndices = member.indices;
    member.inputIndices.push_back(getSerialLoops(singleton).front());
  } else if (auto reduce = dyn_cast<layer::ReduceOp>(op)) {
    singleton.serial = partitionByAxes(getShape(reduce.getInput()), reduce.getAxes()).first;
    singleton.revisitsRows = getSmallerOperandSize(reduce.getInput()) == 0 &&
                             layer::countElements(singleton.serial) <= maxRevisitedRowLength;
    member.inputIndices = mergeByAxes(getSerialLoops(singleton), member.indices, reduce.getAxes());
  }
  FusionGroup& group = addMember(std::move(member), op->getOperands(), std::move(singleton));
  definitions[value] = {&group, group.members.back().indices};
  addProducer(group, value);
}

FusionGroup& FusionGroups::addCopy(Value value, const BufferSlice& destination, Location location) {
  return addMember({value, kernel::makeLoopIndices(getShape(value)), destination}, value,
                   {0, location, to_vector(getShape(value))});
}

FusionGroup& FusionGroups::addConditionalCopy(Value condition, Value scalar,
                                              const BufferSlice& destination, Location location) {
  GroupMember member{condition, kernel::makeLoopIndices(getShape(condition)), destination};
  member.scalar = scalar;
  return addMember(std::move(member), {condition, scalar},
                   {0, location, to_vector(getShape(condition))});
}

FusionGroup& FusionGroups::addIsolatedGroup(GroupMember member, ValueRange reads,
                                            ArrayRef<int64_t> parallel, ArrayRef<int64_t> serial,
                                            Location location) {
  FusionGroup singleton{0, location, to_vector(parallel), to_vector(serial)};
  singleton.isClosed = true;
  return addMember(std::move(member), reads, std::move(singleton));
}

FusionGroup& FusionGroups::addMember(GroupMember member, ValueRange reads, FusionGroup singleton) {
  bool isDirect =
      member.destination ? !singleton.isClosed : isa<layer::MapOp>(member.value.getDefiningOp());
  DenseSet<std::pair<Value, int>> seen;
  for (Value read : reads) findSources(member, read, isDirect, seen);

  FusionGroup* group = nullptr;
  for (FusionGroup* candidate : findCandidates(member)) {
    if (!tryJoin(*candidate, member, singleton)) continue;
    group = candidate;
    group->location =
        FusedLoc::get(singleton.location.getContext(), {group->location, singleton.location});
    break;
  }
  if (!group) {
    singleton.number = groups.size();
    group = &groups.emplace_back(std::move(singleton));
    if (group->parallel.empty() && group->serial.empty()) scalarGroup = group;
    if (group->attention) attentionGroups.push_back(group);
  }
  for (FusionGroup* producer : getProducers(member)) addDependency(*producer, *group);
  for (Value source : make_first_range(member.sources)) {
    consumers[source].insert(group);
    group->sources.insert(source);
  }
  group->members.push_back(std::move(member));
  return *group;
}

void FusionGroups::findSources(GroupMember& member, Value value, bool isDirect,
                               DenseSet<std::pair<Value, int>>& seen) const {
  if (!seen.insert({value, isDirect}).second) return;
  Operation* op = value.getDefiningOp();
  if (stored.contains(value) || isa<layer::ReadOp>(op)) {
    member.sources.try_emplace(value, true).first->second &= isDirect;
    return;
  }
  for (Value operand : op->getOperands())
    findSources(member, operand, isDirect && isa<layer::MapOp>(op), seen);
}

SmallVector<FusionGroup*> FusionGroups::getProducers(const GroupMember& member) const {
  SmallVector<FusionGroup*> all;
  for (Value source : make_first_range(member.sources)) append_range(all, producers.lookup(source));
  llvm::sort(all, [](FusionGroup* a, FusionGroup* b) { return a->number > b->number; });
  all.erase(llvm::unique(all), all.end());
  return all;
}

/// Best first: groups that compute what the member reads, then recent ones that read the same.
SmallVector<FusionGroup*> FusionGroups::findCandidates(const GroupMember& member) {
  if (getReduction(member) && layer::getTypedAttr<layer::AttentionKernelAttr>(getReduction(member)))
    return attentionGroups;
  SmallVector<FusionGroup*> all = getProducers(member);
  for (Value source : make_first_range(member.sources))
    if (getElementCount(source) >= getElementCount(member.value))
      for (FusionGroup* sibling : llvm::reverse(getReaders(source).take_back(maxJoinDistance)))
        if (sibling->number + maxJoinDistance >= groups.size()) all.push_back(sibling);
  if (scalarGroup) all.push_back(scalarGroup);
  return all;
}

bool FusionGroups::tryJoin(FusionGroup& group, GroupMember& member, const FusionGroup& singleton) {
  if (group.isClosed || singleton.isClosed) return false;
  if (singleton.attention) {
    SmallVector<FusionGroup*> producers = getProducers(member);
    return group.attention.getId() == singleton.attention.getId() &&
           !precedesAny(group, producers) &&
           (singleton.attention.getIsForward() || !is_contained(producers, &group));
  }
  if (group.members.size() + group.sources.size() + member.sources.size() >= maxKernelBuffers)
    return false;
  // A value computed long before its use would hold memory until then.
  if (!member.destination && !group.successors.empty() &&
      group.number + maxJoinDistance < groups.size() && getElementCount(member.value) > 1)
    return false;
  // In an earlier addend's group, a running sum would wait for all of the addends.
  if (!member.destination && getElementCount(member.value) > 1 &&
      layer::getTypedAttr<layer::MaterializeAttr>(member.value.getDefiningOp()) &&
      any_of(getProducers(member),
             [&](FusionGroup* other) { return other->number > group.number; }))
    return false;
  layer::ReduceOp reduce = getReduction(member);
  if (reduce && !(group.revisitsRows && singleton.revisitsRows)) return false;

  Alignment alignment(*this, group);
  auto [isPossible, indices] = member.destination ? alignment.alignOperand(member.value)
                               : reduce ? alignment.alignOperand(reduce.getInput())
                                        : alignment.alignResult(member.value.getDefiningOp());
  if (!isPossible ||
      (!indices && (group.parallel != singleton.parallel || group.serial != singleton.serial)))
    return false;
  if (indices && reduce) {
    auto [reduced, kept] = partitionByAxes(*indices, reduce.getAxes());
    kernel::LoopSet row = getLoops(getSerialLoops(group));
    if (getLoops(reduced) != row || (getLoops(kept) & row)) return false;
  }
  if (precedesAny(group, getProducers(member))) return false;

  if (indices && reduce) member.inputIndices = *indices;
  if (indices)
    member.indices = reduce ? partitionByAxes(*indices, reduce.getAxes()).second : *indices;
  return true;
}

void FusionGroups::addDependency(FusionGroup& first, FusionGroup& second) {
  if (&first == &second) return;
  first.successors.insert(&second);
  second.predecessors.insert(&first);
}

bool FusionGroups::precedesAny(FusionGroup& group, ArrayRef<FusionGroup*> others) {
  if (all_of(others, [&](FusionGroup* other) {
        return other == &group || group.predecessors.contains(other);
      }))
    return false;
  SmallPtrSet<FusionGroup*, 8> targets(others.begin(), others.end());
  SetVector<FusionGroup*> later(group.successors.begin(), group.successors.end());
  for (size_t next = 0; next < later.size(); ++next) {
    FusionGroup* reached = later[next];
    if (targets.contains(reached)) return true;
    later.insert_range(reached->successors);
  }
  return false;
}

std::vector<FusionGroup*> FusionGroups::sortTopologically() {
  SetVector<FusionGroup*, std::vector<FusionGroup*>> done;
  for (FusionGroup& root : groups) {
    SmallVector<FusionGroup*> stack{&root};
    while (!stack.empty()) {
      const auto& predecessors = stack.back()->predecessors;
      const auto* missing =
          find_if(predecessors, [&](FusionGroup* group) { return !done.contains(group); });
      if (missing != predecessors.end())
        stack.push_back(*missing);
      else
        done.insert(stack.pop_back_val());
    }
  }
  return done.takeVector();
}

}  // namespace onnxc
