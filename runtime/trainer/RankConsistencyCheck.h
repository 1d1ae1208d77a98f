// Ranks that differ would deadlock, or silently train different models.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/trainer/RunState.h"
#include "runtime/trainer/TrainerOptions.h"

namespace onnxc::runtime {

/// Fails on every rank unless all have the same model, data, state and flags.
void requireConsistentRanks(Instance& instance, const Options& options, const RunState& state,
                            int64_t lastStep, const Dataset& training, const Dataset* validation);

}  // namespace onnxc::runtime
