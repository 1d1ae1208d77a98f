// Partitions a program's stored values into groups, each of which becomes one kernel.
#pragma once

#include <deque>

#include "compiler/fusion/ExpressionBuilder.h"
#include "dialects/layer/Layer.h"

namespace onnxc {

/// A value that a group computes at each point of its loops.
struct GroupMember {
  Value value;
  kernel::Indices indices;  ///< The element, in terms of the group's loops.
  /// For a copy, where the element goes. Otherwise the member defines a stored value.
  std::optional<BufferSlice> destination;
  kernel::Indices inputIndices;  ///< For a reduction, the element of its input.
  /// The stored values and globals that it reads, and whether only at its own position.
  llvm::SmallMapVector<Value, bool, 4> sources;
  /// For a conditional write, the scalar to store. `value` is then the condition.
  Value scalar;
};

struct FusionGroup {
  size_t number;
  Location location;
  SmallVector<int64_t> parallel, serial;
  std::vector<GroupMember> members;
  llvm::SmallSetVector<FusionGroup*, 4> predecessors, successors;
  DenseSet<Value> sources;  ///< Of all its members.
  /// No further member may join.
  bool isClosed = false;
  /// Members may walk the serial loops again, as softmax does after finding a row's maximum.
  bool revisitsRows = false;
  /// Its loops are those of a kernel of fused attention.
  layer::AttentionKernelAttr attention;
  /// If set, the group runs only this scatter, whose result already holds the input.
  layer::ScatterOp scatter;
  /// If set, the group calls a custom operator on these buffers, and its members are the results.
  SmallVector<Value> arguments;
};

class FusionGroups {
 public:
  explicit FusionGroups(const DenseSet<Value>& stored) : stored(stored) {}

  /// Adds a stored map or reduction, to a group that computes what it reads if there is one.
  void addDefinition(Value value);
  /// Adds a copy of any value in the same way.
  FusionGroup& addCopy(Value value, const BufferSlice& destination, Location location);
  /// Adds a copy of `scalar` that happens if any element of `condition` is true.
  FusionGroup& addConditionalCopy(Value condition, Value scalar, const BufferSlice& destination,
                                  Location location);
  /// Adds a group of one member that walks the given loops.
  FusionGroup& addIsolatedGroup(GroupMember member, ValueRange reads, ArrayRef<int64_t> parallel,
                                ArrayRef<int64_t> serial, Location location);
  /// Makes the readers of `value`, which several groups assemble, depend on `group`.
  void addProducer(FusionGroup& group, Value value) { producers[value].push_back(&group); }
  /// Makes the readers of `whole` depend on every producer of `part`.
  void inheritProducers(Value whole, Value part) {
    for (FusionGroup* group : producers.lookup(part)) addProducer(*group, whole);
  }

  /// The group in which `value` is defined, unless it is assembled.
  FusionGroup* getDefiningGroup(Value value) const { return definitions.lookup(value).first; }
  /// The groups that read a stored value or a `layer.read`.
  ArrayRef<FusionGroup*> getReaders(Value value) { return consumers[value].getArrayRef(); }

  static void addDependency(FusionGroup& first, FusionGroup& second);
  /// Whether any of `others` must wait for `group`.
  static bool precedesAny(FusionGroup& group, ArrayRef<FusionGroup*> others);
  /// All groups in dependency order, and otherwise in program order.
  std::vector<FusionGroup*> sortTopologically();

 private:
  class Alignment;

  void findSources(GroupMember& member, Value value, bool isDirect,
                   DenseSet<std::pair<Value, int>>& seen) const;
  SmallVector<FusionGroup*> getProducers(const GroupMember& member) const;
  SmallVector<FusionGroup*> findCandidates(const GroupMember& member);
  bool tryJoin(FusionGroup& group, GroupMember& member, const FusionGroup& singleton);
  FusionGroup& addMember(GroupMember member, ValueRange reads, FusionGroup singleton);

  const DenseSet<Value>& stored;
  std::deque<FusionGroup> groups;
  DenseMap<Value, std::pair<FusionGroup*, kernel::Indices>> definitions;
  DenseMap<Value, SmallVector<FusionGroup*, 1>> producers;
  DenseMap<Value, llvm::SmallSetVector<FusionGroup*, 2>> consumers;
  SmallVector<FusionGroup*> attentionGroups;
  FusionGroup* scalarGroup = nullptr;  ///< The latest group with no loops.
};

}  // namespace onnxc
