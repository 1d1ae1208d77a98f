// Parses CSV files, detecting their dialect. Quoting follows RFC 4180.
#include "runtime/formats/Csv.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <ranges>
#include <set>

#include "runtime/formats/NumberParser.h"
#include "runtime/formats/Utf8.h"

namespace onnxc::runtime {
namespace {

using Record = std::vector<std::string_view>;

std::string_view trimSpaces(std::string_view text) {
  for (size_t previousSize = 0; previousSize != text.size();) {
    previousSize = text.size();
    for (std::string_view space : {" ", "\t", "\u00A0"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

size_t countNonEmptyCells(const Record& record) {
  return record.size() - std::ranges::count(record, "");
}

/// Splits text into records, and unquotes cells in place.
class RecordReader {
 public:
  RecordReader(std::string& text, char delimiter)
      : next(text.data()), end(next + text.size()), delimiter(delimiter) {}

  /// Reads the next non-empty record. An unclosed quote extends to the end of the text.
  bool readRecord(Record& record) {
    for (emptyRowLine = 0; next < end;) {
      record.clear();
      line = nextLine;
      bool isQuoted = *next == '"';
      do record.push_back(readCell());
      while (consume(delimiter));
      // Python's csv module writes \r\r\n on Windows, unless the file is opened with newline="".
      if (std::string_view(next, end).starts_with("\r\r\n")) ++next;
      consume('\r');
      consume('\n');
      ++nextLine;
      if (countNonEmptyCells(record) > 0 || (isSingleColumn && isQuoted) || hasUnbalancedQuote)
        return true;
      if (!emptyRowLine && (isSingleColumn || record.size() > 1)) emptyRowLine = line;
    }
    record.clear();
    return false;
  }

  bool isSingleColumn = false;  ///< Then an empty line, or "", is a row with a missing value.
  int64_t line = 0;             ///< The first line of the last record.
  int64_t emptyRowLine = 0;     ///< Of the first row of empty cells that the last `read` skipped.
  int64_t nextLine = 1;
  bool hasUnbalancedQuote = false;

 private:
  bool consume(char expected) { return next < end && *next == expected && ++next; }

  std::string_view readCell() {
    while (consume(' ')) continue;
    char *start = next, *out = next;
    int64_t firstLine = nextLine;
    // A doubled quote stands for one, and a single one ends the quoting.
    for (bool isOpen = consume('"'); isOpen;) {
      if (next == end) {
        hasUnbalancedQuote = true;
        break;
      }
      char c = *next++;
      isOpen = c != '"' || consume('"');
      nextLine += c == '\n' || (c == '\r' && (next == end || *next != '\n'));
      if (isOpen) *out++ = c;
    }
    char* unquoted = out;
    while (next < end && *next != delimiter && *next != '\r' && *next != '\n') *out++ = *next++;
    // Text after the closing quote shows that it was the opening quote of a later row.
    hasUnbalancedQuote |= nextLine > firstLine && !trimSpaces({unquoted, out}).empty();
    return trimSpaces({start, out});
  }

  char *next, *end;
  char delimiter;
};

struct Dialect {
  char delimiter = ',';
  size_t width = 1;
};

/// The delimiter that splits most of the first records into equally many cells. The comma loses
/// ties, since it is then a decimal mark.
Dialect findDialect(std::string_view text) {
  constexpr size_t sampleBytes = 1 << 20, sampleRecords = 64;
  Dialect best;
  size_t maxVotes = 0;
  for (char delimiter : {'\t', ';', '|', ','}) {
    std::string sample(text.substr(0, sampleBytes));
    RecordReader reader(sample, delimiter);
    std::map<size_t, size_t> votes;
    Record record;
    size_t recordCount = 0;
    for (; recordCount < sampleRecords && reader.readRecord(record); ++recordCount)
      ++votes[record.size()];
    for (auto [width, count] : votes)
      if (width > 1 && count > maxVotes && 4 * count >= recordCount)
        best = {delimiter, width}, maxVotes = count;
  }
  return best;
}

bool isNumeric(std::string_view cell) { return parseNumber(cell, '.') || parseNumber(cell, ','); }

/// Whether a quoted cell holds the end of its own row and the start of a later one, as between two
/// ditto marks or inch marks. Such text has the record's pattern of numbers and other cells.
bool containsOtherRows(const Record& record, char delimiter) {
  auto splitLine = [&](std::string_view line) {
    Record parts;
    for (auto part : std::views::split(line, delimiter))
      parts.push_back(trimSpaces({part.begin(), part.end()}));
    return parts.empty() ? Record{""} : parts;
  };
  for (size_t column = 0; column < record.size(); ++column) {
    std::string_view cell = record[column];
    size_t firstEnd = cell.find_first_of("\r\n");
    if (firstEnd == cell.npos) continue;
    Record other = splitLine(cell.substr(cell.find_last_of("\r\n") + 1));
    if (other.size() != column + 1) continue;
    other.append_range(splitLine(cell.substr(0, firstEnd)) | std::views::drop(1));
    other[column] = cell;
    if (std::ranges::equal(record, other, {}, isNumeric, isNumeric) &&
        std::ranges::any_of(other, isNumeric))
      return true;
  }
  return false;
}

std::optional<double> parseBoolean(std::string_view cell) {
  if (cell == "True" || cell == "TRUE" || cell == "true") return 1;
  if (cell == "False" || cell == "FALSE" || cell == "false") return 0;
  return {};
}

bool isMissing(std::string_view cell) {
  static const std::set<std::string_view> spellings{"",    "NA",   "N/A",  "n/a", "#N/A", "NaN",
                                                    "nan", "null", "NULL", "?",   "<NA>"};
  return spellings.contains(cell);
}

}  // namespace

Csv::Csv(std::string filePath, const Bytes& file, CsvOptions options)
    : path(std::move(filePath)),
      buffer(std::make_shared<std::string>(toUtf8(file).view())),
      decimalMark(options.decimalMark) {
  if (buffer->find('\0') != std::string::npos)
    fail("the file is not .npz, .npy, .safetensors, IDX, or CSV text in UTF-8");
  Dialect dialect = findDialect(*buffer);
  RecordReader reader(*buffer, dialect.delimiter);
  reader.isSingleColumn = dialect.width == 1;
  delimiter = reader.isSingleColumn ? '\0' : dialect.delimiter;
  Record record;
  // A spreadsheet pads a title with empty cells, so a header is a row that is mostly non-empty.
  // pandas leaves the name of its index empty.
  auto isTitle = [&] {
    size_t count = countNonEmptyCells(record);
    return count == 0 || count + (record[0].empty() && dialect.width == 2) <= dialect.width / 2;
  };
  bool hasRecord = reader.readRecord(record);
  while (hasRecord && !options.noHeader && isTitle()) hasRecord = reader.readRecord(record);
  readHeader(record, reader.line, options.noHeader);
  if (!options.noHeader) hasRecord = reader.readRecord(record);

  for (; hasRecord; hasRecord = reader.readRecord(record)) {
    lines.push_back(reader.line);
    if (!emptyRowLine) emptyRowLine = reader.emptyRowLine;
    bool isMultiline = reader.nextLine > reader.line + 1;
    if (reader.hasUnbalancedQuote || (isMultiline && containsOtherRows(record, dialect.delimiter)))
      failAt(formatRowLocation(getRowCount() - 1),
             "a quote is opened and never closed in this row; enclose its cell in quotes, and "
             "double each quote inside");
    while (record.size() > width && record.back().empty()) record.pop_back();
    if (record.size() != width)
      failAt(formatRowLocation(getRowCount() - 1), "the row has {} cells, but the header has {}",
             record.size(), width);
    cells.insert(cells.end(), record.begin(), record.end());
  }
  if (getRowCount() == 0) fail("the file has no rows of data");
}

void Csv::readHeader(std::span<const std::string_view> names, int64_t line, bool noHeader) {
  while (!names.empty() && names.back().empty()) names = names.first(names.size() - 1);
  width = names.size();
  bool isData = !noHeader, countsFromZero = true;  // pandas numbers unnamed columns from 0.
  for (std::string_view name : names) {
    isData &= isNumeric(name);
    countsFromZero &= name == std::to_string(header.size());
    header.push_back(noHeader || name.empty() ? std::to_string(header.size() + 1)
                                              : std::string(name));
    indices.emplace(header.back(), header.size() - 1);
  }
  hasUnnamedFirstColumn = !noHeader && !names.empty() && names[0].empty();
  if (isData && !countsFromZero)
    failAt(
        formatLocation(line),
        "the first row holds numbers, not names; pass --no-header to name the columns 1, 2, 3...");
}

std::optional<size_t> Csv::findColumn(const std::string& name) const {
  size_t count = indices.count(name);
  if (count > 1) fail("{} columns are named \"{}\"; rename all but one", count, name);
  return count == 1 ? std::optional(indices.find(name)->second) : std::nullopt;
}

// 1.5 and 1,5 each show which mark the file uses. 1.500 and 1,500 do not.
char Csv::inferDecimalMark(std::span<const size_t> numericColumns, char defaultMark) {
  if (decimalMark) return decimalMark;
  int64_t pointCount = 0, commaCount = 0, ambiguousPointCount = 0;
  for (int64_t row = 0; row < getRowCount() && pointCount + commaCount < 1000; ++row) {
    for (size_t column : numericColumns) {
      std::string_view value = getCell(row, column);
      if (value.find_first_of(".,") == value.npos) continue;
      bool withPoint = parseNumber(value, '.').has_value(),
           withComma = parseNumber(value, ',').has_value();
      pointCount += withPoint && !withComma;
      commaCount += withComma && !withPoint;
      ambiguousPointCount += withPoint && withComma && value.contains('.');
    }
  }
  // Where commas delimit, a point seldom groups thousands, whatever a quoted cell suggests.
  bool favorsPoint = delimiter == ',' || (delimiter == 0 && !defaultMark);
  if (pointCount + commaCount > 0)
    decimalMark = commaCount > pointCount ? ',' : '.';
  else
    decimalMark = favorsPoint && ambiguousPointCount > 0 && !defaultMark ? '.' : defaultMark;
  if (!decimalMark) ambiguousMarks = ".,";
  if (decimalMark == ',' && favorsPoint && defaultMark != ',') ambiguousMarks = ".";
  return *ambiguousMarks ? '\0' : decimalMark;
}

bool Csv::isNumber(int64_t row, size_t column) const { return isNumeric(getCell(row, column)); }

std::string_view Csv::readText(int64_t row, size_t column) const {
  std::string_view value = getCell(row, column);
  if (isMissing(value))
    failAt(formatRowLocation(row), "column \"{}\" is {}; fill in the value, or remove the row",
           header[column], value.empty() ? "empty" : fmt::format("\"{}\"", value));
  return value;
}

double Csv::readNumber(int64_t row, size_t column) const {
  std::string_view value = getCell(row, column);
  std::optional<double> parsed = parseNumber(value, decimalMark ? decimalMark : '.');
  if (!parsed) parsed = parseBoolean(value);
  if (!parsed)
    failAt(formatRowLocation(row),
           "column \"{0}\" is \"{1}\", which is not a number; correct it, or name the column in "
           "--categorical or --ignore",
           header[column], readText(row, column));
  if (*ambiguousMarks && value.find_first_of(ambiguousMarks) != value.npos &&
      parseNumber(value, '.').value_or(*parsed) != parseNumber(value, ',').value_or(*parsed))
    failAt(formatRowLocation(row),
           "column \"{}\" is \"{}\", where the mark may separate decimals or thousands; pass "
           "--decimal point or --decimal comma",
           header[column], value);
  return *parsed;
}

int64_t Csv::readInteger(int64_t row, size_t column) const {
  std::string_view value = getCell(row, column);
  int64_t integer = 0;
  auto [next, error] = std::from_chars(value.begin(), value.end(), integer);
  if (error == std::errc() && next == value.end()) return integer;
  double parsed = readNumber(row, column);
  if (parsed != std::trunc(parsed) || std::abs(parsed) >= 0x1p53)
    failAt(formatRowLocation(row), "column \"{}\" is {}, but must be {}", header[column], value,
           parsed != std::trunc(parsed) ? "an integer" : "an int64 written with all its digits");
  return static_cast<int64_t>(parsed);
}

std::string quoteCsvCell(std::string_view text) {
  std::string cell = "\"";
  if (text.find_first_of("=+-@\t\r") == 0 && !parseNumber(text, '.')) cell += '\'';
  for (char c : text) cell.append(c == '"' ? 2 : 1, c);
  return cell += '"';
}

}  // namespace onnxc::runtime
