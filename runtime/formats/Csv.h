// A CSV or TSV file, in any common dialect.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

struct CsvOptions {
  bool noHeader = false;  ///< The columns are then named 1, 2, 3...
  char decimalMark = 0;   ///< 0 to infer it from the cells.
};

/// Detects the delimiter and the header. Skips blank rows, and a title.
class Csv {
 public:
  Csv(std::string path, const Bytes& file, CsvOptions options);

  /// Infers the decimal mark from `numericColumns`, unless the options gave it. `defaultMark`, if
  /// not 0, resolves cells such as 1.500. Returns the mark, or 0 if nothing determined it.
  char inferDecimalMark(std::span<const size_t> numericColumns, char defaultMark);

  int64_t getRowCount() const { return std::ssize(lines); }
  std::string_view getCell(int64_t row, size_t column) const { return cells[row * width + column]; }
  /// With either decimal mark.
  bool isNumber(int64_t row, size_t column) const;
  bool hasColumn(const std::string& name) const { return indices.contains(name); }
  /// Fails if several columns have this name.
  std::optional<size_t> findColumn(const std::string& name) const;

  /// These fail, naming the cell, if it is missing or is not what they return.
  double readNumber(int64_t row, size_t column) const;
  int64_t readInteger(int64_t row, size_t column) const;
  std::string_view readText(int64_t row, size_t column) const;

  /// `path:line`.
  std::string formatRowLocation(int64_t row) const { return formatLocation(lines[row]); }
  std::string formatLocation(int64_t line) const { return fmt::format("{}:{}", path, line); }

  const std::string path;
  std::vector<std::string> header;
  char delimiter = 0;  ///< 0 if there is one column.
  bool hasUnnamedFirstColumn = false;
  /// Of the first row that was skipped before other data because its cells are empty; else 0.
  int64_t emptyRowLine = 0;

 private:
  void readHeader(std::span<const std::string_view> names, int64_t line, bool noHeader);

  std::shared_ptr<std::string> buffer;
  size_t width = 0;
  std::unordered_multimap<std::string, size_t> indices;
  std::vector<std::string_view> cells;
  std::vector<int64_t> lines;
  char decimalMark;
  const char* ambiguousMarks = "";  ///< A cell with one of these must be unambiguous.
};

/// Quotes a cell, and escapes text that a spreadsheet would evaluate as a formula.
std::string quoteCsvCell(std::string_view text);

}  // namespace onnxc::runtime
