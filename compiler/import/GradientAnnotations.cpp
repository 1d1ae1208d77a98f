// Recovers from the exporter's metadata where PyTorch's gradient differs from the ONNX node's.
#include "compiler/import/ExportModes.h"
#include "compiler/import/TorchMetadata.h"
#include "compiler/import/TrainingGraph.h"

namespace onnxc::import {
namespace {

/// The optimizer deletes the Identity that a `detach()` becomes, but its consumer's call still
/// names it. This finds the input of the node that corresponds to that argument.
class DetachFinder {
 public:
  explicit DetachFinder(Graph& graph) : graph(graph), signature(graph.proto) {
    graph.forEachNode([&](proto::NodeProto& node) { survivingCalls.insert(FxCall(node).name); });
  }

  /// Throws if the detached inputs are ambiguous.
  SmallVector<int> findDetachedInputs(const proto::NodeProto& node, const FxCall& call) const {
    auto isDeleted = [&](const std::string& value) {
      return stripCounter(value) == "detach" && !survivingCalls.contains(value) &&
             !graph.findInitializer(value);
    };
    if (none_of(call.values, isDeleted)) return {};
    // The inputs that come from outside the call, and that may have a gradient.
    SmallVector<int> operands, detached;
    for (auto [index, name] : enumerate(node.input())) {
      const proto::TensorProto* tensor = graph.findTensor(name);
      bool isLiteral = tensor && !signature.kinds.contains(name) && !holdsParameter(name);
      if (!name.empty() && !isLiteral && getCallName(name) != call.name)
        operands.push_back(static_cast<int>(index));
    }
    auto arguments = filter_to_vector(
        call.values, [](auto& value) { return !value.starts_with("scalar_tensor"); });

    if (operands.size() == arguments.size() && call.operation != "rsub") {
      for (auto [index, argument] : zip(operands, arguments))
        if (isDeleted(argument)) detached.push_back(index);
      return detached;
    }
    // The call became several nodes. An operand that is no other argument is the detached one.
    detached = filter_to_vector(operands, [&](int index) {
      return !is_contained(arguments, getCallName(node.input(index))) &&
             !holdsArgument(node.input(index), call) && !graph.isInput(node.input(index));
    });
    require(detached.size() <= static_cast<size_t>(count_if(arguments, isDeleted)),
            "the exporter deleted a detach() of one of this node's inputs; export with "
            "torch.onnx.export(..., optimize=False)");
    return detached;
  }

 private:
  /// The name that calls use for a value.
  std::string getCallName(const std::string& value) const {
    proto::NodeProto* producer = graph.getProducer(value);
    if (!producer || value.starts_with("getitem")) return value;
    std::string name = FxCall(*producer).name;
    return name.empty() ? value : name;
  }

  std::vector<std::string> listSources(const std::string& name) const {
    auto found = signature.foldedFrom.find(name);
    return found == signature.foldedFrom.end() ? std::vector{name} : found->second;
  }

  bool holdsParameter(const std::string& name) const {
    return any_of(listSources(name),
                  [&](auto& source) { return signature.kinds.contains(source); });
  }

  bool holdsArgument(const std::string& name, const FxCall& call) const {
    return any_of(signature.findTensors(call), [&](const std::string& tensor) {
      return is_contained(listSources(name), tensor);
    });
  }

  const Graph& graph;
  Signature signature;
  Names survivingCalls;
};

}  // namespace

void annotateGradients(proto::ModelProto& model, const std::vector<std::string>& stopGradient,
                       Annotations& annotations, MLIRContext& context) {
  Graph graph(*model.mutable_graph());
  DetachFinder finder(graph);
  graph.forEachNode([&](proto::NodeProto& node) {
    if (node.output().empty()) return;
    const std::string& output = node.output(0);
    FxCall call(node);
    if (call.operation == "detach") annotations.detachedValues.insert(output);
    (void)onnx::runWithDiagnostics(getNodeLocation(node, context), [&] {
      for (int index : finder.findDetachedInputs(node, call))
        annotations.detachedInputs.emplace(output, index);
    });
    if (int64_t row = 0; call.operation == "embedding" && node.op_type() == "Gather" &&
                         !StringRef(call.getArgument(2)).getAsInteger(10, row) && row >= 0)
      annotations.attributes[output]["padding_index"] = row;
    if (call.operation.starts_with("clamp")) annotations.attributes[output]["inclusive_bounds"] = 1;
    if (isInInferenceMode(node)) annotations.attributes[output]["inference_mode"] = 1;
  });
  for (const std::string& name : stopGradient) {
    std::string value = annotations.trainingOutputs.empty() ? name : trainingPrefix + name;
    require(graph.getProducer(value), "--stop-gradient: no node computes \"{}\"", name);
    annotations.detachedValues.insert(value);
  }
}

}  // namespace onnxc::import
