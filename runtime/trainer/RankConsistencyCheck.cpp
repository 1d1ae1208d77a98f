// Compares the model, data, state and flags of all ranks before training starts.
#include "runtime/trainer/RankConsistencyCheck.h"

#include <fmt/ranges.h>

#include "runtime/distributed/ProcessGroup.h"
#include "runtime/portable/Checkpoint.h"

namespace onnxc::runtime {

static void requireSame(const char* description, const auto&... values) {
  std::string text = fmt::to_string(std::tie(values...));
  getProcessGroup().requireSame(description, std::array{std::string_view(text)});
}

void requireConsistentRanks(Instance& instance, const Options& options, const RunState& state,
                            int64_t lastStep, const Dataset& training, const Dataset* validation) {
  const abi::Model& model = instance.model;
  requireSame("trainer and CPU type", std::string_view(model.cpu ? model.cpu : ""),
              model.arenaBytes, model.globalBatch, model.accumulation,
              training.objective->step.count);

  std::vector<std::string_view> data{state.preprocessing};
  for (const Dataset* dataset : {&training, validation ? validation : &training})
    for (const Feed& feed : dataset->feeds) data.push_back(feed.source->array.bytes.view());
  getProcessGroup().requireSame("data", data);

  std::string checkpoint =
      writeToString([&](Writer out) { requireOk(saveCheckpoint(instance, {}, {}, out)); });
  getProcessGroup().requireSame("weights, seed and optimizer settings",
                                std::array{std::string_view(checkpoint)});

  const auto& [kind, warmup, minRate, stepSize, gamma] = options.training.schedule;
  const auto& [flip, crop] = options.training.augmentation;
  requireSame("flags", state.step, lastStep, state.rows, state.splitHash, options.noShuffle,
              options.dropLast, options.training.patience, validation != nullptr, flip, crop,
              static_cast<int>(kind), warmup, minRate, stepSize, gamma);
}

}  // namespace onnxc::runtime
