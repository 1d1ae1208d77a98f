// Tests that a language model cannot read the tokens that it is to predict.
#include "runtime/text/Causality.h"

#include <cmath>

#include "runtime/data/Binding.h"

namespace onnxc::runtime {
namespace {

Array makeArray(DataType type, Shape shape, const auto& values) {
  return {type, std::move(shape), Bytes(std::string(viewAsBytes(values)))};
}

/// The input whose later positions are the labels. An encoder's input has no such restriction.
const Feed* findTokenFeed(const Dataset& data, std::span<const int64_t> rows) {
  const Feed& target = data.feeds.back();
  Array labels =
      makeArray(DataType::I64, {std::ssize(rows), target.rowSize}, data.readLabels(rows));
  for (const Feed& feed : data.feeds) {
    if (feed.tensor->role != Role::Input || feed.tensor->elementType != abi::ElementType::I64 ||
        feed.rowShape != target.rowShape || feed.source->isBroadcast)
      continue;
    std::vector<int64_t> tokens(labels.getElementCount());
    for (size_t i = 0; i < rows.size(); ++i) feed.readRow(rows[i], &tokens[i * feed.rowSize]);
    if (areLabelsTokens(labels, makeArray(DataType::I64, labels.shape, tokens), 1)) return &feed;
  }
  return nullptr;
}

/// Gives the zeros in parameters small values, as training would. Returns the originals.
std::vector<std::pair<const abi::Tensor*, Array>> perturbZeros(Instance& instance) {
  constexpr int64_t maxElementCount = 1 << 22;  // Larger ones are slow to copy, and seldom zero.
  std::vector<std::pair<const abi::Tensor*, Array>> originals;
  RandomGenerator random(0, 0);
  for (const abi::Tensor* parameter : getTensors(instance.model, Role::Parameter)) {
    if (getElementCount(parameter->shape) > maxElementCount) continue;
    Array original = instance.getTensor(*parameter);
    const auto* first = reinterpret_cast<const float*>(original.bytes.data());
    std::vector<float> values(first, first + original.getElementCount());
    if (std::ranges::find(values, 0) == values.end()) continue;
    for (float& value : values)
      if (value == 0) value = static_cast<float>(random.sampleBelow(2001) - 1000) * 2e-5F;
    instance.setTensor(*parameter, makeArray(DataType::F32, original.shape, values));
    originals.emplace_back(parameter, original);
  }
  return originals;
}

/// The loss on a prefix of each row, optionally with the later tokens replaced. NaN on an error.
double evaluatePrefixes(Instance& instance, const Dataset& data, const Feed& input,
                        std::span<const int64_t> rows, bool replacesSuffixes) {
  const Feed& target = data.feeds.back();
  int64_t length = input.rowSize;
  const int64_t prefixLengths[] = {std::min<int64_t>(3, length - 1), length / 2, length - 1};
  std::vector<int64_t> tokens(rows.size() * length), labels(tokens.size(), abi::ignoredLabel);
  for (size_t row = 0; row < rows.size(); ++row) {
    input.readRow(rows[row], &tokens[row * length]);
    for (int64_t position = 0; position < length; ++position) {
      int64_t& token = tokens[row * length + position];
      if (position < prefixLengths[row % std::size(prefixLengths)])
        labels[row * length + position] = position % data.objective->classCount;
      else if (replacesSuffixes)
        token = token > 0 ? token - 1 : token + 1;
    }
  }
  for (const Feed& feed : data.feeds)
    if (&feed != &input && &feed != &target) feed.stageRows(instance, rows);
  auto stageValues = [&](const Feed& feed, std::span<const int64_t> values) {
    uint8_t* batch = instance.stageTensor(*feed.tensor);
    std::memcpy(batch, values.data(), values.size_bytes());
    feed.layout.padRows(batch, std::ssize(rows));
  };
  stageValues(input, tokens);
  stageValues(target, labels);
  instance.setScalar(instance.scalars.length, data.length);
  instance.setScalar(instance.scalars.rowCount, instance.model.batch);
  instance.runProgram(data.objective->evaluate);
  StepMetrics metrics = instance.executor->collectMetrics();
  return metrics.errorCode ? NAN : metrics.getLoss();
}

}  // namespace

void requireCausal(Instance& instance, const Dataset& data, bool trains) {
  // Another term of a sum, such as a router's balance, may depend on all positions.
  const Feed& target = data.feeds.back();
  if (data.objective->classCount < 2 || std::strchr(data.objective->loss, '+') ||
      target.rowShape.size() != 1 || target.rowSize < 2 || instance.model.batch == 0)
    return;
  RowIndices rows;
  for (int64_t i = 0; i < instance.model.batch; ++i)
    rows.push_back(data.rows[i % data.rows.size()]);
  const Feed* input = findTokenFeed(data, rows);
  if (!input) return;

  decltype(perturbZeros(instance)) originals;
  if (trains) originals = perturbZeros(instance);
  double loss = evaluatePrefixes(instance, data, *input, rows, false);
  auto changesLoss = [&](bool replacesSuffixes) {
    constexpr double roundingError = 1e-6;
    double other = evaluatePrefixes(instance, data, *input, rows, replacesSuffixes);
    return std::abs(other - loss) > roundingError * std::abs(loss);
  };
  // A model that samples at inference changes its loss by itself.
  bool readsLaterTokens = changesLoss(true) && !changesLoss(false);
  for (const auto& [parameter, value] : originals) instance.setTensor(*parameter, value);
  if (readsLaterTokens)
    fail(
        "the model is not causal: its output \"{}\" can depend on later positions of \"{}\", which "
        "are its labels under --text and --shift-labels; export it with a causal mask that does "
        "not train, or give masked inputs and their target with --data",
        getTensors(instance.model, Role::Output)[data.objective->outputIndex]->name,
        input->tensor->name);
}

}  // namespace onnxc::runtime
