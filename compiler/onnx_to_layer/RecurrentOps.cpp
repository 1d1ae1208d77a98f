// Lowers RNN, GRU and LSTM by unrolling. The input is multiplied by W once, for all time steps.
#include "compiler/onnx_to_layer/ActivationOps.h"

namespace onnxc::lower {
namespace {

using Activation = std::function<Tensor(Tensor)>;

/// The node's activations in order. Each that takes an alpha or a beta consumes the next one.
SmallVector<Activation> parseActivations(Node& node, std::vector<std::string> names) {
  if (node.hasAttr("activations")) names = node.getStrings("activations");
  auto makeParameterQueue = [&](StringRef name) {
    std::vector<double> values = node.hasAttr(name) ? node.getFloats(name) : std::vector<double>();
    return [values, next = size_t{0}](double fallback) mutable {
      return next < values.size() ? values[next++] : fallback;
    };
  };
  auto alpha = makeParameterQueue("activation_alpha");
  auto beta = makeParameterQueue("activation_beta");
  auto parseActivation = [&](const std::string& name) -> Activation {
    if (name == "relu") return [](Tensor x) { return relu(x); };
    if (name == "tanh") return [](Tensor x) { return tanh(x); };
    if (name == "sigmoid") return [](Tensor x) { return sigmoid(x); };
    if (name == "softsign") return softsign;
    if (name == "softplus") return softplus;
    if (name == "elu") return [a = alpha(1)](Tensor x) { return elu(x, a); };
    if (name == "leakyrelu") return [a = alpha(0.01)](Tensor x) { return leakyRelu(x, a); };
    if (name == "thresholdedrelu")
      return [a = alpha(1)](Tensor x) { return thresholdedRelu(x, a); };
    if (name == "affine") return [a = alpha(1), b = beta(0)](Tensor x) { return a * x + b; };
    if (name == "scaledtanh")
      return [a = alpha(1), b = beta(1)](Tensor x) { return a * tanh(b * x); };
    if (name == "hardsigmoid")
      return [a = alpha(0.2), b = beta(0.5)](Tensor x) { return hardSigmoid(x, a, b); };
    fail("the activation \"{}\" is not supported", name);
  };
  return map_to_vector(names, [&](StringRef name) { return parseActivation(name.lower()); });
}

/// The states of a cell, each [batch, hidden]. The first is its output.
using State = SmallVector<Tensor, 2>;

/// One direction of a node.
struct Direction {
  Node& node;
  int64_t index;
  int64_t hiddenSize;
  ArrayRef<Activation> activations;

  Tensor getWeights(size_t input) const { return take(node.getInput(input), 0, index); }
  /// The slice of the last axis that belongs to `count` gates from `first`.
  Tensor sliceGates(Tensor all, int64_t first, int64_t count = 1) const {
    return sliceAxis(all, all.rank() - 1, first * hiddenSize, count * hiddenSize);
  }
  Tensor applyActivation(size_t position, Tensor x) const {
    return activations[position](
        node.hasAttr("clip") ? clamp(x, -node.getFloat("clip"), node.getFloat("clip")) : x);
  }
};

/// A cell is constructed once for each direction, from the transposed R and R's bias. `computeStep`
/// takes the sum of the input's matmul, W's bias and `inputBias`.
struct RnnCell {
  static constexpr int64_t gateCount = 1;
  static constexpr size_t stateCount = 1;
  static std::vector<std::string> getDefaultActivations() { return {"Tanh"}; }

  RnnCell(const Direction& d, Tensor r, Tensor bias) : d(d), r(r), inputBias(bias) {}

  State computeStep(Tensor x, const State& state) const {
    return {d.applyActivation(0, x + matmul(state[0], r))};
  }

  const Direction& d;
  Tensor r, inputBias;
};

/// The gates are update, reset and candidate.
struct GruCell {
  static constexpr int64_t gateCount = 3;
  static constexpr size_t stateCount = 1;
  static std::vector<std::string> getDefaultActivations() { return {"Sigmoid", "Tanh"}; }

  GruCell(const Direction& d, Tensor r, Tensor bias) : d(d), inputBias(bias) {
    if (d.node.getFlag("linear_before_reset")) {
      fusedWeights = r;
      candidateBias = d.sliceGates(bias, 2);
      inputBias = padEdges(d.sliceGates(bias, 0, 2), 0, 0, d.hiddenSize);
    } else {
      fusedWeights = d.sliceGates(r, 0, 2);
      candidateWeights = d.sliceGates(r, 2);
    }
  }

  State computeStep(Tensor x, const State& state) const {
    Tensor h = state[0];
    Tensor recurrent = matmul(h, fusedWeights);
    Tensor update = d.applyActivation(0, d.sliceGates(x, 0) + d.sliceGates(recurrent, 0));
    Tensor reset = d.applyActivation(0, d.sliceGates(x, 1) + d.sliceGates(recurrent, 1));
    Tensor recurrentCandidate = candidateWeights
                                    ? matmul(reset * h, candidateWeights)
                                    : reset * (d.sliceGates(recurrent, 2) + candidateBias);
    Tensor candidate = d.applyActivation(1, d.sliceGates(x, 2) + recurrentCandidate);
    return {candidate + update * (h - candidate)};
  }

  const Direction& d;
  Tensor inputBias, fusedWeights, candidateWeights, candidateBias;
};

/// The gates are input, output, forget and candidate.
struct LstmCell : RnnCell {
  static constexpr int64_t gateCount = 4;
  static constexpr size_t stateCount = 2;
  static std::vector<std::string> getDefaultActivations() { return {"Sigmoid", "Tanh", "Tanh"}; }

  using RnnCell::RnnCell;

  State computeStep(Tensor x, const State& state) const {
    constexpr size_t peepholes = 7;
    Tensor all = x + matmul(state[0], r);
    auto computeGate = [&](int64_t position, Tensor cell) {
      Tensor sum = d.sliceGates(all, position);
      if (d.node.hasInput(peepholes))
        sum = sum + d.sliceGates(d.getWeights(peepholes), position) * cell;
      return d.applyActivation(0, sum);
    };
    Tensor input = computeGate(0, state[1]);
    Tensor forget = d.node.getFlag("input_forget") ? 1 - input : computeGate(2, state[1]);
    Tensor cell = forget * state[1] + input * d.applyActivation(1, d.sliceGates(all, 3));
    return {computeGate(1, cell) * d.activations[2](cell), cell};
  }
};

/// Returns the output at every step, [time, batch, hidden], and leaves the last `state`.
template <typename Cell>
Tensor unrollDirection(const Direction& d, Tensor x, State& state, bool isReversed) {
  Node& node = d.node;
  constexpr int64_t gates = Cell::gateCount;
  Tensor biases =
      node.hasInput(3) ? d.getWeights(3) : node.builder.full(0, 2 * gates * d.hiddenSize);
  Cell cell(d, matrixTranspose(d.getWeights(2)), d.sliceGates(biases, gates, gates));
  Tensor inputs = broadcastMatmul(x, matrixTranspose(d.getWeights(1))) +
                  (d.sliceGates(biases, 0, gates) + cell.inputBias);

  SmallVector<Tensor> outputs(x.dim(0));
  for (int64_t iteration : makeRange(0, x.dim(0))) {
    int64_t time = isReversed ? x.dim(0) - 1 - iteration : iteration;
    State next = cell.computeStep(take(inputs, 0, time), state);
    Tensor isValid = node.hasInput(4) ? unsqueeze(toFloat(node.getInput(4)) > time, 1)
                                      : node.builder.full(1, {}, Element::Bool);
    outputs[time] = select(isValid, next[0], 0);
    for (auto [old, updated] : zip(state, next)) old = select(isValid, updated, old);
  }
  return stack(outputs, 0);
}

template <typename Cell>
Outputs lowerRecurrent(Node& node) {
  constexpr size_t firstState = 5;
  bool isBatchFirst = node.getFlag("layout");
  auto swapBatchAndTime = [&](Tensor x) { return isBatchFirst ? transpose(x, {1, 0, 2}) : x; };
  Tensor x = swapBatchAndTime(node.getInput(0));
  StringRef order = node.getChoice("direction", {"forward", "reverse", "bidirectional"});
  int64_t directions = order == "bidirectional" ? 2 : 1;
  int64_t hiddenSize = node.getInput(2).dim(-1);
  IntVector expected = {directions, Cell::gateCount * hiddenSize, x.dim(2)};
  require(x.rank() == 3 && node.getInput(1).shape() == IntArrayRef(expected),
          "for the input {} and {} hidden units, W must be {}, not {}", x.shape(), hiddenSize,
          expected, node.getInput(1).shape());

  std::vector<std::string> defaults = Cell::getDefaultActivations();
  size_t activationCount = defaults.size();
  append_range(defaults, Cell::getDefaultActivations());
  SmallVector<Activation> activations = parseActivations(node, defaults);
  require(activations.size() >= activationCount * directions,
          "the attribute \"activations\" has {} entries; expected {}", activations.size(),
          activationCount * directions);

  SmallVector<Tensor> sequences;
  SmallVector<SmallVector<Tensor>> finalStates(Cell::stateCount);
  for (int64_t index : makeRange(0, directions)) {
    State state;
    for (size_t input = firstState; input < firstState + Cell::stateCount; ++input)
      state.push_back(node.hasInput(input) ? take(swapBatchAndTime(node.getInput(input)), 0, index)
                                           : node.builder.full(0, {x.dim(1), hiddenSize}));
    Direction direction{node, index, hiddenSize,
                        ArrayRef(activations).slice(index * activationCount, activationCount)};
    sequences.push_back(
        unrollDirection<Cell>(direction, x, state, order == "reverse" || index == 1));
    for (auto [list, last] : zip(finalStates, state)) list.push_back(last);
  }
  Tensor y = stack(sequences, 1);
  Outputs outputs = isBatchFirst ? moveAxis(y, 2, 0) : y;
  for (ArrayRef<Tensor> list : finalStates) outputs.emplace_back(swapBatchAndTime(stack(list, 0)));
  return outputs;
}

}  // namespace

OperatorGroup getRecurrentOps() {
  return {"Recurrent layers",
          {{"GRU", lowerRecurrent<GruCell>},
           {"LSTM", lowerRecurrent<LstmCell>},
           {"RNN", lowerRecurrent<RnnCell>}}};
}

}  // namespace onnxc::lower
