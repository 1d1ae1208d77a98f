// The commands that describe the compiled model: info and profile.
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "runtime/host/Console.h"
#include "runtime/trainer/Commands.h"
#include "runtime/trainer/DataLoader.h"
#include "runtime/trainer/Evaluation.h"

namespace onnxc::runtime {
namespace {

using Json = nlohmann::ordered_json;

void printJson(const Json& value) {
  fmt::println("{}", value.dump(2, ' ', false, Json::error_handler_t::replace));
}

Json describeTensors(const abi::Model& model, Role role) {
  Json list = Json::array();
  for (const abi::Tensor* tensor : getTensors(model, role))
    list.push_back({{"name", tensor->name},
                    {"type", getDeclaredType(*tensor).name},
                    {"shape", getShape(*tensor)}});
  return list;
}

void printTensors(const std::string& title, const Json& tensors) {
  if (tensors.empty()) return;
  fmt::println("\n{}", title);
  size_t width = 0;
  for (const Json& tensor : tensors)
    width = std::max(width, tensor["name"].get<std::string>().size());
  for (const Json& tensor : tensors)
    fmt::println("  {:{}}  {} {}", escapeControlCharacters(tensor["name"].get<std::string>()),
                 width, tensor["type"].get<std::string>(),
                 formatShape(tensor["shape"].get<Shape>()));
}

}  // namespace

void runInfoCommand(Session& session) {
  Instance& instance = session.instance;
  const abi::Model& model = instance.model;
  StringList losses;
  for (const abi::Objective& objective : model.objectives) losses.emplace_back(objective.loss);
  std::map<std::string, double> hyperparameters;
  for (const abi::Tensor* tensor :
       getTensors(model, Role::Hyperparameter))  // 0.9, not 0.899999976.
    hyperparameters[tensor->name] = std::stod(fmt::to_string(instance.getScalar<float>(tensor)));
  int64_t parameters = 0;
  for (const abi::Tensor* tensor : getTensors(model, Role::Parameter))
    parameters += getElementCount(tensor->shape);

  Json info{model.createGpuExecutor ? Json{"gpu", fmt::format("sm_{}", model.gpuCapability)}
                                    : Json{"cpu", model.cpu},
            {"batch", model.batch},
            {"losses", losses},
            {"optimizer", losses.empty() ? "none" : model.optimizer},
            {"hyperparameters", hyperparameters},
            {"parameter_count", parameters},
            {"memory_bytes", model.arenaBytes},
            {"kernels_per_step", losses.empty() ? 0 : model.objectives.items[0].step.count}};
  constexpr std::pair<const char*, Role> groups[] = {
      {"inputs", Role::Input},         {"targets", Role::Target}, {"outputs", Role::Output},
      {"parameters", Role::Parameter}, {"frozen", Role::Frozen},  {"statistics", Role::Statistic}};
  if (!session.options.json)
    for (const auto& [key, value] : info.items())
      fmt::println("{:17} {}", key, value.is_string() ? value.get<std::string>() : value.dump());
  for (auto [title, role] : groups) {
    info[title] = describeTensors(model, role);
    if (!session.options.json) printTensors(title, info[title]);
  }
  if (session.options.json) printJson(info);
}

void runProfileCommand(Session& session) {
  auto& [options, instance, preprocessing] = session;
  const abi::Model& model = instance.model;
  const abi::Objective* objective = model.objectives.count > 0 ? model.objectives.items : nullptr;
  if (!options.data.empty()) {
    auto purpose = objective ? Purpose::Evaluate : Purpose::Predict;
    Dataset data = DataLoader(model, options, preprocessing).loadDataset(options.data, purpose);
    data.rows.resize(std::min<size_t>(data.rows.size(), getBatchRowCount(model)));
    data.stageRows(instance, data.rows);
    objective = data.objective;
  }
  // With a learning rate of 0, the weights cannot diverge while the one batch is repeated.
  instance.setScalar(findTensor(model, Role::Hyperparameter, "lr"), 0.0F);
  std::vector<KernelTime> times =
      timeKernels(instance, objective ? objective->step : model.predict, 1);

  abi::Launch sum{.name = objective ? "one step" : "one prediction"};
  double total = 0;
  Json kernels = Json::array();
  for (auto [launch, seconds] : times) {
    total += seconds, sum.flops += launch->flops, sum.bytes += launch->bytes,
        sum.taskCount += launch->taskCount;
    kernels.push_back({{"name", launch->name},
                       {"seconds", seconds},
                       {"flops", launch->flops},
                       {"bytes", launch->bytes},
                       {"tasks", launch->taskCount}});
  }
  if (options.json) return printJson({{"seconds", total}, {"kernels", kernels}});

  times.push_back({&sum, total});
  fmt::println("{:>10} {:>6} {:>8} {:>7} {:>6}  kernel", "us", "share", "GFLOP/s", "GB/s", "tasks");
  for (auto [launch, seconds] : times) {
    auto getGigaRate = [&](int64_t amount) { return static_cast<double>(amount) / seconds / 1e9; };
    fmt::println("{:10.2f} {:5.1f}% {:8.1f} {:7.1f} {:6}  {}", seconds * 1e6, 100 * seconds / total,
                 getGigaRate(launch->flops), getGigaRate(launch->bytes), launch->taskCount,
                 escapeControlCharacters(launch->name));
  }
}

}  // namespace onnxc::runtime
