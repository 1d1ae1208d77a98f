// Checks a command's output paths before it does any work.
#include "runtime/trainer/OutputChecks.h"

#include "runtime/formats/ArrayOutput.h"
#include "runtime/formats/FileKind.h"
#include "runtime/host/FileSystem.h"
#include "runtime/host/ModelQueries.h"
#include "runtime/trainer/DataLoader.h"

namespace onnxc::runtime {
namespace {

struct Output {
  const char* flag;
  std::string path;
  FileKind kind;
  int64_t minBytes = 1;
};

int64_t getMinCheckpointBytes(const abi::Model& model) {
  int64_t bytes = 1;
  for (const abi::Tensor& tensor : model.tensors)
    if (isWeight(tensor) || tensor.role == Role::OptimizerState)
      bytes += countElements(tensor.shape) * int64_t{sizeof(float)};
  return bytes;
}

std::vector<Output> listOutputs(const abi::Model& model, const Options& options) {
  using enum FileKind;
  if (!options.trains) return {{"-o", options.output, Arrays}};
  const TrainingOptions& training = options.training;
  return {{"-o", options.output, options.output.ends_with(".safetensors") ? Weights : Model,
           model.file.count},
          {"--checkpoint", training.checkpoint, Checkpoint, getMinCheckpointBytes(model)},
          {"--log", training.log, Other},
          {"--report", training.report, Other},
          {"--samples", options.samples, Weights}};
}

}  // namespace

void checkOutputs(const abi::Model& model, const Options& options) {
  StringList usedPaths{"/proc/self/exe"};
  // Training may replace the weights that it starts from.
  bool updatesWeights = options.trains && isSameFile(options.weights, options.output);
  if (!updatesWeights) usedPaths.push_back(options.weights);
  for (const StringList* arguments : {&options.data, &options.training.valid})
    for (const std::string& argument : *arguments) usedPaths.push_back(getArgumentPath(argument));
  if (!options.trains) usedPaths.push_back(options.samples);

  for (const auto& [flag, path, kind, minBytes] : listOutputs(model, options)) {
    if (path.empty()) continue;
    requireWritable(path, minBytes);
    for (const std::string& other : usedPaths)
      if (isSameFile(path, other))
        failAt(path, "the command already uses the file for another purpose; name another file");
    usedPaths.push_back(path);

    // Weights without onnxc's metadata are identified as arrays.
    FileKind existing = identifyFile(path);
    if (existing == FileKind::Arrays && updatesWeights && path == options.output) continue;
    if (existing != FileKind::Other && existing != kind)
      failAt(path, "{} would overwrite {}; name another file, or remove this one", flag,
             describeFileKind(existing));
    if (kind == FileKind::Arrays) requireArrayFormat(path);
  }
}

}  // namespace onnxc::runtime
