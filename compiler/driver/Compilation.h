// One model on its way through the compiler's stages.
#pragma once

#include "compiler/driver/Options.h"

namespace onnxc {

/// Thrown after the errors have been printed.
struct ReportedError {};

inline void throwIfError(llvm::Error error) {
  if (error) throw layer::Error(llvm::toString(std::move(error)));
}

template <typename T>
T throwIfError(llvm::Expected<T> value) {
  throwIfError(value.takeError());
  return std::move(*value);
}

/// Every member function throws `layer::Error` or `ReportedError`.
class Compilation {
 public:
  /// Imports the model. Messages in `printedMessages` are not printed again.
  explicit Compilation(const Options& options, std::vector<std::string> printedMessages = {});

  /// Runs the passes from the current stage to a later one, with the first back end.
  void advanceTo(Stage stage);
  void runPasses(ModuleOp module, function_ref<void(OpPassManager&)> addPasses);
  ModuleOp getModule() { return *imported.module; }

  const Options& options;
  /// One for each `--cpu`, or the one for CUDA.
  std::vector<std::unique_ptr<Backend>> backends;
  std::vector<std::string> printedMessages;
  MLIRContext context;
  ImportedModel imported;

 private:
  void printDiagnostic(Diagnostic& diagnostic);
  /// With `--distributed`, for one rank's shard of the batch.
  PipelineOptions getPipelineOptions() const;
  /// Marks the parameters that got no gradient as frozen, and prints the count of each role.
  void summarizeWeights();

  bool hasErrors = false;
  Stage currentStage = Stage::Onnx;
};

}  // namespace onnxc
