// Parses numbers with any locale's decimal and grouping marks.
#include "runtime/formats/NumberParser.h"

#include <fast_float/fast_float.h>

#include <cmath>
#include <string>

namespace onnxc::runtime {
namespace {

std::optional<double> parseUngrouped(std::string_view text, char decimalMark) {
  using fast_float::chars_format;
  fast_float::parse_options options(chars_format::general | chars_format::allow_leading_plus,
                                    decimalMark);
  double value = 0;
  auto [next, error] = fast_float::from_chars_advanced(text.begin(), text.end(), value, options);
  bool underflows = error == std::errc::result_out_of_range && value == 0;
  if ((error != std::errc() && !underflows) || next != text.end() || !std::isfinite(value))
    return {};
  return value;
}

}  // namespace

std::optional<double> parseNumber(std::string_view text, char decimalMark) {
  if (auto value = parseUngrouped(text, decimalMark)) return value;

  std::string ungrouped;
  auto consume = [&](std::string_view prefix) {
    if (!text.starts_with(prefix)) return false;
    text.remove_prefix(prefix.size());
    return true;
  };
  auto copyDigits = [&] {
    size_t count = std::min(text.find_first_not_of("0123456789"), text.size());
    ungrouped += text.substr(0, count);
    text.remove_prefix(count);
    return count;
  };
  if (consume("-") || consume("\u2212")) ungrouped = "-";
  bool startsWithZero = text.starts_with('0');
  if (size_t digitCount = copyDigits(); digitCount >= 1 && digitCount <= 3 && !startsWithZero)
    while (consume(decimalMark == '.' ? "," : ".") || consume(" ") || consume("\u00A0") ||
           consume("\u202F") || consume("'"))
      if (copyDigits() != 3) return {};
  return parseUngrouped(ungrouped += text, decimalMark);
}

}  // namespace onnxc::runtime
