// Lowers Dropout and the random operators. All use the run's seed, not their `seed` attribute.
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

Outputs lowerDropout(Node& node) {
  Tensor x = node.getInput(0);
  bool isActive = (node.program.isTraining && !node.getFlag("inference_mode")) ||
                  (node.hasInput(2) && node.getConstantInt(2) != 0) ||
                  (node.hasAttr("is_test") && !node.getFlag("is_test"));
  Tensor ratio =
      node.hasInput(1) ? detach(node.getScalar(1)) : node.builder.full(node.getFloat("ratio", 0.5));
  if (!isActive || ratio.getSplatValue() == 0) ratio = {};
  Tensor keepMask = ratio ? node.sampleUniform(x.shape(), x) >= ratio
                          : node.builder.full(1, x.shape(), Element::Bool);
  Tensor y = ratio ? select(keepMask, x * select(ratio < 1, 1 / (1 - ratio), 0), 0) : x;
  return {y, node.getVersion() < 10 ? toFloat(keepMask) : keepMask};
}

/// Uniform samples in the shape of the input, if there is one, or else in that of the attribute.
Tensor sampleOutput(Node& node) {
  return node.hasInput(0) ? node.sampleUniform(node.getInput(0).shape(), node.getInput(0))
                          : node.sampleUniform(node.getInts("shape"));
}

OnnxValue castToOutputType(Node& node, Tensor y) {
  DataType type = node.getDataType("dtype", node.hasInput(0) ? node.getType(0) : DataType::Float);
  return {castTo(y, type), type};
}

Outputs lowerRandomUniform(Node& node) {
  double low = node.getFloat("low");
  return castToOutputType(node, low + (node.getFloat("high") - low) * sampleOutput(node));
}

/// The Box-Muller transform.
Outputs lowerRandomNormal(Node& node) {
  Tensor radius = sqrt(-2 * log(sampleOutput(node)));
  return castToOutputType(node, node.getFloat("mean") + node.getFloat("scale") * radius *
                                                            cos(2 * pi * sampleOutput(node)));
}

Outputs lowerBernoulli(Node& node) {
  return castToOutputType(node, sampleOutput(node) < node.getInput(0));
}

/// The class whose logit is largest once Gumbel noise is added.
Outputs lowerMultinomial(Node& node) {
  Tensor x = node.getInput(0);
  Tensor logits = broadcast(x, {x.dim(0), node.getInt("sample_size"), x.dim(1)}, 1);
  Tensor noisy = logits - log(-log(node.sampleUniform(logits.shape(), logits)));
  return castToOutputType(node, argExtreme(Combiner::Max, noisy, 2));
}

}  // namespace

OperatorGroup getRandomOps() {
  return {"Random numbers",
          {{"Bernoulli", lowerBernoulli},
           {"Dropout", lowerDropout,
            "Drops during training, unless an export in training mode left it disabled"},
           {"Multinomial", lowerMultinomial},
           {"RandomNormal", lowerRandomNormal},
           {"RandomNormalLike", lowerRandomNormal},
           {"RandomUniform", lowerRandomUniform},
           {"RandomUniformLike", lowerRandomUniform}}};
}

}  // namespace onnxc::lower
