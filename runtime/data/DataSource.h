// An array from the user's files, with the origin of each value for error messages.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

inline const std::string targetName = "target";

struct Origin {
  std::string location;  ///< Such as `train.csv:418`.
  std::string subject;   ///< Such as `column "digit"`.
};

struct DataSource {
  std::string path;
  Array array;
  /// Empty if the row index is the best description.
  std::function<Origin(int64_t row, int64_t indexInRow)> getOrigin;
  std::vector<std::string> rowNames;  ///< The file of each row, if each has its own.
  bool isBroadcast = false;           ///< The array's one row is used for every row.
  /// Identifies a row for --valid-split, where `array` also depends on other rows or on flags.
  std::function<uint64_t(int64_t row)> hashRow;

  // These transformations apply a batch at a time, so that the data is never expanded in memory.
  /// For each column of `array`, the width of its one-hot encoding, or 0. Empty if all are 0.
  std::vector<int64_t> oneHotWidths;
  double scale = 1;
  bool isShifted = false;          ///< Each position's label is the next one along the last axis.
  std::optional<Array> labelMask;  ///< With `isShifted`, 0 where a value is padding.
};

/// By the name of the input that each is for, or `targetName`.
using DataSources = std::map<std::string, DataSource>;

}  // namespace onnxc::runtime
