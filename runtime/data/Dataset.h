// Validated rows of data, and their staging into batches.
#pragma once

#include <ranges>

#include "runtime/data/Feed.h"

namespace onnxc::runtime {

using RowIndices = std::vector<int64_t>;

struct Dataset {
  /// Stages the rows in `batch`, or this rank's share of them.
  void stageRows(Instance& instance, std::span<const int64_t> batch,
                 const Augmentation& augmentation = {}, RandomGenerator random = {0, 0}) const;

  /// Stages each batch in order, and calls `visit` with its rows.
  void forEachBatch(Instance& instance, auto visit) const {
    for (std::span<const int64_t> batch : std::views::chunk(rows, instance.getBatchSize())) {
      stageRows(instance, batch);
      visit(batch);
    }
  }

  /// The number of rows in full batches. Fails if there is no full batch.
  int64_t countFullBatchRows(const Instance& instance) const {
    int64_t batch = instance.getBatchSize(), fullRowCount = std::ssize(rows) / batch * batch;
    if (fullRowCount == 0)
      fail("--drop-last leaves no batch: the data has {} rows, and a batch has {}", rows.size(),
           batch);
    return fullRowCount;
  }

  /// Fails if the model could not take the last batch.
  void requireLastBatch(const Instance& instance) const {
    int64_t batchSize = instance.getBatchSize(), rowCount = (std::ssize(rows) - 1) % batchSize + 1;
    requireOk(checkRowCount(instance.model, objective, rowCount, batchSize));
  }

  /// The label of each loss element in `selectedRows`, which may be `ignoredLabel`.
  std::vector<int64_t> readLabels(std::span<const int64_t> selectedRows) const;

  bool hasShiftedLabels() const { return !feeds.empty() && feeds.back().source->isShifted; }
  /// Whether any loss element has a label and a positive weight.
  bool hasLossTerms() const;
  /// Covers every feed, but not the choice of `rows`.
  uint64_t hashContents() const;

  std::vector<Feed> feeds;  ///< The target's, if there is one, comes last.
  const abi::Objective* objective = nullptr;
  RowIndices rows;
  int64_t length = 0;  ///< Of the sequences, if the model has a length axis.
  std::vector<std::string> rowNames;
  std::map<std::string, double> outputScales;  ///< Predictions are divided by these.
};

}  // namespace onnxc::runtime
