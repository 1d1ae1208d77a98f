// Reverts the changes that TensorFlow's optimizer and tf2onnx make to a Keras model.
//
// They do not record the variables. They merge equal tensors, delete additions of zero, and fold
// BatchNormalization into a multiplication. An untrained model is affected most, and is also the
// only kind that can be restored, since Keras initializes those tensors to known values.
#include <cmath>

#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

constexpr float kerasEpsilon = 1e-3F;
constexpr float kerasMomentum = 0.99F;
constexpr const char* restoredReason = "Keras's default, which the exporter deleted";

/// "model/dense" for the node "model/dense/MatMul".
std::string getLayerName(const proto::NodeProto& node) {
  return StringRef(node.name()).rsplit('/').first.str();
}

bool isFoldedBatchNorm(const proto::NodeProto& node) {
  return node.name().ends_with("/batchnorm/mul_1");
}

/// Uniform except for rounding errors, which can vary across a tensor that TensorFlow computed.
bool isNearlyUniform(const proto::TensorProto& tensor) {
  std::vector<double> values = decodeTensor(tensor).toFloats();
  constexpr double tolerance = 1e-6;  // A few float32 rounding errors.
  return all_of(values,
                [&](double x) { return std::abs(x - values[0]) <= tolerance * std::abs(x); });
}

class KerasRestorer {
 public:
  KerasRestorer(Graph& graph, Roles& roles) : graph(graph), roles(roles) {}

  /// TensorFlow names a Python literal after the argument that it was given for.
  void markLiterals() {
    for (const proto::TensorProto& tensor : graph.proto.initializer()) {
      StringRef name = tensor.name();
      if (isFloat(tensor) && !name.contains("ReadVariableOp") && !roles.contains(tensor.name()) &&
          (tensor.dims().empty() || name.ends_with("/x:0") || name.ends_with("/y:0") ||
           name.ends_with("/Const:0")))
        roles[tensor.name()] = {Role::Constant, "a literal in TensorFlow's graph"};
    }
  }

  /// Whether every scale and bias still holds one value.
  bool isUntrained() const {
    return all_of(graph.proto.initializer(), [&](const proto::TensorProto& tensor) {
      Shape shape = getShape(tensor);
      bool isVector = is_contained(shape, countElements(shape)) && shape.size() != 2;
      return !isFloat(tensor) || roles.contains(tensor.name()) || !isVector ||
             isNearlyUniform(tensor);
    });
  }

  void untieWeights(proto::NodeProto& node) {
    for (int index = 0; index < node.input_size(); ++index) {
      Use use{&node, index};
      proto::TensorProto* tensor = findWeight(use);
      if (!tensor || !isUniform(*tensor)) continue;
      auto redirectToCopy = [&](const char* suffix, const RoleAssignment& assignment) {
        graph.redirectUse(use, addFilledInitializer(node, suffix, *tensor, getShape(*tensor),
                                                    getFirstElement(*tensor), assignment));
      };
      if (use.matches({"LSTM", "GRU", "RNN"}, {5, 6}))
        redirectToCopy("state", {Role::Constant, "an initial state"});
      else if (graph.getUses(use.name()).size() > 1)
        redirectToCopy("weight", {Role::Parameter, "merged with \"" + use.name() + "\" in export"});
    }
  }

  /// ONNX has two biases where Keras has one. If both trained, their sum would move twice as fast.
  void fixRecurrentBias(proto::NodeProto& node) {
    Use use{&node, 3};
    if (!use.matches({"LSTM", "RNN", "GRU"}) || node.input_size() < 4 ||
        getIntAttribute(node, "linear_before_reset", 0) != 0)
      return;
    proto::TensorProto* biases = findWeight(use);
    if (!biases || biases->dims_size() != 2) return;
    Array values = decodeTensor(*biases);
    Array half({biases->dims(0), biases->dims(1) / 2}, Element::F32);
    for (int64_t row = 0; row < half.shape[0]; ++row)
      for (int64_t column = 0; column < half.shape[1]; ++column)
        half.at({row, column}).floating =
            values.at({row, column}).floating + values.at({row, half.shape[1] + column}).floating;

    proto::TensorProto tensor = *biases;
    encodeTensor(tensor, Array(half.shape, Element::F32));
    const proto::NodeProto& zeros = graph.addConstant(tensor);
    std::string bias = graph.makeUniqueName(node.name() + "/bias");
    encodeTensor(graph.addInitializer(tensor, bias), half);
    proto::NodeProto& concat =
        graph.addNode("Concat", {bias, zeros.output(0)}, graph.makeUniqueName(bias), &zeros);
    setAttribute(concat, "axis", 1);
    graph.redirectUse(use, concat.output(0));
  }

  /// tf2onnx emits this TensorFlow operator, although ONNX does not define it.
  void replaceErfc(proto::NodeProto& node) {
    if (node.op_type() != "Erfc" || node.output_size() != 1) return;
    node.set_op_type("Erf");
    graph.appendNode(node, "Sub", graph.addScalar(1).output(0)).mutable_input()->SwapElements(0, 1);
    graph.reindex();
  }

  void restoreBatchNorm(proto::NodeProto& node) {
    proto::TensorProto* factor = node.input_size() == 2 ? findWeight({&node, 1}) : nullptr;
    if (!isFoldedBatchNorm(node) || !factor || factor->dims().empty()) return;
    Shape shape = getShape(*factor);
    int64_t channels = node.op_type() == "Conv" ? shape[0] : shape.back();
    float epsilon = kerasEpsilon;
    proto::NodeProto* last = &node;
    if (node.op_type() == "Mul") {  // By 1 / √(1 + epsilon).
      channels = countElements(shape);
      epsilon = static_cast<float>(std::pow(getFirstElement(*factor), -2) - 1);
      if (!(epsilon > 0 && epsilon < 1)) return;
      node.set_op_type("Identity");
      node.mutable_input()->RemoveLast();
      graph.reindex();
    } else {
      Array values = decodeTensor(*factor);
      for (layer::Scalar& value : values.values) value.floating *= std::sqrt(1.0 + epsilon);
      encodeTensor(*factor, values);
    }

    std::vector<std::string> inputs;
    node.set_name(getLayerName(node));
    for (auto [name, value] : {std::pair("gamma", 1), {"beta", 0}, {"mean", 0}, {"variance", 1}})
      inputs.push_back(addFilledInitializer(node, name, *factor, channels, value));
    // ONNX needs the channels on axis 1. Where they are last, all the other axes become rows.
    bool isChannelsLast = node.op_type() != "Conv" && shape.back() == channels;
    std::string original = graph.makeUniqueName(node.name() + "/shape");
    if (isChannelsLast) {
      last = &graph.appendNode(node, "Reshape", graph.addConstant({-1, channels}).output(0));
      graph.addNode("Shape", node.output(0), original, &node);
    }
    last = &graph.appendNode(*last, "BatchNormalization", inputs);
    setAttribute(*last, "epsilon", epsilon);
    setAttribute(*last, "momentum", kerasMomentum);
    setMetadata(*last->mutable_metadata_props(), biasedVarianceKey, "true");
    if (isChannelsLast) graph.appendNode(*last, "Reshape", original);
  }

  void restoreBias(proto::NodeProto& node) {
    if (node.input_size() != 2 || node.output_size() != 1 || reachesBias(node)) return;
    proto::TensorProto* tensor = findWeight({&node, 1});
    // LayerNormalization ends in (x - mean) · (gamma / deviation).
    proto::NodeProto* gain = graph.getProducer(node.input(1));
    bool isNorm = node.op_type() == "Mul" && gain && gain->input_size() == 2 &&
                  gain->input(0).contains("Rsqrt");
    if (isNorm) tensor = findWeight({gain, 1});
    if (!tensor || tensor->dims().empty() || graph.getUses(tensor->name()).size() > 1) return;

    auto addBias = [&](ShapeRef shape) {
      return addFilledInitializer(node, "bias", *tensor, shape, 0);
    };
    if (isNorm)
      graph.appendNode(node, "Add", addBias(getShape(*tensor)));
    else if (node.op_type() == "MatMul")
      graph.appendNode(node, "Add", addBias(getShape(*tensor).back()));
    else if (node.op_type() == "Conv")
      graph.redirectUse({&node, 2}, addBias(tensor->dims(0)));
    else if (node.op_type() == "ConvTranspose" && tensor->dims_size() > 1)
      graph.redirectUse({&node, 2}, addBias(tensor->dims(1) * getIntAttribute(node, "group", 1)));
  }

 private:
  /// The initializer at an input, unless it is known not to be a variable.
  proto::TensorProto* findWeight(Use use) {
    proto::TensorProto* tensor = graph.findInitializer(use.name());
    bool isConstant = roles.contains(use.name()) && roles[use.name()].role == Role::Constant;
    bool isWeight = tensor && isFloat(*tensor) && !tensor->raw_data().empty() && !isConstant;
    return isWeight ? tensor : nullptr;
  }

  static double getFirstElement(const proto::TensorProto& tensor) {
    return decodeTensor(tensor).toFloats()[0];
  }

  std::string addFilledInitializer(const proto::NodeProto& owner, const char* suffix,
                                   const proto::TensorProto& like, ShapeRef shape, double value,
                                   RoleAssignment assignment = {Role::Parameter, restoredReason}) {
    std::string name = graph.makeUniqueName(getLayerName(owner) + "/" + suffix);
    Array array(shape, Element::F32);
    std::ranges::fill(array.values, layer::Scalar{.floating = value});
    encodeTensor(graph.addInitializer(like, name), array);
    roles[name] = std::move(assignment);
    return name;
  }

  /// Whether a bias, or a normalization that would cancel one, follows the node.
  bool reachesBias(const proto::NodeProto& node, int depth = 0) {
    constexpr int maxViewCount = 6;  // It also ends the search in a cyclic graph.
    return node.output_size() == 1 && any_of(graph.getUses(node.output(0)), [&](Use use) {
             if (use.matches({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity"}, {0}))
               return depth < maxViewCount && reachesBias(*use.node, depth + 1);
             return use.matches({"BatchNormalization"}) ||
                    (use.matches({"Add"}) && use.node->input_size() == 2 &&
                     findWeight({use.node, 1 - use.index}));
           });
  }

  Graph& graph;
  Roles& roles;
};

}  // namespace

void restoreKerasLayers(Graph& graph, Roles& roles, MLIRContext& context) {
  KerasRestorer restorer(graph, roles);
  auto applyToAll = [&](void (KerasRestorer::*rule)(proto::NodeProto&)) {
    for (proto::NodeProto* node : graph.listNodes()) (restorer.*rule)(*node);
  };
  restorer.markLiterals();
  bool isUntrained = restorer.isUntrained();
  applyToAll(&KerasRestorer::untieWeights);
  applyToAll(&KerasRestorer::fixRecurrentBias);
  applyToAll(&KerasRestorer::replaceErfc);
  if (isUntrained) {
    applyToAll(&KerasRestorer::restoreBatchNorm);
    applyToAll(&KerasRestorer::restoreBias);
  }

  if (any_of(roles, [](const auto& role) { return role.second.reason == restoredReason; }))
    emitRemark(UnknownLoc::get(&context),
               "the exporter deletes zero biases and untrained BatchNormalization, so they are "
               "restored with Keras's defaults; for a layer with use_bias=False, pass --freeze "
               "'*LAYER/bias'");
  for (const proto::NodeProto& node : graph.proto.node())
    if (isFoldedBatchNorm(node) && node.input_size() >= 2 && graph.findInitializer(node.input(1)))
      roles[node.input(1)] = {
          .role = Role::Parameter,
          .reason = "a float initializer",
          .exportDefect =
              "tf2onnx folded a trained BatchNormalization into this tensor, so that layer's "
              "statistics would stay fixed; no export keeps the layer"};
}

}  // namespace onnxc::import
