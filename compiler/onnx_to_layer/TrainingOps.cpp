// Lowers ONNX's training domain, in which a graph computes and applies its own gradients.
#include <cmath>

#include "compiler/autodiff/ReverseMode.h"
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

/// The inputs are the values to evaluate at, then (from the importer) those that `xs` and `zs`
/// name, and then `y`.
Outputs lowerGradient(Node& node) {
  auto all = llvm::to_vector_of<Value>(node.getAllInputs());
  ArrayRef<Value> point = ArrayRef(all).take_front(all.size() / 2);
  require(point == ArrayRef(all).drop_front(point.size()).drop_back(),
          "the inputs must be the tensors that the attributes xs and zs name");
  ArrayRef<Value> variables = point.take_front(node.getStrings("xs").size());
  DenseMap<Value, Tensor> gradients;
  differentiate(node.builder.wrap(all.back()), variables,
                [&](Value variable, Tensor dx) { gradients[variable] = dx; });
  Outputs outputs;
  for (Value x : variables)
    outputs.emplace_back(gradients.contains(x) ? gradients[x] : fullLike(node.builder.wrap(x), 0));
  return outputs;
}

using Tensors = SmallVector<Tensor>;

/// After the rate and the step count come all the weights, all their gradients, and all of each
/// kind of state. `rule` maps one weight, its penalized gradient and its states to their new
/// values.
Outputs applyUpdateRule(Node& node, size_t stateCount,
                        function_ref<Tensors(Tensor x, Tensor g, const Tensors&)> rule) {
  size_t count = (node.inputs.size() - 2) / (2 + stateCount);
  require(node.inputs.size() == 2 + count * (2 + stateCount),
          "expected 2 inputs, then {} for each weight, but there are {}", 2 + stateCount,
          node.inputs.size());
  Outputs outputs(count * (1 + stateCount));
  for (size_t index = 0; index < count; ++index) {
    auto getOperand = [&](size_t group) { return node.getInput(2 + group * count + index); };
    Tensors old;
    for (size_t state = 0; state < stateCount; ++state) old.push_back(getOperand(2 + state));
    Tensor g = getOperand(1) + node.getFloat("norm_coefficient") * getOperand(0);
    for (auto [group, value] : enumerate(rule(getOperand(0), g, old)))
      outputs[group * count + index] = {value, node.getType(2 + index)};
  }
  return outputs;
}

Outputs lowerAdagrad(Node& node) {
  Tensor rate =
      node.getScalar(0) / (1 + toFloat(node.getScalar(1)) * node.getFloat("decay_factor"));
  return applyUpdateRule(node, 1, [&](Tensor x, Tensor g, const Tensors& old) -> Tensors {
    Tensor h = old[0] + square(g);
    return {x - rate * g / (sqrt(h) + node.getFloat("epsilon")), h};
  });
}

Outputs lowerMomentum(Node& node) {
  double alpha = node.getFloat("alpha");
  Tensor beta = select(node.getScalar(1) > 0, node.getFloat("beta"), 1);
  bool isNesterov = node.getChoice("mode", {"standard", "nesterov"}) == "nesterov";
  return applyUpdateRule(node, 1, [&](Tensor x, Tensor g, const Tensors& old) -> Tensors {
    Tensor v = alpha * old[0] + beta * g;
    return {x - node.getScalar(0) * (isNesterov ? g + alpha * v : v), v};
  });
}

Outputs lowerAdam(Node& node) {
  double alpha = node.getFloat("alpha");
  double beta = node.getFloat("beta");
  Tensor t = toFloat(node.getScalar(1));
  Tensor correction = sqrt(-expm1(t * std::log(beta))) / -expm1(t * std::log(alpha));
  Tensor rate = node.getScalar(0) * select(t > 0, correction, 1);
  return applyUpdateRule(node, 2, [&](Tensor x, Tensor g, const Tensors& old) -> Tensors {
    Tensor v = alpha * old[0] + (1 - alpha) * g;
    Tensor h = beta * old[1] + (1 - beta) * square(g);
    Tensor next = x - rate * v / (sqrt(h) + node.getFloat("epsilon"));
    return {(1 - node.getFloat("norm_coefficient_post")) * next, v, h};
  });
}

}  // namespace

OperatorGroup getTrainingOps() {
  return {"ONNX's training domain",
          {{"ai.onnx.preview.training.Adagrad", lowerAdagrad},
           {"ai.onnx.preview.training.Adam", lowerAdam},
           {"ai.onnx.preview.training.Gradient", lowerGradient,
            "Only at the values that `xs` and `zs` name"},
           {"ai.onnx.preview.training.Momentum", lowerMomentum}}};
}

}  // namespace onnxc::lower
