// Parses numbers with any locale's decimal and grouping marks.
#pragma once

#include <optional>
#include <string_view>

namespace onnxc::runtime {

/// Parses a finite number, with `decimalMark` (a point or a comma) before any fraction. The other
/// mark, a space or an apostrophe may separate groups of three digits.
std::optional<double> parseNumber(std::string_view text, char decimalMark);

}  // namespace onnxc::runtime
