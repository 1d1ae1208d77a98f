// Matches the user's arrays with a model's tensors, and validates their shapes and values.
#pragma once

#include "runtime/data/Dataset.h"

namespace onnxc::runtime {

/// Whether each label that is not ignored equals the token `offset` positions after it.
bool areLabelsTokens(const Array& labels, const Array& tokens, int64_t offset);

/// Selects the objective that matches the target, if `--loss auto` compiled several.
const abi::Objective& chooseObjective(const abi::Model& model, const DataSources& sources);

/// Checks every shape and value. Without an objective, the dataset has no target.
Dataset bindArrays(const abi::Model& model, const abi::Objective* objective,
                   const DataSources& sources);

}  // namespace onnxc::runtime
