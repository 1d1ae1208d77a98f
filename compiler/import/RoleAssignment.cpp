// Applies each kind of evidence about the initializers in order, and refuses a lossy export.
#include "compiler/import/RoleAssignment.h"

#include "compiler/import/ExportModes.h"
#include "compiler/import/TrainingGraph.h"
#include "dialects/layer/Module.h"

namespace onnxc::import {
namespace {

/// Only the main graph's initializers have an offset in the file that a trainer can write back.
void hoistSubgraphWeights(Graph& graph) {
  graph.forEachNode([&](proto::NodeProto& owner) {
    for (proto::AttributeProto& attribute : *owner.mutable_attribute()) {
      if (!attribute.has_g()) continue;
      proto::GraphProto& body = *attribute.mutable_g();
      eraseIf(*body.mutable_initializer(), [&](const proto::TensorProto& tensor) {
        auto isNamed = [&](const auto& value) { return value.name() == tensor.name(); };
        if (!isFloat(tensor) || getElementCount(tensor) < 2 || any_of(body.output(), isNamed) ||
            any_of(body.input(), isNamed))
          return false;
        std::string name = graph.makeUniqueName(tensor.name());
        graph.addInitializer(tensor, name);
        forEachNode(*body.mutable_node(), [&](proto::NodeProto& node) {
          std::ranges::replace(*node.mutable_input(), tensor.name(), name);
        });
        return true;
      });
    }
  });
  graph.reindex();
}

/// Running statistics follow the mode of their layer. A flag that freezes the layer's scale and
/// bias also puts it in inference mode; `requires_grad=False` does not, as in PyTorch.
void assignStatistics(Graph& graph, Roles& roles) {
  Names updated;
  graph.forEachNode([&](proto::NodeProto& node) {
    if (node.op_type() != "BatchNormalization" || node.input_size() != 5) return;
    const RoleAssignment &scale = roles[node.input(1)], &bias = roles[node.input(2)];
    bool isFrozen = scale.role != Role::Parameter && bias.role != Role::Parameter &&
                    (scale.isFrozenByFlag || bias.isFrozenByFlag);
    for (const std::string& name : {node.input(3), node.input(4)}) {
      RoleAssignment& statistic = roles[name];
      if (statistic.role == Role::Constant || updated.contains(name)) continue;
      if (isFrozen) {
        statistic.assign(Role::Frozen, "its node's scale and bias are frozen");
      } else if (isInInferenceMode(node)) {
        statistic.assign(Role::Frozen, "its layer stays in inference mode");
      } else {
        statistic.assign(Role::Statistic, "a running statistic");
        updated.insert(name);
      }
    }
  });
}

/// `canonicalizeDropout` has left these random nodes, as it does those of DropBlock.
void findResidualDropout(Graph& graph, Roles& roles) {
  graph.forEachNode([&](proto::NodeProto& node) {
    if (!node.op_type().starts_with("Random") && node.op_type() != "Bernoulli") return;
    std::string classes = getMetadata(node.metadata_props(), "pkg.torch.onnx.class_hierarchy");
    std::string scope = getModuleScope(node);
    if (classes.contains(".Drop") || classes.contains("Dropout") ||
        getLeafName(scope).starts_with_insensitive("drop"))
      roles[scope.empty() ? getNodeName(node) : scope].exportDefect =
          "the module is a dropout variant whose inference mode is not in the file; export with "
          "onnxc.export_torch";
  });
}

void reportExportDefects(const Roles& roles, bool isAccepted, MLIRContext& context) {
  std::map<std::string, std::vector<std::string>> namesByDefect;
  for (const auto& [name, assignment] : roles)
    if (!assignment.exportDefect.empty() && !assignment.isFrozenByFlag)
      namesByDefect[assignment.exportDefect].push_back(
          assignment.sources.empty() ? name : assignment.sources[0]);
  for (const auto& [defect, names] : namesByDefect) {
    constexpr size_t maxShown = 3;
    std::string message = fmt::format(
        "\"{}\"{} cannot train as in the original model: {}",
        fmt::join(ArrayRef(names).take_front(maxShown), "\", \""),
        names.size() > maxShown ? fmt::format(" and {} more", names.size() - maxShown) : "",
        defect);
    Location file = UnknownLoc::get(&context);
    if (isAccepted)
      emitWarning(file, message);
    else
      emitError(file, message + ". --train-as-exported accepts the graph as it is");
  }
}

}  // namespace

Roles assignRoles(proto::ModelProto& model, const Annotations& annotations,
                  const ImportOptions& options, MLIRContext& context) {
  Graph graph(*model.mutable_graph());
  Signature signature(graph.proto);
  Roles roles;
  hoistSubgraphWeights(graph);
  if (signature.isPresent()) {
    applySignature(graph, signature, roles);
  } else {
    if (model.producer_name() == "tf2onnx") restoreKerasLayers(graph, roles, context);
    untieMergedTensors(graph);
  }
  inferRoles(model, graph, roles);
  for (const std::string& pattern : options.param) {
    int inputCount = graph.proto.input_size();
    promoteInputs(graph, roles, std::bind_front(layer::matchesPattern, pattern));
    require(graph.proto.input_size() < inputCount, "--param \"{}\" matches no input", pattern);
  }
  untieStatistics(graph, roles);
  for (const proto::TensorProto& tensor : graph.proto.initializer()) {
    if (!isFloat(tensor))
      roles[tensor.name()].assign(Role::Constant, "not a float type");
    else if (graph.getUses(tensor.name()).empty() && !graph.isOutput(tensor.name()))
      roles[tensor.name()] = {Role::Constant, "no node reads it"};
  }
  retieCopies(graph, roles);
  if (signature.isPresent())
    findFoldingDefects(graph, signature, roles);
  else
    findFoldedBatchNorms(graph, roles);
  for (const std::string& name : readFrozenParameters(model))
    if (roles[name].role == Role::Parameter)
      roles[name].assign(Role::Frozen, "requires_grad=False");
  for (const auto& [name, value] : annotations.updates) {
    roles[name].assign(Role::Statistic, "a buffer that the model updates");
    roles[name].exportDefect.clear();
  }

  findTorchNames(graph, signature, roles);
  applySelection(graph, roles, annotations, options);
  if (options.head > 0) findTorchNames(graph, signature, roles);  // The head has another shape now.
  assignStatistics(graph, roles);
  if (annotations.trainingOutputs.empty()) findResidualDropout(graph, roles);
  reportExportDefects(roles, options.trainsAsExported, context);
  if (options.initSeed) reinitializeWeights(graph, roles, *options.initSeed);
  return roles;
}

}  // namespace onnxc::import
