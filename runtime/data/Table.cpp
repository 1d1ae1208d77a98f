// Turns a table's columns into a model's inputs and target.
#include "runtime/data/Table.h"

#include <ranges>
#include <set>

#include "runtime/data/TableChecks.h"
#include "runtime/formats/NumberParser.h"
#include "runtime/host/Console.h"

namespace onnxc::runtime {
namespace {

using NameSet = std::set<std::string>;
using Columns = std::span<const Column>;

size_t getColumnIndex(const Csv& table, const std::string& name) {
  std::optional<size_t> index = table.findColumn(name);
  if (!index) fail("there is no column \"{}\"; there are {}", name, quoteNames(table.header));
  return *index;
}

/// Splits each argument at its commas, except those inside the name of a column.
StringList splitColumnList(const Csv& table, const StringList& arguments) {
  NameSet namesWithCommas;
  for (const std::string& name : table.header)
    if (name.find(',') != name.npos) namesWithCommas.insert(name + ',');
  StringList names;
  for (const std::string& argument : arguments) {
    std::string list = argument + ',';
    for (std::string_view rest = list; !rest.empty();) {
      size_t length = rest.find(',') + 1;
      for (const std::string& name : namesWithCommas)
        if (rest.starts_with(name)) length = name.size();
      if (length > 1) names.emplace_back(rest.substr(0, length - 1));
      rest.remove_prefix(length);
    }
  }
  return names;
}

/// A few words among numbers are errors to report, and do not make a column categorical.
bool isMostlyText(const Csv& table, size_t column) {
  int64_t numberCount = 0;
  for (int64_t row = 0; row < table.getRowCount(); ++row)
    numberCount += table.isNumber(row, column);
  return 2 * numberCount < table.getRowCount();
}

/// Sorted, with numbers in numeric order. In a text column that --categorical names, NA is a
/// category (North America); elsewhere it is a missing value.
StringList listCategories(const Csv& table, size_t column, bool isDeclared) {
  bool allowsNa = isDeclared && isMostlyText(table, column);
  std::set<std::pair<std::optional<double>, std::string_view>> distinct;
  for (int64_t row = 0; row < table.getRowCount(); ++row) {
    std::string_view cell = table.getCell(row, column);
    distinct.emplace(
        parseNumber(allowsNa && cell == "NA" ? cell : table.readText(row, column), '.'), cell);
  }
  StringList categories;
  for (const auto& [number, text] : distinct) categories.emplace_back(text);
  return categories;
}

/// Whether `column` is named after an extra input of the loss, such as `row_weight`.
bool isLossInput(const abi::Model& model, const std::string& column) {
  return column != targetName && findTensor(model, Role::Target, column);
}

//===- Assigning columns to inputs ------------------------------------------------------------===//

/// Categories are one-hot in a float input. An integer input takes their indices, to embed them.
int64_t getOneHotWidth(const Column& column, const abi::Tensor& tensor) {
  bool isOneHot = tensor.role == Role::Input && tensor.elementType == abi::ElementType::F32;
  return isOneHot ? std::ssize(column.categories) : 0;
}

struct Assignment {
  const abi::Tensor* input;
  Columns columns;
  int64_t width, expectedWidth;
};

/// Assigns columns to the inputs in order. The last input gets all remaining columns.
std::vector<Assignment> assignColumns(const abi::Model& model, Columns remaining) {
  std::vector<const abi::Tensor*> inputs = getTensors(model, Role::Input);
  std::vector<Assignment> assignments;
  for (const abi::Tensor* input : inputs) {
    int64_t expectedWidth = getElementCount(getRowShape(model, *input)), width = 0;
    size_t count = 0;
    while (count < remaining.size() && (width < expectedWidth || input == inputs.back()))
      width += std::max<int64_t>(getOneHotWidth(remaining[count++], *input), 1);
    assignments.push_back({input, remaining.first(count), width, expectedWidth});
    remaining = remaining.subspan(count);
  }
  return assignments;
}

bool hasExpectedWidth(const Assignment& assignment) {
  return assignment.width == assignment.expectedWidth;
}

StringList getNames(Columns columns) {
  return {std::from_range, std::views::transform(columns, &Column::name)};
}

//===- Choosing columns -----------------------------------------------------------------------===//

/// The table flags, with their lists split.
struct Selection {
  Selection(const Csv& table, const TableOptions& options)
      : labels(splitColumnList(table, options.labels)),
        columns(splitColumnList(table, options.columns)),
        ignored(std::from_range, splitColumnList(table, options.ignore)),
        categorical(std::from_range, splitColumnList(table, options.categorical)) {}

  StringList labels, columns;
  NameSet ignored, categorical;
};

StringList chooseColumnNames(const Csv& table, const abi::Model& model, const Selection& selection,
                             const StringList& labels) {
  if (!selection.columns.empty()) return selection.columns;
  NameSet excluded = selection.ignored;
  excluded.insert(labels.begin(), labels.end());
  StringList inputs, remainingNames;
  for (const abi::Tensor* input : getTensors(model, Role::Input)) inputs.emplace_back(input->name);
  for (const std::string& name : table.header)
    if (!excluded.contains(name) && !isLossInput(model, name)) remainingNames.push_back(name);
  return std::ranges::is_permutation(inputs, remainingNames) ? inputs : remainingNames;
}

std::vector<Column> chooseColumns(const Csv& table, const abi::Model& model,
                                  const Selection& selection, const StringList& labels) {
  for (const NameSet* names : {&selection.ignored, &selection.categorical})
    for (const std::string& name : *names)
      if (!table.hasColumn(name)) getColumnIndex(table, name);
  std::vector<Column> columns;
  for (const std::string& name : chooseColumnNames(table, model, selection, labels)) {
    Column& column = columns.emplace_back(name);
    if (selection.categorical.contains(name))
      column.categories = listCategories(table, getColumnIndex(table, name), true);
  }
  // pandas and R write their row index as an unnamed first column.
  if (table.hasUnnamedFirstColumn && selection.columns.empty() && !columns.empty() &&
      columns[0].name == table.header[0] &&
      std::ranges::all_of(assignColumns(model, Columns(columns).subspan(1)), hasExpectedWidth))
    columns.erase(columns.begin());
  return columns;
}

void requireSameColumns(const Selection& selection, Columns saved) {
  auto requireSame = [](bool isSame, const char* flag, const std::string& savedChoice) {
    if (!isSame)
      fail(
          "{} conflicts with the weights, which were trained with {}; --reset-preparation discards "
          "that setting",
          flag, savedChoice);
  };
  requireSame(selection.columns.empty() || selection.columns == getNames(saved), "--columns",
              quoteNames(getNames(saved)));
  for (const auto& [name, moments, categories] : saved) {
    requireSame(!selection.ignored.contains(name), "--ignore",
                fmt::format("the column \"{}\"", name));
    requireSame(!selection.categorical.contains(name) || !categories.empty(), "--categorical",
                fmt::format("numbers in \"{}\"", name));
  }
}

/// Categories that only this table defines give the model's indices only if none is missing.
void requireAllCategories(const Assignment& assignment) {
  const abi::Tensor& input = *assignment.input;
  for (const auto& [name, moments, categories] : assignment.columns)
    if (!categories.empty() && input.indexingNode && std::ssize(categories) < input.indexLimit)
      fail(
          "column \"{}\" has {} categories, but node \"{}\" has {} entries, and the model has no "
          "saved categories to give their indices; pass --weights from training, or give indices",
          name, categories.size(), input.indexingNode, input.indexLimit);
}

void planTable(const Csv& table, const abi::Model& model, const Selection& selection,
               bool isTraining, Preprocessing& preprocessing) {
  const StringList& labels = selection.labels;
  if (labels.size() == 1 && preprocessing.labels.empty() && preprocessing.classes.empty() &&
      table.hasColumn(labels[0])) {
    size_t index = getColumnIndex(table, labels[0]);
    bool isDeclared = selection.categorical.contains(labels[0]);
    if (isDeclared || isMostlyText(table, index))
      preprocessing.defineClasses(listCategories(table, index, isDeclared), model, isTraining);
  }
  if (!labels.empty()) preprocessing.labels = labels;

  if (!preprocessing.columns.empty()) return requireSameColumns(selection, preprocessing.columns);
  preprocessing.columns = chooseColumns(table, model, selection, preprocessing.labels);
  if (!isTraining)
    std::ranges::for_each(assignColumns(model, preprocessing.columns), requireAllCategories);
}

//===- Reading values -------------------------------------------------------------------------===//

/// A column's cells as numbers: values, or indices of categories.
class ColumnReader {
 public:
  ColumnReader(const Csv& table, const Column& column)
      : table(table), column(column), index(getColumnIndex(table, column.name)) {
    for (const std::string& category : column.categories) indices.emplace(category, indices.size());
  }

  void appendValue(int64_t row, bool isInteger, std::string& values) const {
    if (isInteger)
      return appendBytes(values,
                         indices.empty() ? table.readInteger(row, index) : findCategoryIndex(row));
    appendBytes(values, indices.empty() ? table.readNumber(row, index)
                                        : static_cast<double>(findCategoryIndex(row)));
  }

 private:
  int64_t findCategoryIndex(int64_t row) const {
    auto found = indices.find(table.getCell(row, index));
    if (found == indices.end())
      failAt(table.formatRowLocation(row),
             "column \"{}\" is \"{}\", but the model was trained with {}", column.name,
             table.readText(row, index), quoteNames(column.categories));
    return found->second;
  }

  const Csv& table;
  const Column& column;
  size_t index;
  std::unordered_map<std::string_view, int64_t> indices;
};

/// Hashes a category by its name, since its index changes when other categories appear.
auto makeRowHasher(const Array& values, Columns columns) {
  return [values, columns = std::vector(columns.begin(), columns.end())](int64_t row) {
    uint64_t hash = 0;
    for (int64_t i = row * std::ssize(columns); const Column& column : columns) {
      double value = values[i++];
      hash = column.categories.empty()
                 ? hashValues(std::array{value}, hash)
                 : hashBytes(column.categories[static_cast<size_t>(value)], hash);
    }
    return hash;
  };
}

DataSource gatherColumns(const std::shared_ptr<const Csv>& table, Columns columns,
                         const abi::Tensor& tensor) {
  // A target's type is not known until it has chosen among the objectives of --loss auto.
  bool isInteger = tensor.role == Role::Input && tensor.elementType != abi::ElementType::F32;
  std::vector<ColumnReader> readers;
  std::vector<int64_t> oneHotWidths;
  for (const Column& column : columns) {
    readers.emplace_back(*table, column);
    oneHotWidths.push_back(getOneHotWidth(column, tensor));
  }
  std::string values;
  values.reserve(table->getRowCount() * columns.size() * sizeof(double));
  for (int64_t row = 0; row < table->getRowCount(); ++row)
    for (const ColumnReader& reader : readers) reader.appendValue(row, isInteger, values);

  DataSource source{table->path,
                    {isInteger ? DataType::I64 : DataType::F64,
                     {table->getRowCount(), std::ssize(columns)},
                     Bytes(std::move(values))},
                    [table, names = getNames(columns)](int64_t row, int64_t index) {
                      return Origin{table->formatRowLocation(row),
                                    fmt::format("column \"{}\"", names[index])};
                    }};
  if (std::ranges::any_of(oneHotWidths, std::identity())) source.oneHotWidths = oneHotWidths;
  if (std::ranges::any_of(columns, [](auto& column) { return !column.categories.empty(); }))
    source.hashRow = makeRowHasher(source.array, columns);
  return source;
}

void appendNumericIndices(const Csv& table, Columns columns, std::vector<size_t>& indices) {
  for (const Column& column : columns)
    if (column.categories.empty()) indices.push_back(getColumnIndex(table, column.name));
}

/// The columns of each array that the loss needs.
std::map<std::string, std::vector<Column>> listTargetColumns(const Csv& table,
                                                             const abi::Model& model,
                                                             const Preprocessing& preprocessing) {
  std::map<std::string, std::vector<Column>> targets;
  for (const std::string& name : table.header)
    if (isLossInput(model, name)) targets[name] = {{name}};
  if (!findTensor(model, Role::Target, targetName)) return targets;
  if (preprocessing.labels.empty())
    fail("pass --label with the column to learn; there are {}", quoteNames(table.header));
  for (const std::string& name : preprocessing.labels)
    targets[targetName].push_back({.name = name, .categories = preprocessing.classes});
  return targets;
}

/// The training table's mark resolves ambiguous cells in a table of the same dialect.
void resolveDecimalMark(Csv& table, std::span<const size_t> numericColumns, bool isTraining,
                        Preprocessing& preprocessing) {
  bool isSameDialect = !table.delimiter || table.delimiter == preprocessing.delimiter[0];
  char mark =
      table.inferDecimalMark(numericColumns, isSameDialect ? preprocessing.decimalMark[0] : '\0');
  if (!mark || !isTraining) return;
  preprocessing.decimalMark = mark;
  preprocessing.delimiter.assign(table.delimiter ? 1 : 0, table.delimiter);
}

}  // namespace

DataSources readTable(const std::string& path, const Bytes& file, const abi::Model& model,
                      const TableOptions& options, Purpose purpose, Preprocessing& preprocessing) {
  auto table = std::make_shared<Csv>(path, file, options.csv);
  bool isTraining = purpose == Purpose::Train;
  if (purpose == Purpose::Predict && table->emptyRowLine)
    failAt(table->formatLocation(table->emptyRowLine),
           "the row is empty, and skipping it would misalign the predictions; fill in or remove "
           "the row");
  planTable(*table, model, {*table, options}, isTraining, preprocessing);

  std::map<std::string, std::vector<Column>> targets;
  if (purpose != Purpose::Predict) targets = listTargetColumns(*table, model, preprocessing);
  std::vector<size_t> numericColumns;
  appendNumericIndices(*table, preprocessing.columns, numericColumns);
  size_t numericInputCount = numericColumns.size();
  for (const auto& [name, columns] : targets) appendNumericIndices(*table, columns, numericColumns);
  resolveDecimalMark(*table, numericColumns, isTraining, preprocessing);

  DataSources sources;
  for (const auto& [name, columns] : targets)
    sources[name] = gatherColumns(table, columns, *findTensor(model, Role::Target, name));
  for (auto [input, columns, width, expectedWidth] : assignColumns(model, preprocessing.columns)) {
    if (width != expectedWidth)
      fail(
          "input \"{}\" takes {} values, but {} come from the columns {}; choose with --label, "
          "--columns or --ignore",
          input->name, expectedWidth, width, quoteNames(getNames(columns)));
    sources[input->name] = gatherColumns(table, columns, *input);
  }
  if (purpose != Purpose::Predict) rejectTotalsRow(*table, numericColumns);
  if (isTraining)
    reportSuspectColumns(*table, std::span(numericColumns).first(numericInputCount),
                         options.standardize || !preprocessing.standardization.empty() ||
                             !preprocessing.scales.empty());
  return sources;
}

void upgradeColumnMoments(const abi::Model& model, Preprocessing& preprocessing) {
  auto hasMoments = [](const Column& column) {
    return column.moments.mean != 0 || column.moments.deviation != 1;
  };
  for (const Assignment& assignment : assignColumns(model, preprocessing.columns)) {
    const abi::Tensor& input = *assignment.input;
    if (input.elementType != abi::ElementType::F32 ||
        std::ranges::none_of(assignment.columns, hasMoments))
      continue;
    // The columns' statistics applied before --scale and --normalize, and now apply after them.
    Shape row = getRowShape(model, input);
    double scale = preprocessing.scales.contains(input.name) ? preprocessing.scales[input.name] : 1;
    auto& [shape, moments] = preprocessing.standardization[input.name] = {row};
    for (const Column& column : assignment.columns)
      moments.insert(moments.end(), std::max<int64_t>(getOneHotWidth(column, input), 1),
                     {column.moments.mean * scale, column.moments.deviation});
    auto channels = preprocessing.channels.extract(input.name);
    if (!channels || channels.mapped().empty()) continue;
    ImageShape image(row);
    size_t runLength = image.planes > 1 ? image.height * image.width : 1;
    for (size_t i = 0; i < moments.size(); ++i) {
      Moments channel = channels.mapped()[i / runLength % channels.mapped().size()];
      moments[i] = {moments[i].mean + channel.mean * moments[i].deviation,
                    moments[i].deviation * channel.deviation};
    }
  }
  for (Column& column : preprocessing.columns) column.moments = {};
}

}  // namespace onnxc::runtime
