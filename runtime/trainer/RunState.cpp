// A training run's progress, and the checkpoints from which it resumes.
#include "runtime/trainer/RunState.h"

#include <nlohmann/json.hpp>

#include "runtime/host/FileSystem.h"
#include "runtime/portable/Checkpoint.h"

namespace onnxc::runtime {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(RunState, rows, seed, step, epoch, row, bestLoss,
                                                bestEpoch, modelHash, dataHash, splitHash,
                                                validationHash, splitsByContent)

constexpr const char *runStateKey = "run", *bestModelArray = "run/best_model";
constexpr const char* samplesPrefix = "run/samples/";

RunState RunState::readCheckpoint(const std::string& path, Instance& instance) {
  Safetensors saved = withErrorLocation(path, [&] {
    Bytes file = readFile(path);
    requireOk(loadCheckpoint(instance, file));
    return readSafetensors(file);
  });
  if (!saved.metadata.contains(runStateKey))
    failAt(path,
           "the checkpoint has no training progress, since a library wrote it; start from it with "
           "--weights");
  auto state = nlohmann::json::parse(saved.metadata[runStateKey]).get<RunState>();
  state.preprocessing = saved.metadata[checkpoint_key::preprocessing];
  for (const auto& [name, array] : saved.arrays)
    if (name == bestModelArray) state.bestModel = array.bytes.view();
  if (std::ranges::any_of(saved.arrays,
                          [](auto& array) { return array.name.starts_with(samplesPrefix); }))
    state.samples = withErrorLocation(
        path, [&] { return WeightSamples(instance.model, saved, samplesPrefix); });
  return state;
}

void RunState::requireSameRun(const RunState& current) {
  auto requireSameHash = [](uint64_t& saved, uint64_t hash, const char* difference) {
    if (saved != 0 && hash != 0 && saved != hash)
      fail(
          "--resume cannot continue the run with {}; --weights starts a new run from the "
          "checkpoint",
          difference);
    if (hash != 0) saved = hash;
  };
  requireSameHash(modelHash, current.modelHash, "another model or loss");
  if (rows != 0 && rows != current.rows && dataHash != current.dataHash)
    fail(
        "the run was over {} rows, but the data has {}; --weights starts a new run from the "
        "checkpoint",
        rows, current.rows);
  requireSameHash(dataHash, current.dataHash, "other --data, or other preprocessing of it");
  requireSameHash(splitHash, current.splitHash,
                  "another split, from --valid-split and --no-shuffle");
  requireSameHash(validationHash, current.validationHash, "other --valid data");
  rows = current.rows;
}

void RunState::writeCheckpoint(const std::string& path, Instance& instance) const {
  std::vector<NamedArray> arrays;
  if (samples.size() > 0) arrays = samples.toArrays(instance.model, samplesPrefix);
  if (!bestModel.empty())
    arrays.push_back({bestModelArray,
                      {DataType::U8, {std::ssize(bestModel)}, Bytes(std::string_view(bestModel))}});
  std::vector<ExtraArray> extras;
  for (const NamedArray& array : arrays)
    extras.push_back({getArrayHeader(array), array.array.bytes.view()});
  std::string json = nlohmann::json(*this).dump();
  MetadataEntry metadata[] = {{checkpoint_key::preprocessing, preprocessing}, {runStateKey, json}};
  writeFile(path, [&](Writer out) {
    requireOk(saveCheckpoint(instance, {metadata, std::ssize(metadata)},
                             {extras.data(), std::ssize(extras)}, out));
  });
}

}  // namespace onnxc::runtime
