// Tests that a language model cannot read the tokens that it is to predict.
#pragma once

#include "runtime/data/Dataset.h"

namespace onnxc::runtime {

/// Fails if the loss at some positions changes with later tokens. If the caller `trains`, that
/// includes a dependence through parameters that are still zero. It evaluates two or three batches.
void requireCausal(Instance& instance, const Dataset& data, bool trains);

}  // namespace onnxc::runtime
