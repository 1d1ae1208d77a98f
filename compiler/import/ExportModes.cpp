// Finds the mode in which each BatchNormalization and Dropout was exported.
#include "compiler/import/ExportModes.h"

#include "compiler/import/TorchMetadata.h"
#include "compiler/import/TrainingGraph.h"
#include "runtime/abi/Abi.h"

namespace onnxc::import {
/// Whether a node was exported in training mode; no value if it has no mode or the file omits it.
static std::optional<bool> findExportedMode(const Graph& graph, proto::NodeProto& node) {
  FxCall call(node);
  if (node.op_type() == "BatchNormalization") {
    // Without running statistics, it has the same mode either way.
    if (node.input_size() != 5 || !graph.findTensor(node.input(3))) return {};
    // The default exporter never sets `training_mode`.
    if (!call.name.empty()) return is_contained(call.arguments, "True");
    return getIntAttribute(node, "training_mode", 0) != 0 || node.output_size() > 1;
  }
  if (node.op_type() != "Dropout") return {};
  if (call.operation == "native_dropout") return call.getArgument(2) != "False";
  const proto::TensorProto* flag =
      node.input_size() > 2 ? graph.findTensor(node.input(2)) : nullptr;
  if (!flag) return {};
  return any_of(flag->raw_data(), [](char byte) { return byte != 0; });
}

bool isInInferenceMode(const proto::NodeProto& node) {
  return !getMetadata(node.metadata_props(), abi::inferenceModeKey).empty();
}

void setInferenceMode(proto::ModelProto& model, bool hasTrainingGraph) {
  Graph graph(*model.mutable_graph());
  bool isTrainingExport = isRecorded(model);
  graph.forEachNode([&](proto::NodeProto& node) {
    isTrainingExport |= findExportedMode(graph, node).value_or(false);
  });
  graph.forEachNode([&](proto::NodeProto& node) {
    if (isTrainingExport && findExportedMode(graph, node) == false)
      setMetadata(*node.mutable_metadata_props(), abi::inferenceModeKey, "true");
    if (node.op_type() == "BatchNormalization") {
      if (findAttribute(node, "training_mode")) setAttribute(node, "training_mode", 0);
      while (node.output_size() > 1) node.mutable_output()->RemoveLast();
    } else if (node.op_type() == "Dropout" && !hasTrainingGraph) {
      while (node.input_size() > 2) node.mutable_input()->RemoveLast();
    } else {
      return;
    }
    if (getOpset(model) < 7) setAttribute(node, "is_test", 1);
  });
}

}  // namespace onnxc::import
