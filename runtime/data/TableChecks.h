// Detects table rows and columns that would harm training.
#pragma once

#include "runtime/formats/Csv.h"

namespace onnxc::runtime {

/// Fails if the first or the last row holds the sums of the others, as a spreadsheet's totals do.
void rejectTotalsRow(const Csv& table, std::span<const size_t> numericColumns);

/// Warns about columns that look like ids, and about large unscaled values.
void reportSuspectColumns(const Csv& table, std::span<const size_t> numericColumns, bool isScaled);

}  // namespace onnxc::runtime
