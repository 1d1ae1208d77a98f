// The trainer's commands.
#pragma once

#include "runtime/host/Instance.h"
#include "runtime/trainer/TrainerOptions.h"

namespace onnxc::runtime {

/// The state that every command starts from.
struct Session {
  /// Loads `--weights`, and rejects outputs that would overwrite the command's own inputs.
  Session(const abi::Model& model, const Options& options);

  const Options& options;
  Instance instance;
  std::string preprocessing;  ///< The JSON that was saved with the weights.
};

void runTrainCommand(Session& session);
void runEvalCommand(Session& session);
void runPredictCommand(Session& session);
void runGradCommand(Session& session);
void runGenerateCommand(Session& session);
void runInfoCommand(Session& session);
void runProfileCommand(Session& session);

}  // namespace onnxc::runtime
