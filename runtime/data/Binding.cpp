// Matches the user's arrays with a model's tensors, and validates their shapes and values.
#include "runtime/data/Binding.h"

#include <fmt/ranges.h>

#include <ranges>

#include "runtime/data/Validation.h"
#include "runtime/host/Console.h"

namespace onnxc::runtime {
namespace {

Shape squeezeShape(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

/// Whether the shapes differ only by a reshape that cannot be a transpose.
bool isCompatibleRow(const Shape& a, const Shape& b) {
  return getElementCount(a) == getElementCount(b) &&
         (squeezeShape(a) == squeezeShape(b) || squeezeShape(a).size() <= 1 ||
          squeezeShape(b).size() <= 1);
}

Shape getArrayRowShape(const abi::Model& model, const Array& array) {
  return {array.shape.begin() + (model.batch > 0 && !array.shape.empty()), array.shape.end()};
}

bool hasCompatibleShape(const abi::Model& model, const abi::Tensor& tensor, int64_t length,
                        const Array& array) {
  return (model.batch == 0 || !array.shape.empty()) &&
         isCompatibleRow(getArrayRowShape(model, array), getRowShape(model, tensor, length));
}

/// The data's length, which the first input with a length axis sets; 0 if there is none.
struct SequenceLength {
  int64_t value = 0;
  const char* inputName = nullptr;
};

SequenceLength findSequenceLength(const abi::Model& model, const DataSources& sources) {
  int64_t maxLength = getMaxLength(model);
  for (const abi::Tensor* input : getTensors(model, Role::Input)) {
    auto found = sources.find(input->name);
    if (input->lengthAxis == 0 || found == sources.end()) continue;
    const Array& array = found->second.array;
    if (hasCompatibleShape(model, *input, maxLength, array) ||
        std::ssize(array.shape) != input->shape.count)
      break;
    int64_t length = array.shape[input->lengthAxis];
    if (length == 0 || !hasCompatibleShape(model, *input, length, array)) break;
    if (length > maxLength)
      failAt(found->second.path,
             "\"{}\" has length {}, but the model takes at most {}; truncate the sequences, or "
             "compile with a larger --dim",
             input->name, length, maxLength);
    return {length, input->name};
  }
  return {maxLength};
}

/// The length of `array`, if it looks like sequences that differ from `input`'s only in that.
std::optional<int64_t> findOtherLength(const abi::Tensor& input, const Array& array) {
  Shape shape = getShape(input);
  bool isSequence =
      shape.size() == 3 || (shape.size() == 2 && input.elementType != abi::ElementType::F32);
  if (!isSequence || array.shape.size() != shape.size()) return {};
  if (shape.size() == 3 && array.shape[1] == shape[1]) return array.shape[2];
  if (shape.size() == 2 || array.shape[2] == shape[2]) return array.shape[1];
  return {};
}

/// Such as `[rows, 3, 8, 8]`.
std::string describeShape(const abi::Model& model, const abi::Tensor& tensor, int64_t length) {
  if (model.batch == 0) return formatShape(tensor.shape);
  Shape row = getRowShape(model, tensor, length);
  return fmt::format("[rows{}{}]", row.empty() ? "" : ", ", fmt::join(row, ", "));
}

void checkShape(const abi::Model& model, const abi::Tensor& tensor, const std::string& name,
                const DataSource& source, SequenceLength length) {
  if (!source.oneHotWidths.empty() || hasCompatibleShape(model, tensor, length.value, source.array))
    return;
  std::string hint;
  if (std::optional<int64_t> other = findOtherLength(tensor, source.array);
      other && tensor.role == Role::Input && tensor.lengthAxis == 0)
    hint = fmt::format("; if {} is a sequence length, {}", *other, fixedLengthAdvice);
  if (Shape row = getArrayRowShape(model, source.array);
      row.size() >= 2 && tensor.role == Role::Input) {
    std::rotate(row.begin(), row.end() - 1, row.end());
    if (row == getRowShape(model, tensor)) hint = "; pass --channels-last " + name;
  }
  if (tensor.role == Role::Target && tensor.elementType == abi::ElementType::I64)
    hint =
        tensor.domain == abi::Domain::Labels && source.array.shape.size() > getShape(tensor).size()
            ? ", holding class numbers; for probabilities, compile with --loss soft-cross-entropy"
            : ", holding class numbers";
  if (tensor.lengthAxis > 0 && length.inputName)
    hint += fmt::format(", since \"{}\" has length {}", length.inputName, length.value);
  failAt(source.path, "\"{}\" has shape {}, but the model takes {}{}", name,
         formatShape(source.array.shape), describeShape(model, tensor, length.value), hint);
}

/// A target that is scaled or shifted must be checked as the loss will receive it.
std::optional<ValidationError> findInvalidFeedValue(const Feed& feed,
                                                    const abi::Objective* objective) {
  const DataSource& source = *feed.source;
  bool isShiftedIntegers =
      source.isShifted && getTypeInfo(source.array.type).elementType != abi::ElementType::F32;
  if (feed.tensor->role == Role::Input || (source.scale == 1 && !isShiftedIntegers))
    return findInvalidValue(source.array, *feed.tensor, objective);
  DataType type = getStorageType(*feed.tensor).type;
  std::string buffer(feed.rowSize * getTypeInfo(type).bytes, '\0');
  Array values(type, {feed.rowSize}, Bytes(std::string_view(buffer)));
  for (int64_t row = 0; row * feed.rowSize < source.array.getElementCount(); ++row) {
    feed.readRow(row, buffer.data());
    if (std::optional<ValidationError> error = findInvalidValue(values, *feed.tensor, objective))
      return ValidationError{row * feed.rowSize + error->index + source.isShifted,
                             error->description};
  }
  return {};
}

void checkFeedValues(const Feed& feed, const abi::Objective* objective) {
  std::optional<ValidationError> error = findInvalidFeedValue(feed, objective);
  if (!error) return;
  const DataSource& source = *feed.source;
  int64_t row = error->index / feed.sourceRowSize, index = error->index % feed.sourceRowSize;
  Origin origin{source.path, fmt::format("row {} of \"{}\"", row, feed.tensor->name)};
  if (feed.rowSize > 1) origin.subject = fmt::format("value {} in {}", index, origin.subject);
  if (source.getOrigin) origin = source.getOrigin(row, index);
  failAt(origin.location, "{} {}", origin.subject, error->description);
}

const DataSource& findSource(const DataSources& sources, const std::string& name) {
  if (auto found = sources.find(name); found != sources.end()) return found->second;
  if (sources.empty()) fail("the model needs \"{}\"; pass --data", name);
  StringList availableNames(std::from_range, std::views::keys(sources));
  failAt(sources.begin()->second.path, "there is no array \"{}\"; there {} {}", name,
         availableNames.size() == 1 ? "is only" : "are", quoteNames(availableNames));
}

bool isZeroOrOne(const DataSource& source) {
  for (int64_t i = 0, count = source.array.getElementCount(); i < count; ++i)
    if (auto value = static_cast<float>(source.array[i] * source.scale); value != 0 && value != 1)
      return false;
  return true;
}

/// Labels that equal an input would train the model to copy that input.
void rejectCopiedLabels(const Dataset& dataset) {
  const Feed& target = dataset.feeds.back();
  if (target.rowSize == 1 || target.source->isShifted) return;
  for (const Feed& input : dataset.feeds)
    if (input.tensor->role == Role::Input &&
        areLabelsTokens(target.source->array, input.source->array, 0))
      failAt(target.source->path,
             "the labels equal input \"{}\"; pass --shift-labels to predict each next one",
             input.tensor->name);
}

}  // namespace

bool areLabelsTokens(const Array& labels, const Array& tokens, int64_t offset) {
  if (labels.shape.empty() || labels.getElementCount() != tokens.getElementCount()) return false;
  bool hasLabel = false;
  for (int64_t i = 0, count = labels.getElementCount(), length = labels.shape.back(); i < count;
       ++i) {
    if (labels[i] == abi::ignoredLabel || i % length + offset >= length) continue;
    if (labels[i] != tokens[i + offset]) return false;
    hasLabel = true;
  }
  return hasLabel;
}

const abi::Objective& chooseObjective(const abi::Model& model, const DataSources& sources) {
  if (model.objectives.count <= 1)
    return requireOk(checkHasObjective(model)), *model.objectives.items;

  const DataSource& target = findSource(sources, targetName);
  const abi::Objective* selected = nullptr;
  int64_t length = findSequenceLength(model, sources).value;
  StringList shapes;
  for (const abi::Objective& objective : model.objectives) {
    if (objective.loss == std::string_view("bce"))
      continue;  // The target never selects bce automatically.
    if (!selected && hasCompatibleShape(model, *objective.target, length, target.array))
      selected = &objective;
    shapes.push_back(
        fmt::format("{} for {}", describeShape(model, *objective.target, length), objective.loss));
  }
  if (!selected)
    failAt(target.path, "\"target\" has shape {}, but the model takes {}",
           formatShape(target.array.shape), fmt::join(shapes, " or "));
  if (selected->classCount == 0 && isZeroOrOne(target))
    failAt(target.path,
           "every target is 0 or 1, so the loss could be bce or mse; compile with --loss bce or "
           "--loss mse");
  logMessage("loss: {}, since the target holds {}", selected->loss,
             selected->classCount > 0 ? "class labels" : "continuous values");
  return *selected;
}

Dataset bindArrays(const abi::Model& model, const abi::Objective* objective,
                   const DataSources& sources) {
  std::vector<const abi::Tensor*> tensors = getTensors(model, Role::Input);
  if (objective) tensors.append_range(getTargets(model, *objective));

  SequenceLength length = findSequenceLength(model, sources);
  Dataset dataset{.objective = objective, .length = length.value};
  int64_t rows = getBatchRowCount(model);
  const abi::Tensor* firstTensor = nullptr;
  for (const abi::Tensor* tensor : tensors) {
    std::string name = tensor->name;
    const DataSource& source = findSource(sources, name);
    checkShape(model, *tensor, name, source, length);
    int64_t sourceRowCount = model.batch > 0 ? source.array.shape[0] : 1;
    if (sourceRowCount == 0) failAt(source.path, "\"{}\" has no rows", name);
    if (firstTensor && sourceRowCount != rows && !source.isBroadcast)
      failAt(source.path, "\"{}\" has {} rows, but \"{}\" has {}", name, sourceRowCount,
             firstTensor->name, rows);
    if (!firstTensor && !source.isBroadcast) firstTensor = tensor, rows = sourceRowCount;

    if (source.scale != 1 && tensor->elementType != abi::ElementType::F32)
      fail("--scale cannot apply to \"{}\", which takes integers", name);
    if (source.isShifted && tensor->domain != abi::Domain::Labels)
      fail("--shift-labels needs class labels, but the loss is {}", objective->loss);
    checkFeedValues(dataset.feeds.emplace_back(model, *tensor, length.value,
                                               std::make_shared<DataSource>(source)),
                    objective);
  }
  if (objective && objective->classCount > 0) rejectCopiedLabels(dataset);
  dataset.rows.assign_range(std::views::iota(int64_t{0}, rows));
  return dataset;
}

}  // namespace onnxc::runtime
