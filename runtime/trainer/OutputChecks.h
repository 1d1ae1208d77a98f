// Checks a command's output paths before it does any work.
#pragma once

#include "runtime/trainer/TrainerOptions.h"

namespace onnxc::runtime {

/// Fails if an output cannot be written, or would replace one of the command's other files, or a
/// model, checkpoint or data file that it is not a newer version of.
void checkOutputs(const abi::Model& model, const Options& options);

}  // namespace onnxc::runtime
