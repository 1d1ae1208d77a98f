// Finds the values in an array that a tensor does not accept.
#pragma once

#include <optional>

#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

struct ValidationError {
  int64_t index;
  std::string description;  ///< Such as "is 12, but the model has 10 classes".
};

/// `tensor` is an input, or a target of `objective`, which is null in prediction.
std::optional<ValidationError> findInvalidValue(const Array& values, const abi::Tensor& tensor,
                                                const abi::Objective* objective);

}  // namespace onnxc::runtime
