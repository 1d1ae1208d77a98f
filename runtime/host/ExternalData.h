// Writes and reads ONNX files whose weights are in an external data file.
#pragma once

#include "runtime/abi/Abi.h"
#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// Sets the `location` of every external tensor, or removes it if empty. Returns the old location.
std::string replaceDataLocation(Bytes& model, std::string_view location);

bool hasExternalData(const abi::Model& model);

/// Writes the output of `saveOnnx`. A failure or a crash leaves the previous model and data intact.
void writeOnnxFile(const std::string& path, std::string_view saved);

/// Reads a weights file of any format, joined with its external data file if it has one.
Bytes readWeightsFile(const abi::Model& model, const std::string& path);

}  // namespace onnxc::runtime
