// A training run as one self-contained HTML page.
#pragma once

#include "runtime/trainer/MetricsLogger.h"

namespace onnxc::runtime {

struct Report {
  /// Computes the confusion matrix on `data`, if the model predicts one class for each row.
  void countConfusion(Instance& instance, const Dataset& data, const StringList& classNames);
  std::string renderHtml() const;

  std::string title;
  StringList details;
  std::vector<LogRecord> history;
  std::vector<KernelTime> kernels;

  std::string confusionTitle;
  StringList classes;
  std::vector<int64_t> confusion;  ///< [true class, predicted class]
};

}  // namespace onnxc::runtime
