// The reading side of runtime/bindings/python/onnxc/export.py.
#include "compiler/import/TrainingGraph.h"

namespace onnxc::import {
/// Its value has a name on each line.
constexpr const char* frozenParametersKey = "onnxc.frozen_parameters";

static bool hasTrainingGraph(const proto::ModelProto& model) {
  return model.training_info_size() == 1 &&
         model.training_info(0).algorithm().name() == "onnxc.training";
}

bool isRecorded(const proto::ModelProto& model) {
  return any_of(model.metadata_props(),
                [](const auto& entry) { return entry.key() == frozenParametersKey; });
}

std::vector<std::string> readFrozenParameters(const proto::ModelProto& model) {
  std::string text = getMetadata(model.metadata_props(), frozenParametersKey);
  auto lines = llvm::split(text, '\n');
  return {lines.begin(), lines.end()};
}

bool isTrainingNode(const proto::NodeProto& node) {
  return node.name().starts_with(trainingPrefix);
}

void mergeTrainingGraph(proto::ModelProto& model) {
  if (!hasTrainingGraph(model)) return;
  proto::GraphProto& algorithm = *model.mutable_training_info(0)->mutable_algorithm();
  require(all_of(algorithm.node(), isTrainingNode) &&
              algorithm.output_size() >= model.graph().output_size(),
          "the training graph does not match the main graph; export the model again with "
          "onnxc.export_torch");
  model.mutable_graph()->mutable_node()->MergeFrom(algorithm.node());
  algorithm.clear_node();
}

void splitTrainingGraph(proto::ModelProto& model) {
  if (!hasTrainingGraph(model)) return;
  proto::GraphProto& algorithm = *model.mutable_training_info(0)->mutable_algorithm();
  for (const proto::NodeProto& node : model.graph().node())
    if (isTrainingNode(node)) *algorithm.add_node() = node;
  eraseIf(*model.mutable_graph()->mutable_node(), isTrainingNode);
}

void annotateTrainingGraph(const proto::ModelProto& model, Annotations& annotations) {
  if (!hasTrainingGraph(model)) return;
  const proto::TrainingInfoProto& info = model.training_info(0);
  for (int index = 0; index < model.graph().output_size(); ++index)
    annotations.trainingOutputs.push_back(info.algorithm().output(index).name());
  for (const proto::StringStringEntryProto& binding : info.update_binding())
    annotations.updates[binding.key()] = binding.value();
}

}  // namespace onnxc::import
