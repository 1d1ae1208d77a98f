// Maps initializers that an exporter renamed or rearranged back to PyTorch's names and layouts.
#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

using Entries = std::vector<StateEntry>;

StateEntry makeDenseEntry(std::string name, ShapeRef shape) {
  return {std::move(name), IntVector(shape), {0}, {countElements(shape), 1}};
}

/// For the transpose of a matrix that is stored with this `shape`.
StateEntry makeTransposedEntry(std::string name, ShapeRef shape) {
  return {std::move(name), {shape[1], shape[0]}, {0}, {shape[1], 1, shape[0], shape[1]}};
}

/// ONNX's W, R and B stack the directions, and order the gates differently. B has both biases.
Entries makeRecurrentEntries(Use use, ShapeRef shape, const std::string& prefix, StringRef layer) {
  IntVector gates = {0};  // ONNX's index of each of PyTorch's gates.
  if (use.matches({"LSTM"})) gates = {0, 2, 3, 1};
  if (use.matches({"GRU"})) gates = {1, 0, 2};
  std::vector<const char*> stems = {use.index == 1 ? "weight_ih" : "weight_hh"};
  if (use.index == 3) stems = {"bias_ih", "bias_hh"};
  auto blockCount = std::ssize(stems) * std::ssize(gates);
  if (shape.size() != (use.index == 3 ? 2 : 3) || shape[0] > 2 || shape[1] % blockCount != 0)
    return {};

  int64_t blockSize = countElements(shape.drop_front()) / blockCount;
  Entries entries;
  for (int64_t direction : layer::makeRange(0, shape[0]))
    for (const char* stem : stems) {
      StateEntry entry{
          fmt::format("{}{}_l{}{}", prefix, stem, layer.str(), direction == 1 ? "_reverse" : ""),
          layer::concatDims(shape[1] / std::ssize(stems), shape.drop_front(2)),
          {},
          {blockSize, 1}};
      for (int64_t gate : gates)
        entry.offsets.push_back((std::ssize(entries) * std::ssize(gates) + gate) * blockSize);
      entries.push_back(std::move(entry));
    }
  return entries;
}

bool isRecurrentWeight(Use use) { return use.matches({"LSTM", "GRU", "RNN"}, {1, 2, 3}); }

/// A per-channel vector that was given further axes for broadcasting.
bool isPaddedVector(ShapeRef shape) {
  return shape.size() > 1 && is_contained(shape, countElements(shape));
}

/// From the record of what the default exporter's optimizer folded.
Entries findFoldedEntries(const Graph& graph, const Signature& signature, const std::string& name,
                          const RoleAssignment& assignment, Use use, ShapeRef shape) {
  const std::vector<std::string>& sources = assignment.sources;
  const std::string& storedName = assignment.mergedWith.empty() ? name : assignment.mergedWith;
  if (!signature.foldedFrom.contains(storedName) || !assignment.exportDefect.empty()) return {};
  Names operations = findFoldedOperations(graph, signature, storedName);
  if (isRecurrentWeight(use)) {
    StringRef leaf = getLeafName(sources[0]);
    Entries entries =
        makeRecurrentEntries(use, shape, StringRef(sources[0]).drop_back(leaf.size()).str(),
                             leaf.split("_l").second.split('_').first);
    auto isSource = [&](auto& entry) { return is_contained(sources, entry.name); };
    return all_of(entries, isSource) ? entries : Entries();
  }
  if (sources.size() != 1) return {};
  auto isOnly = [&](std::initializer_list<StringRef> allowed) {
    return all_of(operations, [&](auto& kind) { return is_contained(allowed, kind); });
  };
  bool isTransposed = operations.empty() ? use.matches({"MatMul"}, {1})
                                         : isOnly({"t", "transpose", "permute", "numpy_t"});
  if (isTransposed && shape.size() == 2) return {makeTransposedEntry(sources[0], shape)};
  if (isPaddedVector(shape) && isOnly({"view", "reshape", "unsqueeze"}))
    return {makeDenseEntry(sources[0], countElements(shape))};
  return {};
}

/// TorchScript keeps no record, but names a node after its module and numbers repeats of its type.
Entries findScopedEntries(const Graph& graph, Use use, ShapeRef shape) {
  std::string scope = getModuleScope(*use.node);
  if (scope.empty() || use.node->output().empty()) return {};
  StringRef nodeName = StringRef(use.node->name()).rsplit('/').second;
  if (isRecurrentWeight(use))
    return makeRecurrentEntries(use, shape, scope + ".",
                                nodeName.contains('_') ? nodeName.rsplit('_').second : "0");
  auto hasSibling = [&](const char* name) {
    return graph.getProducer(StringRef(use.node->name()).drop_back(nodeName.size()).str() + name +
                             "_output_0");
  };
  if (nodeName == "MatMul" && use.index == 1 && shape.size() == 2 && !hasSibling("MatMul_1"))
    return {makeTransposedEntry(scope + ".weight", shape)};
  if (use.matches({"Mul", "Add", "PRelu"}, {1}) && isPaddedVector(shape) &&
      (use.matches({"PRelu"}) || hasSibling("InstanceNormalization")))
    return {
        makeDenseEntry(scope + (use.matches({"Add"}) ? ".bias" : ".weight"), countElements(shape))};
  return {};
}

/// A tied parameter is in the state_dict under each module that has it, but in the graph under one.
/// `representedNames` are those that some initializer represents.
void addTiedEntries(const Graph& graph, const Signature& signature, const Names& representedNames,
                    const std::string& name, RoleAssignment& assignment) {
  if (assignment.stateEntries.size() > 1) return;
  StateEntry entry = assignment.stateEntries.empty()
                         ? makeDenseEntry(name, getShape(*graph.findInitializer(name)))
                         : assignment.stateEntries[0];
  Names names = {entry.name};
  for (Use use : graph.findUsesThrough(name, "Transpose")) {
    std::string scope = getModuleScope(*use.node);
    std::string candidate = scope + "." + getLeafName(entry.name).str();
    bool isTied = signature.isPresent() ? signature.kinds.contains(candidate)
                                        : use.name() != name && use.name().starts_with("onnx::");
    if (isTied && !scope.empty() && !representedNames.contains(candidate) &&
        is_contained({"weight", "bias"}, getLeafName(entry.name)))
      names.insert(candidate);
  }
  if (names.size() == 1) return;
  assignment.stateEntries.clear();
  for (const std::string& tiedName : names) {
    entry.name = tiedName;
    assignment.stateEntries.push_back(entry);
  }
}

}  // namespace

void findTorchNames(Graph& graph, const Signature& signature, Roles& roles) {
  Names representedNames;
  for (const auto& [name, assignment] : roles) {
    representedNames.insert(name);
    representedNames.insert(assignment.sources.begin(), assignment.sources.end());
  }
  for (const std::string& name : graph.listInitializers()) {
    RoleAssignment& assignment = roles[name];
    assignment.aliases = assignment.sources;
    assignment.stateEntries.clear();
    std::vector<Use> uses = graph.findUsesThrough(name, "Identity");
    if (assignment.role == Role::Constant || uses.empty()) continue;
    Shape shape = getShape(*graph.findInitializer(name));
    if (!assignment.sources.empty()) {
      assignment.stateEntries =
          findFoldedEntries(graph, signature, name, assignment, uses[0], shape);
    } else if (isGeneratedName(name)) {
      assignment.stateEntries = findScopedEntries(graph, uses[0], shape);
      for (Use use : uses) {
        std::string scope = getModuleScope(*use.node);
        if (scope.empty()) continue;
        bool isBias = use.matches({"Add"}) || (use.index == 2 && !isRecurrentWeight(use));
        assignment.aliases.push_back(scope + (isBias ? ".bias" : ".weight"));
        assignment.aliases.push_back(use.node->name());
      }
    }
    addTiedEntries(graph, signature, representedNames, name, assignment);
    for (const StateEntry& entry : assignment.stateEntries)
      assignment.aliases.push_back(entry.name);
  }
}

}  // namespace onnxc::import
