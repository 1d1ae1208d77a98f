// Reads and edits the graph of a serialized ONNX model.
#pragma once

#include "runtime/data/PreprocessingSpec.h"

namespace onnxc::runtime {

/// Whether an operator such as Conv reads this input, and so its channels follow the batch axis.
bool isReadChannelsFirst(const abi::Model& model, std::string_view input);

/// Covers the operators, their attributes and their constants, but no weights or metadata.
uint64_t hashGraph(const abi::Model& model);

/// Puts `(input - mean) / deviation` in front of the readers of each standardized input.
std::string addStandardizationNodes(const Bytes& file, const abi::Model& model,
                                    const Preprocessing& preprocessing);
/// The inverse of `addStandardizationNodes`.
std::string removeStandardizationNodes(const Bytes& file);

/// The type of each node of the main graph, in order.
StringList listOperators(const Bytes& file);
/// The initializers that have raw or joined external data.
std::map<std::string, Array> readInitializers(const Bytes& file);

}  // namespace onnxc::runtime
