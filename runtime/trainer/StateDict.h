// Converts between a model's weights and the names and layouts of PyTorch's `state_dict`.
#pragma once

#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

/// The entries of a `state_dict` that this value of a weight holds.
std::vector<NamedArray> splitIntoStateEntries(const abi::Tensor& weight, const Array& value);

/// Replaces the entries that make up each weight by one array under the weight's own name.
void joinStateEntries(const abi::Model& model, std::vector<NamedArray>& arrays);

/// Fails unless `arrays`, which are joined, have every weight. Removes those that name nothing in
/// the graph, such as a layer that `forward` never calls.
void matchStateDict(const abi::Model& model, std::vector<NamedArray>& arrays);

}  // namespace onnxc::runtime
