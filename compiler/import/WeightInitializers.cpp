// Initializes the parameters that have no values in the file, or that a flag reinitializes.
#include <random>

#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

/// The seed is the tensor's name and `salt`, so that compilation is reproducible.
template <typename Distribution>
void fillTensor(proto::TensorProto& tensor, ShapeRef shape, Distribution distribution,
                const std::string& salt = "") {
  constexpr int64_t maxElementCount = 1 << 29;
  require(countElements(shape) <= maxElementCount,
          "cannot initialize \"{}\" with more than {} elements; its shape is {}", tensor.name(),
          maxElementCount, shape);
  std::string key = tensor.name() + salt;
  std::seed_seq seed(key.begin(), key.end());
  std::mt19937_64 generator(seed);
  Array values(shape, Element::F32);
  for (layer::Scalar& value : values.values) value.floating = distribution(generator);
  encodeTensor(tensor, values);
}

auto makeUniform(double low, double high) { return std::uniform_real_distribution(low, high); }

/// The axis of a layer's weights that indexes its outputs.
int getOutputAxis(Use use, int rank) {
  if (use.matches({"Gemm"})) return getIntAttribute(*use.node, "transB", 0) == 0 ? 1 : 0;
  return use.matches({"MatMul"}, {1}) ? rank - 1 : 0;
}

/// PyTorch's default initialization: weights uniform within ±1 / √(fan-in), or √(hidden size) in a
/// recurrent layer; embeddings standard normal; scales 1; biases and all else 0.
void initializeTensor(const Graph& graph, proto::TensorProto& tensor, ShapeRef shape,
                      const std::string& salt = "") {
  std::vector<Use> uses = graph.getUses(tensor.name());
  auto isScale = [](Use use) {
    return use.matches({"Mul"}) ||
           (use.node->op_type().ends_with("Normalization") && use.index == 1) ||
           use.matches({"BatchNormalization"}, {4});
  };
  if (any_of(uses, isScale)) return fillTensor(tensor, shape, [](auto&) { return 1; });
  if (anyMatches(uses, {"PRelu"}, {1}))
    return fillTensor(tensor, shape, [](auto&) { return 0.25; });
  if (anyMatches(uses, {"Gather"}, {0}))
    return fillTensor(tensor, shape, std::normal_distribution(), salt);
  if (shape.size() < 2 || uses.empty() || uses[0].matches({"Add"}))
    return fillTensor(tensor, shape, [](auto&) { return 0; });
  IntVector inputs = layer::dropDims(shape, getOutputAxis(uses[0], static_cast<int>(shape.size())));
  if (uses[0].matches({"LSTM", "GRU", "RNN"}))
    inputs = {getIntAttribute(*uses[0].node, "hidden_size", shape.back())};
  double bound = 1 / std::sqrt(std::max<int64_t>(countElements(inputs), 1));
  fillTensor(tensor, shape, makeUniform(-bound, bound), salt);
}

/// The weights and the biases of the last layer before `output`, past any activation.
std::vector<Use> findHead(const Graph& graph, const std::string& output) {
  std::vector<Use> biases;
  proto::NodeProto* node = graph.getProducer(output);
  constexpr int maxDistance = 8;  // In nodes. It also ends the search in a cyclic graph.
  for (int distance = 0; distance < maxDistance && node && !node->input().empty(); ++distance) {
    int data = 0;
    if (node->op_type() == "Add" && node->input_size() == 2 && biases.empty()) {
      data = graph.findInitializer(node->input(0)) ? 1 : 0;
      biases.push_back({node, 1 - data});
    } else if (!hasOpType(node, {"Softmax", "LogSoftmax", "Sigmoid", "Identity", "Cast"})) {
      break;
    }
    node = graph.getProducer(node->input(data));
  }
  Use weights{node, 1};
  require(hasOpType(node, {"Gemm", "MatMul"}) && node->input_size() >= 2,
          "--head: the model does not end in a Gemm or MatMul");
  if (node->input_size() > 2 && !node->input(2).empty()) biases.push_back({node, 2});
  // An unoptimized export transposes the weight of a Linear on more than two axes.
  if (proto::NodeProto* view = graph.getProducer(weights.name());
      hasOpType(view, {"Transpose"}) && view->input_size() == 1 && weights.matches({"MatMul"}) &&
      graph.getUses(weights.name()).size() == 1)
    weights = {view, 0};
  biases.insert(biases.begin(), weights);
  return biases;
}

}  // namespace

std::optional<proto::TensorProto> sampleTensor(proto::NodeProto& node) {
  proto::AttributeProto* shape = findAttribute(node, "shape");
  if (!shape || !hasOpType(&node, {"RandomUniform", "RandomNormal"})) return {};
  auto getFloat = std::bind_front(getFloatAttribute, std::ref(node));
  proto::TensorProto tensor;
  tensor.set_name(node.output(0));
  tensor.set_data_type(static_cast<int>(getIntAttribute(node, "dtype", proto::TensorProto::FLOAT)));
  IntVector dims(shape->ints().begin(), shape->ints().end());
  if (node.op_type() == "RandomUniform")
    fillTensor(tensor, dims, makeUniform(getFloat("low", 0), getFloat("high", 1)));
  else
    fillTensor(tensor, dims, std::normal_distribution(getFloat("mean", 0), getFloat("scale", 1)));
  return tensor;
}

void promoteInputs(Graph& graph, Roles& roles, function_ref<bool(const std::string&)> isSelected) {
  eraseIf(*graph.proto.mutable_input(), [&](const proto::ValueInfoProto& input) {
    if (graph.findInitializer(input.name()) || !isSelected(input.name())) return false;
    proto::TensorProto tensor;
    tensor.set_data_type(input.type().tensor_type().elem_type());
    require(isFloat(tensor), "--param: the input \"{}\" does not have a float type", input.name());
    Shape shape;
    for (const auto& dim : input.type().tensor_type().shape().dim()) {
      require(dim.has_dim_value(),
              "--param: the input \"{}\" has no fixed shape; export it with static dimensions",
              input.name());
      shape.push_back(dim.dim_value());
    }
    initializeTensor(graph, graph.addInitializer(std::move(tensor), input.name()), shape);
    roles[input.name()] = {Role::Parameter, "--param"};
    return true;
  });
}

void reinitializeWeights(Graph& graph, Roles& roles, uint32_t seed) {
  for (proto::TensorProto& tensor : *graph.proto.mutable_initializer()) {
    const RoleAssignment& assignment = roles[tensor.name()];
    bool isRunningStatistic = assignment.role == Role::Statistic && !assignment.isAdapted &&
                              anyMatches(graph.getUses(tensor.name()), {"BatchNormalization"});
    if (assignment.role == Role::Parameter || isRunningStatistic)
      initializeTensor(graph, tensor, getShape(tensor), fmt::format("/{}", seed));
  }
}

void replaceHead(Graph& graph, Roles& roles, const Annotations& annotations, int64_t outputs) {
  Names dataDependent = graph.findDataDependentValues();
  auto varying = find_if(graph.proto.output(), [&](const proto::ValueInfoProto& output) {
    return dataDependent.contains(output.name());
  });
  auto outputIndex = static_cast<int>(
      varying == graph.proto.output().end() ? 0 : varying - graph.proto.output().begin());
  std::vector<std::vector<Use>> heads = {findHead(graph, graph.proto.output(outputIndex).name())};
  if (!annotations.trainingOutputs.empty())
    heads.push_back(findHead(graph, annotations.trainingOutputs[outputIndex]));

  for (auto [index, use] : enumerate(heads[0])) {
    bool isBias = index > 0;
    std::string name = use.name();
    proto::TensorProto* tensor = graph.findInitializer(name);
    require(tensor && tensor->dims_size() == (isBias ? 1 : 2) &&
                heads.back().size() == heads[0].size() && heads.back()[index].name() == name,
            "--head: \"{}\" is not an initializer of the last layer's shape", name);
    if (graph.getUses(name).size() > heads.size()) {
      tensor = &graph.addInitializer(*tensor, name = graph.makeUniqueName(name));
      for (const std::vector<Use>& head : heads) graph.redirectUse(head[index], name);
    }
    initializeTensor(
        graph, *tensor,
        layer::replaceDim(getShape(*tensor), isBias ? 0 : getOutputAxis(use, 2), outputs));
    eraseIf(*graph.proto.mutable_input(), [&](const auto& input) { return input.name() == name; });
    RoleAssignment& assignment = roles[name];
    assignment.assign(Role::Parameter, "--head");
    assignment.isAdapted = assignment.isFrozenByFlag = false;
    assignment.exportDefect.clear();
  }

  // The shapes that the file records are stale now.
  for (proto::ValueInfoProto& value : *graph.proto.mutable_value_info())
    if (value.type().has_tensor_type()) value.mutable_type()->mutable_tensor_type()->clear_shape();
  auto* shape = graph.proto.mutable_output(outputIndex)
                    ->mutable_type()
                    ->mutable_tensor_type()
                    ->mutable_shape();
  if (shape->dim_size() > 0) shape->mutable_dim()->rbegin()->set_dim_value(outputs);
}

}  // namespace onnxc::import
