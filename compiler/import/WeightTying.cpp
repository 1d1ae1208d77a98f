// Separates tensors that a writer merged because they were equal, and reties copies of one tensor.
#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

/// The same for every call of one module: TorchScript numbers the scopes of later calls.
std::string getModuleIdentity(Use use) {
  std::string scope = getModuleScope(*use.node);
  return llvm::join(llvm::map_range(llvm::split(scope, '.'), stripCounter), ".");
}

/// Whether two values are read by the same module alone.
bool haveSameReader(const Graph& graph, const std::string& first, const std::string& second) {
  Names modules;
  for (const std::string& name : {first, second})
    for (Use use : graph.getUses(name))
      if (!use.matches({"Identity"})) modules.insert(getModuleIdentity(use));
  return modules.size() == 1 && !modules.begin()->empty();
}

/// TorchScript writes a tensor that equals an earlier one as an Identity of it. That includes the
/// transposed weight of a Linear's second call, which stays tied.
void untieIdentities(Graph& graph) {
  Names untied;
  for (const proto::NodeProto& node : graph.proto.node()) {
    if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1) continue;
    const std::string& name = node.output(0);
    proto::TensorProto* source = graph.findInitializer(node.input(0));
    if (!source || graph.isOutput(name) ||
        (name.starts_with("onnx::MatMul") && !isUniform(*source) &&
         haveSameReader(graph, node.input(0), name)))
      continue;
    graph.addInitializer(*source, name);
    untied.insert(name);
  }
  graph.eraseProducers(untied);
}

/// Graph optimizers merge equal initializers and leave no Identity. In an untrained model, that
/// makes one tensor of the scales, and another of the biases, of different modules.
void untieUniformTensors(Graph& graph) {
  for (const std::string& name : graph.listInitializers()) {
    const proto::TensorProto& tensor = *graph.findInitializer(name);
    if (!isFloat(tensor) || getElementCount(tensor) < 2 || !isUniform(tensor) ||
        name.contains("Constant") || !isLayerOperand(graph, name))
      continue;
    std::map<std::string, std::string> copies;
    for (Use use : graph.getUses(name)) {
      std::string module = getModuleIdentity(use);
      if (module.empty() || use.matches({"BatchNormalization"}, {3, 4})) continue;
      auto [copy, isNew] = copies.try_emplace(module, name);
      if (isNew && copies.size() > 1) {
        copy->second =
            graph.makeUniqueName(getModuleScope(*use.node) + "." + getLeafName(name).str());
        graph.addInitializer(tensor, copy->second);
      }
      graph.redirectUse(use, copy->second);
    }
  }
}

bool isTransposeOf(const proto::TensorProto& copy, const proto::TensorProto& original) {
  if (copy.dims_size() != 2 || original.dims_size() != 2 || copy.raw_data().empty() ||
      copy.data_type() != original.data_type() || copy.dims(0) != original.dims(1) ||
      copy.dims(1) != original.dims(0))
    return false;
  int64_t rows = copy.dims(0);
  int64_t columns = copy.dims(1);
  size_t width = copy.raw_data().size() / (rows * columns);
  for (int64_t index = 0; index < rows * columns; ++index)
    if (copy.raw_data().compare(index * width, width, original.raw_data(),
                                (index % columns * rows + index / columns) * width, width) != 0)
      return false;
  return true;
}

/// Equal values alone prove nothing: a decoder may just be initialized to its encoder's transpose.
bool mayBeTied(const Graph& graph, Roles& roles, const std::string& copy,
               const std::string& original) {
  if (!roles[copy].sources.empty()) return roles[copy].sources == roles[original].sources;
  const proto::TensorProto& tensor = *graph.findInitializer(copy);
  if (isUniform(tensor) || isTransposeOf(tensor, tensor)) return false;
  return anyMatches(graph.getUses(copy), {"Gather"}, {0}) ||
         anyMatches(graph.getUses(original), {"Gather"}, {0}) ||
         isGeneratedName(copy) != isGeneratedName(original);
}

}  // namespace

void untieMergedTensors(Graph& graph) {
  untieIdentities(graph);
  untieUniformTensors(graph);
}

void untieStatistics(Graph& graph, Roles& roles) {
  graph.forEachNode([&](proto::NodeProto& node) {
    if (node.op_type() != "BatchNormalization" || node.input_size() != 5) return;
    for (Use use : {Use{&node, 3}, Use{&node, 4}}) {
      proto::TensorProto* tensor = graph.findTensor(use.name());
      if (!tensor || !isFloat(*tensor)) continue;
      // The calls of one layer share its statistics, as they do its scale.
      auto isSameLayer = [&](Use other) {
        return other.matches({"BatchNormalization"}, {use.index}) &&
               (!roles[use.name()].sources.empty() ||
                (other.node->input(1) == node.input(1) &&
                 (other.node == &node || !getModuleScope(node).empty())));
      };
      if (!graph.findInitializer(use.name()) || !all_of(graph.getUses(use.name()), isSameLayer)) {
        std::string name = graph.makeUniqueName(
            getNodeName(node) + (use.index == 3 ? ".running_mean" : ".running_var"));
        graph.addInitializer(*tensor, name);
        graph.redirectUse(use, name);
      }
      roles[use.name()].assign(Role::Statistic, "a running statistic");
    }
  });
}

void retieCopies(Graph& graph, Roles& roles) {
  std::map<size_t, std::vector<std::string>> originalsBySize;
  for (const std::string& name : graph.listInitializers()) {
    if (roles[name].role != Role::Parameter) continue;
    const proto::TensorProto& tensor = *graph.findInitializer(name);
    std::vector<std::string>& originals = originalsBySize[tensor.raw_data().size()];
    auto isTransposed = [&](const std::string& other) {
      return isTransposeOf(tensor, *graph.findInitializer(other));
    };
    auto isReshaped = [&](const std::string& other) {
      return !roles[name].sources.empty() && !isUniform(tensor) &&
             tensor.raw_data() == graph.findInitializer(other)->raw_data();
    };
    auto original = find_if(originals, [&](const std::string& other) {
      return (isTransposed(other) || isReshaped(other)) && mayBeTied(graph, roles, name, other);
    });
    if (original == originals.end()) {
      originals.push_back(name);
      continue;
    }
    bool isTranspose = isTransposed(*original);
    Shape shape = getShape(tensor);
    roles[*original].reason +=
        fmt::format("; \"{}\" was its {}", name, isTranspose ? "transpose" : "reshaped copy");
    roles.erase(name);
    graph.removeInitializer(name);
    if (isTranspose) {
      graph.addNode("Transpose", *original, name);
    } else {
      const proto::NodeProto& sizes = graph.addConstant(shape);
      graph.addNode("Reshape", {*original, sizes.output(0)}, name, &sizes);
    }
  }
}

}  // namespace onnxc::import
