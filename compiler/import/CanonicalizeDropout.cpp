// Recognizes dropout that is decomposed into random operators, and rewrites it as Dropout nodes.
//
// In-place, per-channel and alpha dropout, and stochastic depth, all threshold a uniform sample and
// apply the resulting mask with Mul or Where. Tracking the sample through scalar arithmetic gives
// the mask's two values and their probabilities, for any decomposition.
#include <cmath>

#include "compiler/import/ExportModes.h"
#include "compiler/import/TorchMetadata.h"

namespace onnxc::import {
namespace {

/// A tensor whose elements are a function of a uniform sample u from [0, 1).
struct RandomValue {
  proto::NodeProto* source;
  /// With a threshold, it is `low` where u is below that and `high` elsewhere. Without one, it
  /// runs linearly from `low` to `high`.
  double low, high;
  std::optional<double> threshold;
  /// The nodes that reshaped it after sampling.
  std::vector<const proto::NodeProto*> views;
};

/// A node that sets random elements of `data` to zero, and multiplies the others by `scale`.
struct MaskApplication {
  RandomValue mask;
  std::string data;
  bool keepsLow;
  double scale;

  double getKeepProbability() const { return keepsLow ? *mask.threshold : 1 - *mask.threshold; }
};

std::optional<double> applyScalar(const std::string& kind, ArrayRef<double> x) {
  if (kind == "Identity" || kind == "Cast" || kind == "CastLike") return x[0];
  if (kind == "Not") return x[0] == 0;
  if (kind == "Neg") return -x[0];
  if (kind == "Reciprocal") return 1 / x[0];
  if (kind == "Where" && x.size() == 3) return x[0] != 0 ? x[1] : x[2];
  if (x.size() != 2) return {};
  if (kind == "Add") return x[0] + x[1];
  if (kind == "Sub") return x[0] - x[1];
  if (kind == "Mul") return x[0] * x[1];
  if (kind == "Div") return x[0] / x[1];
  if (kind == "Equal") return x[0] == x[1];
  if (kind == "Less") return x[0] < x[1];
  if (kind == "LessOrEqual") return x[0] <= x[1];
  if (kind == "Greater") return x[0] > x[1];
  if (kind == "GreaterOrEqual") return x[0] >= x[1];
  return {};
}

class DropoutRewriter {
 public:
  explicit DropoutRewriter(proto::ModelProto& model)
      : graph(*model.mutable_graph()), opset(getOpset(model)) {}

  void run() {
    auto nodes = graph.listNodes();
    auto isSampler = [](proto::NodeProto* node) {
      return hasOpType(node, {"RandomUniform", "RandomUniformLike", "Bernoulli"});
    };
    if (none_of(nodes, isSampler)) return;
    // A parameter may be initialized to one value too, as a mask token is.
    Signature signature(graph.proto);
    for (const proto::TensorProto& tensor : graph.proto.initializer())
      if (signature.isPresent() ? !signature.kinds.contains(tensor.name())
                                : tensor.dims().empty() || isGeneratedName(tensor.name()))
        recordIfUniform(tensor.name(), tensor);
    llvm::erase_if(nodes, [](proto::NodeProto* node) { return node->output_size() != 1; });
    for (proto::NodeProto* node : nodes) analyzeNode(*node);
    for (proto::NodeProto* node : nodes)
      if (std::optional<MaskApplication> application = matchMaskApplication(*node))
        rewrite(*node, *application);
    eraseUnusedNodes();
  }

 private:
  //===- Analysis -----------------------------------------------------------------------------===//

  void recordIfUniform(const std::string& name, const proto::TensorProto& tensor) {
    if (!tensor.raw_data().empty() && isUniform(tensor))
      scalars[name] = decodeTensor(tensor).toFloats()[0];
  }

  std::optional<double> findScalar(const std::string& name) const {
    auto found = scalars.find(name);
    return found == scalars.end() ? std::nullopt : std::optional(found->second);
  }

  const RandomValue* findMask(const std::string& name) const {
    auto found = randomValues.find(name);
    return found != randomValues.end() && found->second.threshold ? &found->second : nullptr;
  }

  void analyzeNode(proto::NodeProto& node) {
    const std::string &kind = node.op_type(), &output = node.output(0);
    if (const proto::TensorProto* tensor = graph.findTensor(output))
      return recordIfUniform(output, *tensor);
    if (kind == "Constant" && findAttribute(node, "value_float")) {
      scalars[output] = getFloatAttribute(node, "value_float", 0);
    } else if (kind == "ConstantOfShape") {
      scalars[output] = 0;
      if (auto* value = findAttribute(node, "value")) recordIfUniform(output, value->t());
    } else if (kind == "RandomUniform" || kind == "RandomUniformLike") {
      randomValues[output] = {&node, getFloatAttribute(node, "low", 0),
                              getFloatAttribute(node, "high", 1)};
    } else if (node.input().empty()) {
      return;
    } else if (kind == "Bernoulli") {
      if (auto probability = findScalar(node.input(0)))
        randomValues[output] = {&node, 1, 0, probability};
    } else {
      analyzeArithmetic(node);
    }
  }

  void analyzeArithmetic(proto::NodeProto& node) {
    const std::string &kind = node.op_type(), &output = node.output(0);
    bool isView =
        hasOpType(&node, {"Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose", "Tile"});
    int operandCount = isView || kind == "CastLike" ? 1 : node.input_size();
    std::optional<RandomValue> value;
    std::vector<double> atLow, atHigh;
    for (const std::string& name : llvm::drop_end(node.input(), node.input_size() - operandCount)) {
      std::optional<double> scalar = findScalar(name);
      if (!scalar && (value || !randomValues.contains(name))) return;
      if (!scalar) value = randomValues.at(name);
      atLow.push_back(scalar ? *scalar : value->low);
      atHigh.push_back(scalar ? *scalar : value->high);
    }
    std::optional<double> low = isView ? atLow[0] : applyScalar(kind, atLow);
    std::optional<double> high = isView ? atHigh[0] : applyScalar(kind, atHigh);
    if (!value) {
      if (low) scalars[output] = *low;
      return;
    }
    if (isView) value->views.push_back(&node);
    if (!value->threshold) {
      double span = value->high - value->low;
      constexpr double rangeTolerance = 1e-6;  // The bounds of the sample are float32 attributes.
      if (kind == "Floor" && std::abs(span - 1) < rangeTolerance) {
        low = std::floor(value->low);
        high = *low + 1;
        value->threshold = *high - value->low;
      } else if (low && (kind.starts_with("Less") || kind.starts_with("Greater"))) {
        double bound = findScalar(node.input(0)) ? atLow[0] : atLow[1];
        value->threshold = (bound - value->low) / span;
      } else if (!isView && !hasOpType(&node, {"Add", "Sub", "Mul", "Identity", "CastLike"}) &&
                 !(kind == "Cast" && isFloatCast(node))) {
        return;
      }
    }
    if (!low || !high) return;
    value->low = *low;
    value->high = *high;
    randomValues[output] = *value;
  }

  static bool isFloatCast(proto::NodeProto& node) {
    using Type = proto::TensorProto;
    return is_contained({Type::FLOAT, Type::DOUBLE, Type::FLOAT16, Type::BFLOAT16},
                        getIntAttribute(node, "to", 0));
  }

  std::optional<MaskApplication> matchMaskApplication(proto::NodeProto& node) const {
    std::optional<MaskApplication> result;
    if (node.op_type() == "Mul" && node.input_size() == 2) {
      for (int index : {0, 1})
        if (const RandomValue* mask = findMask(node.input(index));
            mask && (mask->low == 0) != (mask->high == 0))
          result = {*mask, node.input(1 - index), mask->high == 0, mask->low + mask->high};
    } else if (node.op_type() == "Where" && node.input_size() == 3) {
      const RandomValue* mask = findMask(node.input(0));
      for (int index : {1, 2})
        if (mask && mask->low != mask->high && findScalar(node.input(3 - index)) == 0)
          result = {*mask, node.input(index), (mask->low != 0) == (index == 1), 1};
    }
    bool isValid = result && !randomValues.contains(node.output(0)) &&
                   !randomValues.contains(result->data) && result->getKeepProbability() > 0 &&
                   result->getKeepProbability() <= 1;
    return isValid ? result : std::nullopt;
  }

  /// The index of the input that the node multiplies by `factor`, if that is all it does.
  std::optional<int> matchScaling(proto::NodeProto* node, double factor) const {
    if (!hasOpType(node, {"Mul", "Div"}) || node->input_size() != 2) return {};
    bool divides = node->op_type() == "Div";
    for (int index : {0, 1})
      if (auto other = findScalar(node->input(1 - index));
          other && !(divides && index == 1) && isClose(divides ? 1 / *other : *other, factor))
        return index;
    return {};
  }

  static bool isClose(double first, double second) {
    constexpr double float16Tolerance = 1e-3;  // The constants may be float16.
    return std::abs(first - second) <= float16Tolerance * std::abs(second);
  }

  //===- Rewriting ----------------------------------------------------------------------------===//

  void rewrite(proto::NodeProto& node, MaskApplication application) {
    double keepProbability = application.getKeepProbability();
    std::vector<Use> readers = graph.getUses(node.output(0));
    // The compensation for the dropped elements may be a separate node, before or after.
    if (isClose(application.scale, 1)) {
      proto::NodeProto* producer = graph.getProducer(application.data);
      if (auto index = matchScaling(producer, 1 / keepProbability)) {
        application.data = producer->input(*index);
        application.scale = 1 / keepProbability;
      } else if (readers.size() == 1 && matchScaling(readers[0].node, 1 / keepProbability)) {
        replaceNode(*readers[0].node, "Identity", {node.output(0)});
        application.scale = 1 / keepProbability;
      }
    }

    insertBefore(node);
    std::string factor = addDropoutFactor(application);
    std::string multiplier = isClose(application.scale, 1 / keepProbability)
                                 ? factor
                                 : addModeSelection(factor, 1, application.scale, 0);
    replaceNode(node, "Mul", {application.data, castLike(multiplier, application.data)});
    // Alpha dropout also adds a function of the mask.
    for (Use reader : readers) {
      if (!reader.matches({"Add"}) || reader.node->input_size() != 2) continue;
      const RandomValue* offset = findMask(reader.node->input(1 - reader.index));
      if (!offset || offset->source != application.mask.source) continue;
      auto [kept, dropped] = application.keepsLow ? std::pair(offset->low, offset->high)
                                                  : std::pair(offset->high, offset->low);
      replaceNode(
          *reader.node, "Add",
          {node.output(0), castLike(addModeSelection(factor, 0, kept, dropped), application.data)});
    }
  }

  /// Dropout of ones in the mask's shape: 0 or 1 / keep probability in training, and else 1.
  std::string addDropoutFactor(const MaskApplication& application) {
    proto::NodeProto& source = *application.mask.source;
    std::string& baseFactor = factors[&source];
    if (baseFactor.empty()) {
      proto::AttributeProto* sizes = findAttribute(source, "shape");
      Shape dims = sizes ? to_vector(sizes->ints()) : Shape();
      std::string shape = source.input().empty() ? graph.addConstant(dims).output(0)
                                                 : addNode("Shape", {source.input(0)});
      std::string ones = addNode("Expand", {addScalar(1), shape});
      double ratio = 1 - application.getKeepProbability();
      baseFactor =
          opset >= 12 ? addNode("Dropout", {ones, addScalar(ratio)}) : addNode("Dropout", {ones});
      if (opset < 12) setAttribute(*previous, "ratio", static_cast<float>(ratio));
      previous->set_name(source.name());
      source.clear_name();
    }
    std::string factor = baseFactor;
    for (const proto::NodeProto* view : application.mask.views) {
      std::vector<std::string> inputs(view->input().begin(), view->input().end());
      inputs[0] = factor;
      factor = addNode(view->op_type(), inputs);
      *previous->mutable_attribute() = view->attribute();
    }
    return factor;
  }

  std::string addModeSelection(const std::string& factor, double inference, double kept,
                               double dropped) {
    std::string isDropped = addNode("Equal", {factor, addScalar(0)});
    std::string training = addNode("Where", {isDropped, addScalar(dropped), addScalar(kept)});
    std::string isInference = addNode("Equal", {factor, addScalar(1)});
    return addNode("Where", {isInference, addScalar(inference), training});
  }

  std::string castLike(const std::string& value, const std::string& like) {
    return opset >= 15 ? addNode("CastLike", {value, like}) : value;
  }

  std::string addScalar(double value) { return graph.addScalar(value).output(0); }

  void insertBefore(proto::NodeProto& node) {
    auto nodes = graph.proto.mutable_node();
    auto position = std::find(nodes->pointer_begin(), nodes->pointer_end(), &node);
    previous = position == nodes->pointer_begin() ? &graph.addScalar(0) : *std::prev(position);
  }

  std::string addNode(const std::string& kind, ArrayRef<std::string> inputs) {
    std::string output = fmt::format("dropout/{}_{}", kind, graph.proto.node_size());
    previous = &graph.addNode(kind, inputs, graph.makeUniqueName(output), previous);
    return previous->output(0);
  }

  void replaceNode(proto::NodeProto& node, const char* kind, ArrayRef<std::string> inputs) {
    append_range(replacedValues, node.input());
    node.set_op_type(kind);
    node.mutable_input()->Assign(inputs.begin(), inputs.end());
    // The record of the original call would no longer match the inputs.
    eraseIf(*node.mutable_metadata_props(),
            [](const auto& entry) { return entry.key().ends_with(".fx_node"); });
  }

  /// Removes the nodes that only the replaced ones needed.
  void eraseUnusedNodes() {
    graph.reindex();
    std::set<const proto::NodeProto*> unused;
    Names outputs;
    while (!replacedValues.empty()) {
      std::string name = replacedValues.pop_back_val();
      const proto::NodeProto* node = graph.getProducer(name);
      if (!node || node->output_size() != 1 || graph.isOutput(name) ||
          !all_of(graph.getUses(name), [&](Use use) { return unused.contains(use.node); }) ||
          !unused.insert(node).second)
        continue;
      outputs.insert(name);
      append_range(replacedValues, node->input());
    }
    graph.eraseProducers(outputs);
  }

  Graph graph;
  int opset;
  /// The tensors that hold one constant value.
  std::map<std::string, double> scalars;
  std::map<std::string, RandomValue> randomValues;
  std::map<const proto::NodeProto*, std::string> factors;
  SmallVector<std::string> replacedValues;
  proto::NodeProto* previous = nullptr;  ///< The node that the next new one follows.
};

}  // namespace

void canonicalizeDropout(proto::ModelProto& model) {
  if (getOpset(model) >= 11) DropoutRewriter(model).run();
}

}  // namespace onnxc::import
