// Each loss as `torch.nn.functional` defines it.
#include "compiler/training/LossFunctions.h"

#include "compiler/batching/BatchAxisAnalysis.h"
#include "compiler/training/UserGraph.h"

namespace onnxc::layer {
namespace {

using enum Domain;

/// Cross-entropy against class `probabilities`, after label smoothing and class weighting.
Tensor computeWeightedCrossEntropy(const LossInputs& inputs, Tensor probabilities) {
  int64_t axis = inputs.classAxis;
  if (inputs.smoothing > 0)
    probabilities = probabilities * (1 - inputs.smoothing) +
                    inputs.smoothing / static_cast<double>(probabilities.dim(axis));
  if (Tensor weights = inputs.classWeights)
    probabilities = probabilities * broadcastInDim(weights, probabilities.shape(), axis);
  return -sum(
      select(probabilities > 0, probabilities * softmax(inputs.output, axis, /*log=*/true), 0),
      axis);
}

LossElements computeCrossEntropy(const LossInputs& inputs) {
  auto [logits, labels, axis, smoothing, classWeights] = inputs;
  Tensor isLabel = oneHot(labels, axis, logits.dim(axis));
  LossElements elements{.counted = notEqual(toFloat(labels), abi::ignoredLabel),
                        .correct = equal(argExtreme(Combiner::Max, logits, axis), toFloat(labels))};
  if (classWeights) {
    elements.loss = computeWeightedCrossEntropy(inputs, toFloat(isLabel));
    elements.weight = gather(classWeights, labels, 0);
    return elements;
  }
  Tensor z = subtractMax(logits, axis);
  Tensor labelLogit = sum(select(isLabel, z, 0), axis);
  if (smoothing > 0) labelLogit = labelLogit * (1 - smoothing) + mean(z, axis) * smoothing;
  elements.loss = log(sum(exp(z), axis)) - labelLogit;
  return elements;
}

LossElements computeSoftCrossEntropy(const LossInputs& inputs) {
  return {computeWeightedCrossEntropy(inputs, inputs.target)};
}

/// The class weights are PyTorch's `pos_weight`.
LossElements computeBinaryCrossEntropy(const LossInputs& inputs) {
  Tensor x = inputs.output;
  Tensor t = inputs.target;
  Tensor loss = withDerivative(relu(x) - x * t + log1p(exp(-abs(x))), x, sigmoid(x) - t);
  if (Tensor weights = inputs.classWeights) {
    Tensor positiveWeight = weights.size() == 1
                                ? reshape(weights, {})
                                : broadcastInDim(weights, x.shape(), inputs.classAxis);
    loss = loss + (positiveWeight - 1) * t * softplus(-x);
  }
  return {.loss = loss, .correct = logicalNot((x > 0) ^ (t > 0.5))};
}

LossElements computeKlDivergence(const LossInputs& inputs) {
  Tensor t = inputs.target;
  Tensor logRatio = log(t) - softmax(inputs.output, inputs.classAxis, /*log=*/true);
  return {sum(select(t > 0, t * logRatio, 0), inputs.classAxis)};
}

LossElements computeHuber(const LossInputs& inputs) {
  Tensor error = inputs.output - inputs.target;
  return {select(abs(error) < 1, 0.5 * square(error), abs(error) - 0.5)};
}

constexpr std::array<LossFunction, 7> lossTable = {{
    {"cross-entropy", computeCrossEntropy, Labels, true, true, true},
    {"soft-cross-entropy", computeSoftCrossEntropy, Probabilities, true, true, true},
    {"kl", computeKlDivergence, Probabilities, true, true},
    {"bce", computeBinaryCrossEntropy, Probabilities, true, false, true},
    {"mse", [](const LossInputs& p) { return LossElements{square(p.output - p.target)}; }},
    {"l1", [](const LossInputs& p) { return LossElements{abs(p.output - p.target)}; }},
    {"huber", computeHuber},
}};

}  // namespace

ArrayRef<LossFunction> getLossFunctions() { return lossTable; }

std::optional<LossChoice> LossChoice::parse(StringRef text) {
  if (text.consume_front("output:")) return LossChoice{Source::Output, text};
  if (isGraphFile(text)) return LossChoice{Source::File, text};
  StringRef output = text.contains('=') ? text.rsplit('=').first : "";
  for (const LossFunction& loss : lossTable)
    if (loss.name == (output.empty() ? text : text.rsplit('=').second))
      return LossChoice{Source::BuiltIn, output, &loss};
  return {};
}

std::optional<int64_t> findChannelAxis(Value value) {
  constexpr int maxDistance = 32;  // In ops. It bounds the search in a deep graph.
  // For each axis of `value`, the corresponding axis of the initial value.
  Axes axes = makeRange(0, std::ssize(getShape(value)));
  for (int distance = 0; distance < maxDistance; ++distance) {
    Operation* op = value.getDefiningOp();
    if (isa<ConvOp>(op))
      return axes.size() == getShape(value).size() ? axes[1] : std::optional<int64_t>();
    // Resize is lowered to views and matmuls of its own, and keeps the order of the axes.
    if (!is_contained({"Resize", "Upsample"}, onnx::getOpType(op->getLoc()))) {
      if (auto transposed = dyn_cast<TransposeOp>(op);
          transposed && transposed.getPermutation().size() == axes.size())
        axes = selectDims(axes, invertPermutation(transposed.getPermutation()));
      else if (!isa<MapOp, DetachOp, TieShapeOp, SliceOp, PadOp, ConcatOp>(op))
        return {};
    }
    auto operands = op->getOperands();
    auto data = find_if(operands, [&](Value operand) {
      return getElementType(operand) == Element::F32 && !evaluateStatic(operand) &&
             !(isa<MapOp>(op) && operand.getDefiningOp<BroadcastOp>());
    });
    if (data == operands.end()) return {};
    value = *data;
  }
  return {};
}

std::optional<Logits> findLogits(Tensor output) {
  Operation* op = output.value().getDefiningOp();
  Builder& builder = output.builder();
  if (auto softmax = dyn_cast<SoftmaxOp>(op))
    return Logits{builder.wrap(softmax.getInput()), true, softmax.getAxis()};
  if (auto map = dyn_cast<MapOp>(op); map && map.getKind() == Map::Sigmoid)
    return Logits{builder.wrap(op->getOperand(0))};
  if (!isa<ReshapeOp, TransposeOp>(op)) return {};

  std::optional<Logits> logits = findLogits(builder.wrap(op->getOperand(0)));
  if (!logits) return {};
  if (auto transposed = dyn_cast<TransposeOp>(op); transposed && logits->axis) {
    logits->axis = invertPermutation(transposed.getPermutation())[*logits->axis];
  } else if (logits->axis) {
    int64_t classes = logits->values.dim(*logits->axis);
    auto subAxis =
        getReshapedSubAxis({*logits->axis}, classes, logits->values.shape(), output.shape());
    logits->axis = subAxis && output.dim(subAxis->axis) == classes ? std::optional(subAxis->axis)
                                                                   : std::nullopt;
  }
  logits->values = builder.clone(op, logits->values, output.shape());
  return logits;
}

}  // namespace onnxc::layer
