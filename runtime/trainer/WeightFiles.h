// The files that `--weights` reads and that `train` writes: a whole model, or only what changed.
#pragma once

#include "runtime/host/Instance.h"

namespace onnxc::runtime {

/// Releases the pages of the embedded weights, which are read from disk again if needed.
void releaseEmbeddedWeights(const abi::Model& model);

/// Writes ONNX. A .safetensors file gets only what the compiled model lacks, such as its adapters.
void writeWeights(const std::string& path, Instance& instance, const std::string& preprocessing);

/// Loads either format, or a checkpoint, into a new instance. Returns its preprocessing JSON.
std::string readWeights(const std::string& path, Instance& instance);

}  // namespace onnxc::runtime
