// The ONNX files that a trainer writes: the compiled graph, after any nodes for --standardize.
#pragma once

#include "runtime/host/Instance.h"

namespace onnxc::runtime {

/// The preprocessing JSON of an ONNX or safetensors file; empty if it has none.
std::string readPreprocessingJson(const Bytes& file);

/// For `writeOnnxFile`. `preprocessing` is the JSON to save with the model.
std::string saveTrainedModel(Instance& instance, const std::string& preprocessing);
/// Streams the file where it can, to avoid a copy of the weights.
void writeTrainedModel(const std::string& path, Instance& instance,
                       const std::string& preprocessing);

/// Takes the weights, and returns the saved preprocessing.
std::string loadTrainedModel(Instance& instance, const Bytes& file);

}  // namespace onnxc::runtime
