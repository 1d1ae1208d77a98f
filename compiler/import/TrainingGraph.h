// Reads what `onnxc.export_torch` recorded.
//
// Its main graph is the model in inference mode. The model in training mode is the algorithm of a
// `training_info`, which inference runtimes ignore, and reads the same inputs and initializers. Its
// outputs are the model's, followed by the new values of the buffers in `update_binding`.
#pragma once

#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {

/// The prefix of the name of every node and value of the training graph.
inline constexpr const char* trainingPrefix = "training/";

/// Whether `export_torch` wrote the file.
bool isRecorded(const proto::ModelProto& model);

/// The parameters with `requires_grad=False`.
std::vector<std::string> readFrozenParameters(const proto::ModelProto& model);

/// Moves the nodes of any training graph into the main graph, so that every edit applies to both.
void mergeTrainingGraph(proto::ModelProto& model);
/// Moves them back.
void splitTrainingGraph(proto::ModelProto& model);

/// Sets `trainingOutputs` and `updates`.
void annotateTrainingGraph(const proto::ModelProto& model, Annotations& annotations);

bool isTrainingNode(const proto::NodeProto& node);

}  // namespace onnxc::import
