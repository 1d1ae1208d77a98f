// Logs a training run's metrics as JSON Lines and TensorBoard events, and for the report.
#pragma once

#include <fstream>

#include "runtime/trainer/Evaluation.h"
#include "runtime/trainer/TrainerOptions.h"

namespace onnxc::runtime {

struct LogRecord {
  int64_t step;
  double epoch;  ///< Completed epochs, with a fraction.
  double seconds;
  double loss;  ///< The mean since the previous record.
  double learningRate;
  std::optional<Score> validation;
};

class MetricsLogger {
 public:
  explicit MetricsLogger(const TrainingOptions& options);

  bool isEnabled() const { return hasOutput; }
  /// The first record opens the files, so a run that fails to start does not truncate them.
  void addRecord(const LogRecord& record);

  std::vector<LogRecord> history;

 private:
  void openFiles();
  void addToHistory(const LogRecord& record);

  const TrainingOptions& options;
  bool hasOutput, isOpen = false;
  int64_t recordsPerPoint = 1, lastPointRecordCount = 0;  ///< Of the history.
  std::ofstream log, events;
};

}  // namespace onnxc::runtime
