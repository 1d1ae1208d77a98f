// A training run's progress, and the checkpoints from which it resumes.
#pragma once

#include <optional>

#include "runtime/trainer/WeightSamples.h"

namespace onnxc::runtime {

/// With the instance's own state, all that is needed to continue bit for bit.
struct RunState {
  /// Restores the instance too.
  static RunState readCheckpoint(const std::string& path, Instance& instance);
  void writeCheckpoint(const std::string& path, Instance& instance) const;

  /// Fails if `current`, which describes this process, has another model, other data or another
  /// split. Then takes over its `rows` and hashes, which earlier releases did not save.
  void requireSameRun(const RunState& current);

  // What identifies the run. A hash of 0 is unknown.
  uint64_t modelHash = 0, dataHash = 0, splitHash = 0, validationHash = 0;
  bool splitsByContent = false;  ///< False in checkpoints of earlier releases.
  int64_t rows = 0;              ///< In the training data.

  int64_t seed = 0;
  int64_t step = 0, epoch = 0;
  int64_t row = 0;  ///< Within the epoch. Counting rows lets the batch size change.
  std::string preprocessing;
  WeightSamples samples;

  // For early stopping.
  double bestLoss = 0;
  int64_t bestEpoch = 0;
  std::string bestModel;  ///< An ONNX file, or empty.
};

}  // namespace onnxc::runtime
