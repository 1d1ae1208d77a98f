// Lowers the activation functions and the softmax family.
#include "compiler/onnx_to_layer/ActivationOps.h"

namespace onnxc::lower {
namespace {

template <Tensor (*Function)(Tensor)>
Outputs lowerActivation(Node& node) {
  return Function(node.getInput(0));
}

template <auto Function>
Outputs lowerWithAlpha(Node& node) {
  return Function(node.getInput(0), node.getFloat("alpha"));
}

Tensor mish(Tensor x) { return x * tanh(softplus(x)); }
Tensor hardSwish(Tensor x) { return x * hardSigmoid(x, 1.0 / 6, 0.5); }
Tensor celu(Tensor x, double alpha) { return alpha * elu(x / alpha, 1); }
Tensor swish(Tensor x, double alpha) { return x * sigmoid(alpha * x); }

Outputs lowerSelu(Node& node) {
  return node.getFloat("gamma") * elu(node.getInput(0), node.getFloat("alpha"));
}

Outputs lowerHardSigmoid(Node& node) {
  return hardSigmoid(node.getInput(0), node.getFloat("alpha"), node.getFloat("beta"));
}

Outputs lowerGelu(Node& node) {
  using namespace std::numbers;
  Tensor x = node.getInput(0);
  if (node.getChoice("approximate", {"none", "tanh"}) == "none")
    return x * (0.5 + 0.5 * erf(x * (1 / sqrt2)));
  return x * (0.5 + 0.5 * tanh(sqrt2 * inv_sqrtpi * x * (1 + 0.044715 * square(x))));
}

Outputs lowerPRelu(Node& node) {
  Tensor x = node.getInput(0);
  Tensor slope = node.getInput(1);
  if (node.getVersion() < 7 && slope.rank() == 1 && slope.size() > 1)
    slope = broadcastPerChannel(slope, x);
  return leakyRelu(x, broadcastTo(slope, x.shape()));
}

Outputs lowerShrink(Node& node) {
  Tensor x = toFloat(node.getInput(0));
  Tensor y = select(abs(x) > node.getFloat("lambd"), x - sign(x) * node.getFloat("bias"), 0);
  return node.getInput(0).isFloat() ? y : castTo(y, node.getType(0));
}

/// Before opset 13, these operators flatten all the axes from `axis` on.
template <Tensor (*Function)(Tensor, int64_t)>
Outputs lowerAlongAxis(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  if (node.getVersion() >= 13) return Function(x, axis);
  IntVector flatShape =
      concatDims(x.shape().take_front(axis), countElements(x.shape().drop_front(axis)));
  return reshape(Function(reshape(x, flatShape), axis), x.shape());
}

template <bool Log>
Tensor applySoftmax(Tensor x, int64_t axis) {
  return softmax(x, axis, Log);
}

Tensor hardmax(Tensor x, int64_t axis) {
  return toFloat(oneHot(argExtreme(Combiner::Max, x, axis), axis, x.dim(axis)));
}

}  // namespace

OperatorGroup getActivationOps() {
  return {"Activations",
          {{"Celu", lowerWithAlpha<celu>},
           {"Elu", lowerWithAlpha<elu>},
           {"Gelu", lowerGelu},
           {"HardSigmoid", lowerHardSigmoid},
           {"HardSwish", lowerActivation<hardSwish>},
           {"Hardmax", lowerAlongAxis<hardmax>},
           {"LeakyRelu", lowerWithAlpha<leakyRelu>},
           {"LogSoftmax", lowerAlongAxis<applySoftmax<true>>},
           {"Mish", lowerActivation<mish>},
           {"PRelu", lowerPRelu},
           {"Relu", lowerActivation<relu>},
           {"Selu", lowerSelu},
           {"Shrink", lowerShrink},
           {"Sigmoid", lowerActivation<sigmoid>},
           {"Softmax", lowerAlongAxis<applySoftmax<false>>},
           {"Softplus", lowerActivation<softplus>},
           {"Softsign", lowerActivation<softsign>},
           {"Swish", lowerWithAlpha<swish>},
           {"Tanh", lowerActivation<tanh>},
           {"ThresholdedRelu", lowerWithAlpha<thresholdedRelu>}}};
}

}  // namespace onnxc::lower
