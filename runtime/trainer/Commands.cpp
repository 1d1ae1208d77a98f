// The commands that apply a model to data: eval, predict and grad.
#include "runtime/trainer/Commands.h"

#include <nlohmann/json.hpp>

#include "runtime/data/DataFile.h"
#include "runtime/data/Validation.h"
#include "runtime/distributed/ProcessGroup.h"
#include "runtime/formats/ArrayOutput.h"
#include "runtime/host/FileSystem.h"
#include "runtime/portable/Checkpoint.h"
#include "runtime/text/Causality.h"
#include "runtime/trainer/DataLoader.h"
#include "runtime/trainer/Evaluation.h"
#include "runtime/trainer/OutputChecks.h"
#include "runtime/trainer/TrainedModel.h"
#include "runtime/trainer/WeightFiles.h"
#include "runtime/trainer/WeightSamples.h"

namespace onnxc::runtime {
namespace {

/// The accuracy of always predicting the most frequent class.
double computeMajorityAccuracy(const Dataset& data) {
  std::vector<double> counts(getClassCount(*data.objective));
  double total = 0;
  for (const int64_t& row : data.rows)
    for (int64_t label : data.readLabels({&row, 1}))
      if (label != abi::ignoredLabel) ++counts[label], ++total;
  return std::ranges::max(counts) / total;
}

/// Empty unless the model is known to be a classifier.
StringList getPredictedClassNames(const abi::Model& model, const Preprocessing& preprocessing,
                                  const std::vector<NamedArray>& outputs) {
  const StringList& classes = preprocessing.classes;
  StringList names;
  for (const abi::Objective& objective : model.objectives)
    if (objective.classCount > 0 &&
        (model.objectives.count == 1 || preprocessing.classifies || !classes.empty()))
      for (int64_t index : findPredictedClasses(objective, outputs.at(objective.outputIndex).array))
        names.push_back(index == noClass              ? ""
                        : index < std::ssize(classes) ? classes[index]
                                                      : std::to_string(index));
  return names;
}

ExecutorOptions getExecutorOptions(const Options& options) {
  ExecutorOptions executorOptions{.threads = options.threads,
                                  .poison = std::getenv("ONNXC_POISON") != nullptr};
  return options.trains ? getProcessGroup().assignResources(executorOptions) : executorOptions;
}

Dataset loadLabeledData(Session& session) {
  auto& [options, instance, preprocessing] = session;
  Dataset data = DataLoader(instance.model, options, preprocessing)
                     .loadDataset(options.data, Purpose::Evaluate);
  if (options.dropLast) data.rows.resize(data.countFullBatchRows(instance));
  return data;
}

}  // namespace

Session::Session(const abi::Model& model, const Options& options)
    : options(options),
      instance(model, getExecutorOptions(options)),
      preprocessing(options.resetPreprocessing ? ""
                                               : readPreprocessingJson(getEmbeddedBytes(model))) {
  if (getProcessGroup().isLeader()) checkOutputs(instance.model, options);
  instance.setScalar(instance.scalars.seed, options.seed);
  releaseEmbeddedWeights(model);
  if (options.weights.empty()) return;
  std::string savedPreprocessing = readWeights(options.weights, instance);
  if (!savedPreprocessing.empty() && !options.resetPreprocessing)
    preprocessing = savedPreprocessing;
}

void runEvalCommand(Session& session) {
  auto& [options, instance, preprocessing] = session;
  Dataset data = loadLabeledData(session);
  if (options.isText || data.hasShiftedLabels()) requireCausal(instance, data, /*trains=*/false);
  auto [loss, accuracy] = evaluateDataset(instance, data);
  requireDataUnchanged();
  nlohmann::ordered_json result{{"loss", loss}};
  std::string text = fmt::format("loss {:.6g}", loss);
  if (options.isText) {
    result["perplexity"] = std::exp(loss);
    text += fmt::format("  perplexity {:.6g}", std::exp(loss));
  }
  if (accuracy) {
    double baseline = computeMajorityAccuracy(data);
    result.update({{"accuracy", *accuracy}, {"baseline", baseline}});
    text +=
        fmt::format("  accuracy {:.2f}% (always predicting the most frequent class gives {:.2f}%)",
                    100 * *accuracy, 100 * baseline);
  }
  fmt::println("{}", options.json ? result.dump() : text);
}

void runPredictCommand(Session& session) {
  auto& [options, instance, preprocessing] = session;
  WeightSamples samples;
  if (!options.samples.empty()) {
    withErrorLocation(options.samples, [&] {
      Safetensors file = readSafetensors(readFile(options.samples));
      samples = {instance.model, file, ""};
      if (!options.resetPreprocessing) preprocessing = file.metadata[checkpoint_key::preprocessing];
    });
  }
  DataLoader loader(instance.model, options, preprocessing);
  Dataset data = loader.loadDataset(options.data, Purpose::Predict);
  std::vector<NamedArray> outputs =
      samples.size() > 0 ? samples.predictDataset(instance, data) : predictDataset(instance, data);
  for (size_t i = 0; const abi::Tensor* output : getTensors(instance.model, Role::Output))
    if (samples.size() == 0)
      outputs[i].array = outputs[i].array.convertTo(getDeclaredType(*output).type), ++i;
  requireDataUnchanged();
  writeArrays(options.output, outputs,
              {{"file", data.rowNames},
               {"class", getPredictedClassNames(instance.model, loader.preprocessing, outputs)}});
}

void runGradCommand(Session& session) {
  Dataset data = loadLabeledData(session);
  std::vector<NamedArray> gradients = computeMeanGradients(session.instance, data);
  requireDataUnchanged();
  writeArrays(session.options.output, gradients);
}

}  // namespace onnxc::runtime
