// Detects table rows and columns that would harm training.
#include "runtime/data/TableChecks.h"

#include <cmath>

#include "runtime/host/Console.h"

namespace onnxc::runtime {
namespace {

/// Half of the columns suffice, since a totals row may average the others or leave them at 0.
bool isTotalsRow(const Csv& table, std::span<const size_t> columns, int64_t candidate) {
  size_t matchCount = 0, comparedCount = 0;
  bool isOutlier = false;
  for (size_t column : columns) {
    double total = table.readNumber(candidate, column), sum = 0, max = 0;
    int64_t termCount = 0;
    for (int64_t row = 0; row < table.getRowCount(); ++row) {
      double value = row == candidate ? 0 : table.readNumber(row, column);
      sum += value, max = std::max(max, std::abs(value)), termCount += value != 0;
    }
    if (sum == 0) continue;
    // The tolerance allows for cells that were rounded after they were added.
    bool matches = termCount >= 2 && std::abs(sum - total) <= 1e-3 * std::abs(sum);
    ++comparedCount, matchCount += matches;
    isOutlier |= matches && std::abs(total) >= 5 * max;
  }
  return isOutlier ? 2 * matchCount >= comparedCount
                   : matchCount >= 2 && 4 * matchCount >= 3 * comparedCount;
}

}  // namespace

void rejectTotalsRow(const Csv& table, std::span<const size_t> numericColumns) {
  for (int64_t row : {table.getRowCount() - 1, int64_t{0}})
    if (table.getRowCount() > 3 && isTotalsRow(table, numericColumns, row))
      failAt(table.formatRowLocation(row),
             "the row holds the sums of the other rows; remove the row, or if it is data, move it "
             "between two others");
}

void reportSuspectColumns(const Csv& table, std::span<const size_t> numericColumns, bool isScaled) {
  constexpr double largeValue = 1000;
  constexpr int64_t minIdRowCount = 20;
  std::vector<std::string> largeColumns;
  for (size_t column : numericColumns) {
    bool countsUp = table.getRowCount() >= minIdRowCount;
    double max = 0, previous = -HUGE_VAL;
    for (int64_t row = 0; row < table.getRowCount(); ++row) {
      double value = table.readNumber(row, column);
      countsUp &= value == std::trunc(value) && value > std::exchange(previous, value);
      max = std::max(max, std::abs(value));
    }
    if (countsUp)
      logMessage("note: column \"{}\" looks like an id; exclude the column with --ignore",
                 table.header[column]);
    else if (max > largeValue && !isScaled)
      largeColumns.push_back(table.header[column]);
  }
  if (!largeColumns.empty())
    logMessage("note: values in {} exceed {}, which slows convergence; try --standardize",
               quoteNames(largeColumns), largeValue);
}

}  // namespace onnxc::runtime
