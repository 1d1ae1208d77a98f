// Writes predictions and gradients in the format that a file's extension names.
#pragma once

#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

/// A text column, which only CSV and TSV files get.
struct TextColumn {
  const char* name;
  std::vector<std::string> cells;  ///< Empty to omit the column.
};

/// Fails if `writeArrays` has no format for the extension.
void requireArrayFormat(const std::string& path);

/// Makes no copy of the arrays.
void writeArrays(const std::string& path, const std::vector<NamedArray>& arrays,
                 const std::vector<TextColumn>& texts = {});

}  // namespace onnxc::runtime
