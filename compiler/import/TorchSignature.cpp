// Recovers the original model's tensors from the metadata of PyTorch's default exporter.
#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

using Strings = std::vector<std::string>;

Strings filterByLeafName(Strings names, StringRef leaf) {
  std::erase_if(names, [&](const std::string& name) { return getLeafName(name) != leaf; });
  return names;
}

class SignatureReader {
 public:
  SignatureReader(Graph& graph, const Signature& signature, Roles& roles)
      : graph(graph), signature(signature), roles(roles) {}

  void assignRoles() {
    // Keras's signature lists parameters that no node reads, and its actual weights as constants.
    for (const char* kind : {"PARAMETER", "CONSTANT_TENSOR"}) {
      trainedKind = kind;
      bool isFound = false;
      for (const proto::TensorProto& tensor : graph.proto.initializer()) {
        if (!isFloat(tensor)) continue;
        RoleAssignment& assignment = roles[tensor.name()] = assignRole(findSources(tensor.name()));
        isFound |= assignment.role == Role::Parameter && !graph.getUses(tensor.name()).empty();
      }
      if (isFound) return;
    }
  }

  /// The exporter merges equal initializers, but each reader still records the original one.
  void untieInputs(proto::NodeProto& node) {
    FxCall call(node);
    Strings tensorNames = signature.findTensors(call);
    Strings parameters = filterTrainable(tensorNames);
    for (int index = 0; index < node.input_size(); ++index) {
      Use use{&node, index};
      proto::TensorProto* tensor = graph.findInitializer(use.name());
      if (!tensor) continue;
      RoleAssignment assignment = roles[use.name()];
      auto isSource = [&](auto& name) { return is_contained(assignment.sources, name); };
      // GroupNorm becomes an InstanceNormalization with ones and zeros, then a scale and bias.
      bool isFiller =
          use.matches({"InstanceNormalization"}) && call.operation.ends_with("group_norm");
      if (use.matches({"BatchNormalization"}, {3, 4})) {
        Strings candidates =
            filterByLeafName(tensorNames, index == 3 ? "running_mean" : "running_var");
        if (!candidates.empty() && !isSource(candidates[0]))
          redirectToCopy(use, candidates, candidates[0]);
      } else if (assignment.role != Role::Parameter) {
        // A parameter may also have been merged into an equal buffer or literal.
        auto target = signature.targets.find(call.getArgument(index).erase(0, 1));
        if (use.matches({"Add", "Sub", "Mul", "Div"}) &&
            StringRef(call.operation).equals_insensitive(node.op_type()) &&
            target != signature.targets.end() && isTrainable(target->second) && isFloat(*tensor))
          redirectToCopy(use, {target->second}, target->second);
      } else if (any_of(tensorNames, isSource)) {
        continue;
      } else if (!parameters.empty() && !isFiller) {
        Strings candidates;
        for (const std::string& source : assignment.sources)
          append_range(candidates, filterByLeafName(parameters, getLeafName(source)));
        if (candidates.empty())
          candidates = filterByLeafName(parameters, index > 1 ? "bias" : "weight");
        if (candidates.empty()) candidates = parameters;
        redirectToCopy(use, candidates, candidates[0]);
      } else if (!tensorNames.empty() ||
                 (node.op_type().ends_with("Normalization") && isUniform(*tensor))) {
        redirectToCopy(use, {}, use.name() + ".constant");
      }
    }
  }

  /// The exporter deletes the bias of a Conv or Gemm if it is zero, as it often is at the start.
  void restoreBias(proto::NodeProto& node) {
    Use use{&node, 2};
    if (!use.matches({"Conv", "ConvTranspose", "Gemm"}) || node.input_size() < 2 ||
        (node.input_size() > 2 && !use.name().empty()))
      return;
    Strings candidates = filterByLeafName(signature.findTensors(FxCall(node)), "bias");
    proto::TensorProto* weight = graph.findInitializer(node.input(1));
    if (candidates.size() != 1 || !isTrainable(candidates[0]) || !weight || weight->dims_size() < 2)
      return;

    int64_t size = weight->dims(0);
    if (node.op_type() == "ConvTranspose")
      size = weight->dims(1) * getIntAttribute(node, "group", 1);
    else if (node.op_type() == "Gemm" && getIntAttribute(node, "transB", 0) == 0)
      size = weight->dims(1);
    std::string& name = copies[{"", candidates}];
    if (name.empty()) {
      proto::TensorProto zeros;
      zeros.set_data_type(weight->data_type());
      encodeTensor(zeros, Array(size, Element::F32));
      graph.addInitializer(std::move(zeros), name = graph.makeUniqueName(candidates[0]));
      roles[name] = {Role::Parameter, "a zero bias that the exporter deleted", candidates};
    }
    graph.redirectUse(use, name);
  }

  /// A later tool may have renamed or added weights. `inferRoles` assigns their roles.
  void releaseUnknownWeights() {
    for (const proto::TensorProto& tensor : graph.proto.initializer()) {
      const std::string& name = tensor.name();
      if (isFloat(tensor) && roles[name].sources.empty() && !signature.foldedFrom.contains(name) &&
          !isUniform(tensor) && isLayerOperand(graph, name) &&
          none_of(graph.getUses(name), [&](Use use) { return readsNoParameter(*use.node); }))
        roles.erase(name);
    }
  }

 private:
  bool isTrainable(const std::string& name) const {
    return signature.kinds.at(name) == trainedKind;
  }

  Strings filterTrainable(Strings names) const {
    std::erase_if(names, [&](auto& name) { return !isTrainable(name); });
    return names;
  }

  bool readsNoParameter(const proto::NodeProto& node) const {
    FxCall call(node);
    return !call.name.empty() && filterTrainable(signature.findTensors(call)).empty();
  }

  Strings findSources(const std::string& initializer) const {
    Strings sources = {initializer};
    if (auto found = signature.foldedFrom.find(initializer); found != signature.foldedFrom.end())
      append_range(sources, found->second);
    std::erase_if(sources, [&](auto& name) { return !signature.kinds.contains(name); });
    std::ranges::stable_partition(sources, [&](auto& name) { return isTrainable(name); });
    return sources;
  }

  RoleAssignment assignRole(const Strings& sources) const {
    if (Strings parameters = filterTrainable(sources); !parameters.empty())
      return {Role::Parameter, fmt::format("PyTorch's parameter {}", parameters[0]), sources};
    if (sources.empty()) return {Role::Constant, "a constant that the exporter created"};
    return {Role::Constant, fmt::format("PyTorch's buffer or constant {}", sources[0]), sources};
  }

  void redirectToCopy(Use use, const Strings& sources, const std::string& preferredName) {
    std::string& name = copies[{use.name(), sources}];
    if (name.empty()) {
      graph.addInitializer(*graph.findInitializer(use.name()),
                           name = graph.makeUniqueName(preferredName));
      roles[name] = assignRole(sources);
      roles[name].mergedWith = use.name();
      roles[name].reason += fmt::format(", which the exporter merged with \"{}\"", use.name());
    }
    graph.redirectUse(use, name);
  }

  Graph& graph;
  const Signature& signature;
  Roles& roles;
  std::string trainedKind;
  std::map<std::pair<std::string, Strings>, std::string> copies;
};

}  // namespace

void applySignature(Graph& graph, const Signature& signature, Roles& roles) {
  SignatureReader reader(graph, signature, roles);
  reader.assignRoles();
  graph.forEachNode([&](proto::NodeProto& node) {
    reader.untieInputs(node);
    reader.restoreBias(node);
  });
  reader.releaseUnknownWeights();
}

}  // namespace onnxc::import
