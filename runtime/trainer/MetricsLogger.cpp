// Logs a training run's metrics as JSON Lines and TensorBoard events, and for the report.
#include "runtime/trainer/MetricsLogger.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "runtime/formats/TensorBoard.h"

namespace onnxc::runtime {
namespace {

void writeAndFlush(std::ofstream& stream, const std::string& path, const std::string& bytes) {
  if (!(stream << bytes << std::flush)) failAt(path, "cannot write: {}", std::strerror(errno));
}

}  // namespace

MetricsLogger::MetricsLogger(const TrainingOptions& options)
    : options(options),
      hasOutput(!options.log.empty() || !options.tensorBoard.empty() || !options.report.empty()) {}

void MetricsLogger::openFiles() {
  if (!options.log.empty()) log.open(options.log, options.resume ? std::ios::app : std::ios::trunc);
  if (options.tensorBoard.empty()) return;
  std::error_code ignored;  // The first write reports it.
  std::filesystem::create_directories(options.tensorBoard, ignored);
  events.open(fmt::format("{}/events.out.tfevents.{}.onnxc.{}", options.tensorBoard,
                          std::time(nullptr), getpid()));
  writeAndFlush(events, options.tensorBoard, tensorboard::encodeVersionEvent());
}

void MetricsLogger::addRecord(const LogRecord& record) {
  if (!std::exchange(isOpen, true)) openFiles();
  std::vector<std::pair<std::string, double>> scalars{{"loss", record.loss},
                                                      {"lr", record.learningRate}};
  if (record.validation) {
    scalars.emplace_back("valid_loss", record.validation->loss);
    if (auto accuracy = record.validation->accuracy)
      scalars.emplace_back("valid_accuracy", *accuracy);
  }
  if (!options.log.empty()) {
    nlohmann::ordered_json line{
        {"step", record.step}, {"epoch", record.epoch}, {"seconds", record.seconds}};
    for (const auto& [name, value] : scalars) line[name] = value;
    writeAndFlush(log, options.log, line.dump() + '\n');
  }
  if (!options.tensorBoard.empty())
    writeAndFlush(events, options.tensorBoard,
                  tensorboard::encodeScalarEvent(record.step, scalars));
  if (!options.report.empty()) addToHistory(record);
}

/// Merges adjacent points as the run grows, to bound the memory and the report's size.
void MetricsLogger::addToHistory(const LogRecord& record) {
  constexpr size_t maxPointCount = 2048;
  auto mergeRecords = [](const LogRecord& earlier, LogRecord later, double fraction) {
    later.loss = std::lerp(earlier.loss, later.loss, fraction);
    if (!later.validation) later.validation = earlier.validation;
    return later;
  };
  if (lastPointRecordCount > 0 && lastPointRecordCount < recordsPerPoint) {
    history.back() =
        mergeRecords(history.back(), record, 1.0 / static_cast<double>(++lastPointRecordCount));
    return;
  }
  if (history.size() == maxPointCount) {
    for (size_t i = 0; i < maxPointCount / 2; ++i)
      history[i] = mergeRecords(history[2 * i], history[2 * i + 1], 0.5);
    history.resize(maxPointCount / 2);
    recordsPerPoint *= 2;
  }
  history.push_back(record);
  lastPointRecordCount = 1;
}

}  // namespace onnxc::runtime
