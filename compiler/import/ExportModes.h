// Separates what a graph does in training mode from what it does in inference mode.
#pragma once

#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {

/// Rewrites random masks as Dropout nodes, which every runtime disables for inference.
void canonicalizeDropout(proto::ModelProto& model);

/// Puts the graph in inference mode, as the file that is written back must be. If it was exported
/// in training mode, this marks the layers that were in inference mode even then.
void setInferenceMode(proto::ModelProto& model, bool hasTrainingGraph);

/// Whether a BatchNormalization or Dropout stays in inference mode during training.
bool isInInferenceMode(const proto::NodeProto& node);

/// Adds what the exporter's metadata says about gradients, and what --stop-gradient names.
void annotateGradients(proto::ModelProto& model, const std::vector<std::string>& stopGradient,
                       Annotations& annotations, MLIRContext& context);

}  // namespace onnxc::import
