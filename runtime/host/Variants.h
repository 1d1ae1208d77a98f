// Selects among the variants of a model that were compiled for different CPUs and rank counts.
#pragma once

#include "runtime/abi/Abi.h"

namespace onnxc::runtime {

/// Returns the variant for `rankCount` that uses the most features of this CPU. Fails, naming the
/// missing features, if the CPU can run none.
abi::Model selectVariant(const abi::Model& first, int rankCount = 1);

}  // namespace onnxc::runtime
