// Divides a dataset's rows between training and validation, for --valid-split.
#pragma once

#include "runtime/data/Dataset.h"

namespace onnxc::runtime {

struct Split {
  RowIndices training, validation;
};

enum class SplitMethod : uint8_t {
  ByContent,  ///< By a hash of each row's inputs, whatever the seed, the order and the other rows.
  LastRows,
  ByIndex,  ///< By a fixed permutation. Only runs that began before `ByContent` continue with it.
};

/// Holds out about `fraction` of the rows. Fails if either side would be empty.
Split splitRows(const Dataset& data, double fraction, SplitMethod method);

}  // namespace onnxc::runtime
