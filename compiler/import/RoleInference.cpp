// Assigns roles where the file records none: from the operators' schemas, then by rank and use.
#include <onnx/defs/schema.h>

#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

bool isView(Use use) {
  return use.matches({"Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Cast",
                      "QuantizeLinear", "DequantizeLinear"},
                     {0});
}

/// The node that computes a value, looking through views.
proto::NodeProto* findSource(const Graph& graph, const std::string& name) {
  constexpr int maxDistance = 8;
  proto::NodeProto* node = graph.getProducer(name);
  for (int distance = 0; distance < maxDistance; ++distance) {
    if (!node || node->input().empty() || !isView({node, 0})) break;
    node = graph.getProducer(node->input(0));
  }
  return node;
}

/// The other input of a binary node; empty if the node has another number.
std::string getOtherInput(Use use) {
  return use.node->input_size() == 2 ? use.node->input(1 - use.index) : "";
}

//===- Values that only fixed tables have -----------------------------------------------------===//

bool isAdditiveMask(const std::vector<double>& values) {
  constexpr double maxMaskValue = -1e4;  // BERT's mask; other models use lower values.
  return any_of(values, [](double value) { return value <= maxMaskValue; });
}

bool isBinaryMask(const std::vector<double>& values) {
  auto oneCount = llvm::count(values, 1.0), zeroCount = llvm::count(values, 0.0);
  return oneCount > 0 && zeroCount > 0 && oneCount + zeroCount == std::ssize(values);
}

bool isSinusoidTable(const std::vector<double>& values, ShapeRef shape) {
  if (shape.size() < 2 || shape.back() % 2 != 0 || std::ssize(values) == shape.back()) return false;
  constexpr double tolerance = 1e-2;  // The table may be bfloat16.
  // Each sine is adjacent to its cosine, or half a row before it.
  auto hasPairsAt = [&](int64_t distance) {
    for (int64_t index = 0; index < std::ssize(values); ++index)
      if (index / distance % 2 == 0 &&
          std::abs(std::hypot(values[index], values[index + distance]) - 1) > tolerance)
        return false;
    return true;
  };
  // The rows of an identity matrix of width 2 are such pairs too.
  return (hasPairsAt(1) || hasPairsAt(shape.back() / 2)) &&
         any_of(values, [](double value) { return value != std::round(value); });
}

class RoleInference {
 public:
  RoleInference(const proto::ModelProto& model, const Graph& graph)
      : graph(graph),
        opset(getOpset(model)),
        isFromTorch(model.producer_name() == "pytorch"),
        dataDependent(graph.findDataDependentValues()) {}

  RoleAssignment assignRole(const std::string& name, const proto::TensorProto& tensor) const {
    // The uses of the tensor, after any arithmetic on constants alone.
    std::vector<Use> uses = graph.findFinalUses(name, [&](Use use) {
      return !isAttributeLike(use) && use.node->output_size() == 1 &&
             !dataDependent.contains(use.node->output(0)) && !graph.isOutput(use.node->output(0));
    });
    auto anyUse = [&](bool (RoleInference::*test)(Use) const) {
      return any_of(uses, std::bind_front(test, this));
    };
    auto makeBuffer = [](const char* reason) {
      return RoleAssignment{.role = Role::Constant, .reason = reason, .isLoadable = true};
    };
    if (!uses.empty() && all_of(uses, [&](Use use) { return isAttributeLike(use); }))
      return {Role::Constant, "a non-differentiable input of its node"};
    if (anyUse(&RoleInference::isQuantizationScale))
      return {Role::Constant, "a quantization scale"};
    if (isFromTorch && name.starts_with('/') && name.contains("/Constant"))
      return {Role::Constant, "a literal from a Constant node"};
    if (isTriangularMask(tensor)) return {Role::Constant, "a mask with a triangular pattern"};
    if (isUniform(tensor) && anyUse(&RoleInference::isGroupNormFiller))
      return {Role::Constant, "the identity scale or bias inside a GroupNorm"};

    bool isOperand = isLayerOperand(graph, name);
    if (!isOperand && anyUse(&RoleInference::isInputStatistic))
      return makeBuffer("a statistic of the input");
    if (StringRef leaf = getLeafName(name);
        !isOperand &&
        (leaf.starts_with("running_") || leaf.starts_with("moving_") || leaf == "inv_freq"))
      return makeBuffer("a buffer, by its name");
    if (getElementCount(tensor) == 1 && isLiteral(name, tensor, isOperand, uses))
      return {Role::Constant, "a scalar literal"};

    std::vector<double> values = decodeTensor(tensor).toFloats();
    auto isReadBy = [&](OpTypes kinds) {
      return anyMatches(graph.findFinalUses(name, isView), kinds);
    };
    if (isAdditiveMask(values) && !isReadBy({"MatMul", "Gemm", "Conv"}))
      return {Role::Constant, "a mask with values of -10,000 or less"};
    if (isBinaryMask(values) && isReadBy({"Mul"})) return makeBuffer("a mask with only 0 and 1");
    if (isSinusoidTable(values, getShape(tensor))) return {Role::Constant, "a table of sinusoids"};
    return {Role::Parameter, "a float initializer"};
  }

 private:
  /// An input that configures its node. The list adds those that the schemas do not classify.
  bool isAttributeLike(Use use) const {
    if (use.matches({"Range", "OneHot", "MelWeightMatrix", "Equal", "Less", "Greater",
                     "LessOrEqual", "GreaterOrEqual"}) ||
        (use.index > 0 &&
         use.matches({"Resize", "Upsample", "Clip", "Pad", "Dropout", "Pow", "CastLike",
                      "RotaryEmbedding", "STFT", "QuantizeLinear", "DequantizeLinear"})) ||
        use.matches({"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}, {2}))
      return true;
    // Rounding has a zero gradient, but its operand is still a weight; so is a learned state.
    if (use.matches({"Floor", "Ceil", "Round", "Sign", "LSTM", "GRU", "RNN"})) return false;
    const auto* schema = proto::OpSchemaRegistry::Schema(use.node->op_type(), opset);
    return schema && std::cmp_less(use.index, schema->inputs().size()) &&
           schema->inputs()[use.index].GetDifferentiationCategory() ==
               proto::OpSchema::NonDifferentiable;
  }

  /// `quantize_dynamic` applies its scales with Mul, to the result of an integer operator.
  bool isQuantizationScale(Use use) const {
    if (use.node->op_type().starts_with("QLinear")) return true;
    return use.matches({"Mul"}) &&
           hasOpType(findSource(graph, getOtherInput(use)),
                     {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"});
  }

  bool isGroupNormFiller(Use use) const {
    if (!use.matches({"InstanceNormalization"}, {1, 2}) || use.node->output().empty()) return false;
    std::vector<Use> after = graph.getUses(use.node->output(0));
    return hasOpType(graph.getProducer(use.node->input(0)), {"Reshape"}) && after.size() == 1 &&
           after[0].matches({"Reshape"});
  }

  /// Whether a value is a model input that has only been rearranged, shifted or rescaled.
  bool isRawInput(std::string name) const {
    constexpr int maxDistance = 12;
    for (int distance = 0; distance < maxDistance && !graph.isInput(name); ++distance) {
      Use use{graph.getProducer(name), 0};
      if (!use.node || use.node->input().empty()) return false;
      std::string operand = getOtherInput(use);
      const proto::TensorProto* factor = use.matches({"Mul"}) ? graph.findTensor(operand) : nullptr;
      bool isRescaling = (use.matches({"Sub", "Div"}) && !dataDependent.contains(operand)) ||
                         (factor && factor->dims().empty());
      if (!isRescaling &&
          !use.matches({"Cast", "Identity", "Transpose", "Reshape", "Flatten", "Clip"}))
        return false;
      name = use.node->input(0);
    }
    return graph.isInput(name);
  }

  /// As in (x - mean) / std, or (x - mean) * inverse_std.
  bool isInputStatistic(Use use) const {
    if (use.matches({"Sub", "Div"}, {1})) return isRawInput(use.node->input(0));
    std::string other = getOtherInput(use);
    return use.matches({"Mul"}) && hasOpType(graph.getProducer(other), {"Sub"}) &&
           isRawInput(other);
  }

  bool isEpsilon(Use use) const {
    return use.matches({"Add", "Max"}) && use.node->output_size() == 1 &&
           any_of(graph.getUses(use.node->output(0)), [](Use next) {
             return next.matches({"Sqrt", "Reciprocal", "Log"}) || next.matches({"Div"}, {1});
           });
  }

  /// For a tensor of one element. Only TorchScript's and TensorFlow's names identify a variable.
  bool isLiteral(const std::string& name, const proto::TensorProto& tensor, bool isOperand,
                 const std::vector<Use>& uses) const {
    if (isOperand && !tensor.dims().empty()) return false;
    constexpr double maxEpsilon = 1e-2;
    if (std::abs(decodeTensor(tensor).toFloats()[0]) <= maxEpsilon &&
        any_of(graph.getUses(name), [&](Use use) { return isEpsilon(use); }))
      return true;
    if (name.contains("ReadVariableOp") || (isFromTorch && !isGeneratedName(name))) return false;
    return tensor.dims().empty() || isGeneratedName(name) || anyMatches(uses, {"Div"}, {1});
  }

  const Graph& graph;
  int opset;
  bool isFromTorch;
  Names dataDependent;
};

/// Makes initializers of the Constant nodes that would train as initializers, and of the random
/// nodes that produce a layer's weights.
void promoteNodes(const RoleInference& inference, Graph& graph, Roles& roles) {
  bool hasConstantLayers = any_of(graph.proto.node(), [&](const proto::NodeProto& node) {
    const proto::TensorProto* tensor =
        node.output_size() == 1 ? graph.findTensor(node.output(0)) : nullptr;
    return tensor && isFloat(*tensor) && isLayerOperand(graph, node.output(0));
  });
  Names promoted;
  for (proto::NodeProto& node : *graph.proto.mutable_node()) {
    if (node.output_size() != 1 || graph.isOutput(node.output(0))) continue;
    const std::string& name = node.output(0);
    if (!hasOpType(&node, {"Constant", "RandomUniform", "RandomNormal"})) continue;
    bool isOperand = isLayerOperand(graph, name);
    std::optional<proto::TensorProto> tensor = isOperand ? sampleTensor(node) : std::nullopt;
    if (const proto::TensorProto* constant = graph.findTensor(name)) tensor = *constant;
    if (!tensor || !isFloat(*tensor) ||
        !(isOperand || (hasConstantLayers && getElementCount(*tensor) > 1)) ||
        inference.assignRole(name, *tensor).role != Role::Parameter)
      continue;
    graph.addInitializer(std::move(*tensor), name);
    roles[name] = {Role::Parameter, "a " + node.op_type() + " used as a weight"};
    promoted.insert(name);
  }
  graph.eraseProducers(promoted);
}

}  // namespace

bool isLayerOperand(const Graph& graph, const std::string& name) {
  return any_of(graph.findFinalUses(name, isView), [&](Use use) {
    if (use.matches({"Add"}))
      return hasOpType(findSource(graph, getOtherInput(use)),
                       {"MatMul", "Gemm", "Conv", "ConvTranspose"});
    return use.matches({"MatMul", "Gemm", "Conv", "ConvTranspose", "PRelu", "LSTM", "GRU", "RNN"},
                       {1, 2}) ||
           use.matches({"LSTM", "GRU", "RNN"}, {3}) || use.matches({"Gather"}, {0}) ||
           (use.node->op_type().ends_with("Normalization") && (use.index == 1 || use.index == 2));
  });
}

void inferRoles(const proto::ModelProto& model, Graph& graph, Roles& roles) {
  RoleInference inference(model, graph);
  bool hasWeights = false;
  for (const proto::TensorProto& tensor : graph.proto.initializer()) {
    if (!isFloat(tensor)) continue;
    auto [entry, isNew] = roles.try_emplace(tensor.name());
    if (isNew) entry->second = inference.assignRole(tensor.name(), tensor);
    hasWeights |= entry->second.role == Role::Parameter || !entry->second.sources.empty();
  }
  if (!hasWeights) promoteNodes(inference, graph, roles);
}

}  // namespace onnxc::import
