// The flags that select what trains: --freeze, --train, --train-from, --lora and --head.
#include "compiler/import/RoleAssignment.h"
#include "dialects/layer/Module.h"

namespace onnxc::import {
namespace {

/// Calls `apply` for each float tensor that a pattern matches. Each pattern must match one.
void forEachMatch(const Graph& graph, Roles& roles, const std::vector<std::string>& patterns,
                  const char* flag, function_ref<void(RoleAssignment&)> apply) {
  for (const std::string& pattern : patterns) {
    auto isMatch = std::bind_front(layer::matchesPattern, pattern);
    bool isFound = false;
    for (auto& [name, assignment] : roles) {
      const proto::TensorProto* tensor = graph.findInitializer(name);
      bool isSelectable = tensor ? isFloat(*tensor) || assignment.role == Role::Statistic
                                 : !assignment.exportDefect.empty();
      if (!isSelectable || !(isMatch(name) || any_of(assignment.aliases, isMatch))) continue;
      isFound = true;
      apply(assignment);
    }
    require(isFound, "{} \"{}\" matches no tensor; `onnxc inspect` lists their names", flag,
            pattern);
  }
}

void freezeTensor(RoleAssignment& assignment, const char* reason) {
  if (assignment.role != Role::Constant) assignment.assign(Role::Frozen, reason);
  assignment.isFrozenByFlag = assignment.role == Role::Frozen || !assignment.exportDefect.empty();
}

/// Freezes the weights that reach the node through an input that also depends on the model's.
void freezeUpstream(Graph& graph, Roles& roles, const std::string& nodeName) {
  const proto::NodeProto* start = nullptr;
  graph.forEachNode([&](proto::NodeProto& node) {
    if (getNodeName(node) == nodeName) start = &node;
  });
  require(start, "--train-from: no node is named \"{}\"; `onnxc inspect` lists them", nodeName);
  for (const std::string& input : start->input()) {
    llvm::SetVector<StringRef> upstream;
    upstream.insert(input);
    for (size_t index = 0; index < upstream.size(); ++index)
      if (proto::NodeProto* node = graph.getProducer(upstream[index].str()))
        upstream.insert(node->input().begin(), node->input().end());
    if (none_of(upstream, [&](StringRef name) { return graph.isInput(name.str()); })) continue;
    for (StringRef name : upstream)
      if (roles.contains(name.str())) freezeTensor(roles[name.str()], "upstream of --train-from");
  }
}

/// Whether a value is only ever the right-hand side of a matmul, perhaps transposed.
bool isOnlyMultiplied(const Graph& graph, const std::string& name) {
  return all_of(graph.findUsesThrough(name, "Transpose"),
                [](Use use) { return use.matches({"MatMul", "Gemm"}, {1}); });
}

/// Gives adapters to the selected matrices, and freezes all other parameters.
void selectLoraWeights(const Graph& graph, Roles& roles, const std::vector<std::string>& patterns) {
  forEachMatch(graph, roles, patterns.empty() ? std::vector<std::string>{"*"} : patterns,
               "--lora-on", [](RoleAssignment& assignment) {
                 assignment.isAdapted =
                     assignment.role == Role::Parameter ||
                     (assignment.role == Role::Frozen && !assignment.isFrozenByFlag);
               });
  bool isFound = false;
  for (auto& [name, assignment] : roles) {
    const proto::TensorProto* tensor = graph.findInitializer(name);
    assignment.isAdapted &= tensor && tensor->dims_size() == 2 && isOnlyMultiplied(graph, name);
    isFound |= assignment.isAdapted;
    if (assignment.isAdapted)
      assignment.assign(Role::Statistic, "follows its --lora adapter");
    else if (assignment.role != Role::Statistic && !assignment.isFrozenByFlag)
      freezeTensor(assignment, "--lora");
  }
  require(isFound,
          "--lora: no selected matrix is used only as the weight of Gemm or MatMul nodes; see "
          "--lora-on");
}

}  // namespace

void applySelection(Graph& graph, Roles& roles, const Annotations& annotations,
                    const ImportOptions& options) {
  if (!options.trainFrom.empty()) freezeUpstream(graph, roles, options.trainFrom);
  forEachMatch(graph, roles, options.freeze, "--freeze",
               [](RoleAssignment& assignment) { freezeTensor(assignment, "--freeze"); });
  for (const std::string& name : options.freeze)
    if (graph.findInitializer(name)) roles[name].isLoadable = true;
  if (options.loraRank > 0) selectLoraWeights(graph, roles, options.loraOn);
  if (options.head > 0) replaceHead(graph, roles, annotations, options.head);
  forEachMatch(graph, roles, options.train, "--train", [](RoleAssignment& assignment) {
    if (assignment.role == Role::Statistic && !assignment.isAdapted) return;
    assignment.assign(Role::Parameter, "--train");
    assignment.isAdapted = assignment.isFrozenByFlag = false;
  });
}

}  // namespace onnxc::import
