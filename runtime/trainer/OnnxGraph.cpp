// Reads and edits the graph of a serialized ONNX model.
#include "runtime/trainer/OnnxGraph.h"

#include <charconv>
#include <set>

#include "runtime/host/Hash.h"
#include "runtime/host/ModelQueries.h"
#include "runtime/host/Protobuf.h"
#include "runtime/portable/OnnxPatch.h"

namespace onnxc::runtime {
namespace {

using protobuf::encodeField;
using protobuf::Field;
using protobuf::rewriteFields;

using namespace onnx_field;

// Values of AttributeProto.type.
constexpr int integerAttribute = 2, tensorAttribute = 4;

std::vector<Field> findFields(const Bytes& message, uint64_t number) {
  std::vector<Field> fields;
  protobuf::forEachField(message, [&](const Field& field, auto) {
    if (field.number == number) fields.push_back(field);
  });
  return fields;
}

/// Empty if the field is absent.
Field findField(const Bytes& message, uint64_t number) {
  std::vector<Field> fields = findFields(message, number);
  return fields.empty() ? Field() : fields.front();
}

std::vector<Field> findInGraph(const Bytes& file, uint64_t number) {
  return findFields(findField(file, modelGraph).contents, number);
}

using Renamer = FunctionRef<std::string(std::string_view input)>;

/// Renames the inputs of all nodes, in subgraphs too, and drops the standardization nodes.
std::string rewriteNodes(const Bytes& graph, Renamer renameInput, int depth = 0) {
  constexpr int maxDepth = 100;
  if (depth > maxDepth) fail("the model's subgraphs are nested more than {} deep", maxDepth);
  auto rewriteInput = [&](const Bytes& input) {
    return encodeField(nodeInput, renameInput(input.view()));
  };
  auto rewriteAttribute = [&](const Bytes& attribute) {
    return encodeField(
        nodeAttribute, rewriteFields(attribute, attributeGraph, [&](const Bytes& body) {
          return encodeField(attributeGraph, rewriteNodes(body, renameInput, depth + 1));
        }));
  };
  return rewriteFields(graph, graphNode, [&](const Bytes& node) -> std::string {
    if (findField(node, nodeName).contents.view().starts_with(abi::standardizationPrefix))
      return "";
    Bytes renamed(rewriteFields(node, nodeInput, rewriteInput));
    return encodeField(graphNode, rewriteFields(renamed, nodeAttribute, rewriteAttribute));
  });
}

/// Rewrites the main graph, after `firstNodes`, and the training graph that reads its values.
std::string rewriteGraphs(const Bytes& file, const std::string& firstNodes, Renamer renameInput) {
  auto rewriteAlgorithm = [&](const Bytes& graph) {
    return encodeField(trainingAlgorithm, rewriteNodes(graph, renameInput));
  };
  Bytes renamed(rewriteFields(file, modelTrainingInfo, [&](const Bytes& info) {
    return encodeField(modelTrainingInfo, rewriteFields(info, trainingAlgorithm, rewriteAlgorithm));
  }));
  return rewriteFields(renamed, modelGraph, [&](const Bytes& graph) {
    return encodeField(modelGraph, firstNodes + rewriteNodes(graph, renameInput));
  });
}

/// Encodes the nodes for one input.
std::string encodeStandardization(const abi::Model& model, const abi::Tensor& input,
                                  const Standardization& statistics) {
  std::string nodes, output = abi::standardizationPrefix + std::string(input.name);
  auto addNode = [&](const char* type, const StringList& inputs, const char* suffix,
                     const std::string& attribute = "") {
    std::string node, name = output + suffix;
    for (const std::string& operand : inputs) node += encodeField(nodeInput, operand);
    node +=
        encodeField(nodeOutput, name) + encodeField(nodeName, name) + encodeField(nodeOpType, type);
    nodes += encodeField(graphNode,
                         attribute.empty() ? node : node + encodeField(nodeAttribute, attribute));
    return name;
  };
  auto addCast = [&](const std::string& operand, DataType to, const char* suffix) {
    return addNode("Cast", {operand}, suffix,
                   encodeField(attributeName, "to") +
                       encodeField(attributeInteger, static_cast<int>(to)) +
                       encodeField(attributeType, integerAttribute));
  };
  DataType type = getDeclaredType(input).type == DataType::F64 ? DataType::F64 : DataType::F32;
  auto addConstant = [&](double Moments::* member, const char* suffix) {
    Shape shape = statistics.shape;
    if (model.batch > 0) shape.insert(shape.begin() + input.batchAxis, 1);
    std::string tensor, values;
    for (int64_t size : shape) tensor += encodeField(tensorDims, size);
    for (const Moments& moments : statistics.moments) appendBytes(values, moments.*member);
    Array converted = Array(DataType::F64, shape, Bytes(std::move(values))).convertTo(type);
    tensor += encodeField(tensorType, static_cast<int>(type)) +
              encodeField(tensorRawData, converted.bytes.view());
    return addNode("Constant", {}, suffix,
                   encodeField(attributeName, "value") + encodeField(attributeTensor, tensor) +
                       encodeField(attributeType, tensorAttribute));
  };

  bool is16Bit = type != getDeclaredType(input).type;
  std::string value = is16Bit ? addCast(input.name, type, "/float32") : input.name;
  value = addNode("Sub", {value, addConstant(&Moments::mean, "/mean")}, "/centered");
  value = addNode("Div", {value, addConstant(&Moments::deviation, "/deviation")},
                  is16Bit ? "/scaled" : "");
  if (is16Bit) addCast(value, getDeclaredType(input).type, "");
  return nodes;
}

size_t readExternalNumber(const Bytes& tensor, std::string_view key) {
  size_t number = 0;
  for (const Field& entry : findFields(tensor, tensorExternalData))
    if (auto text = protobuf::findEntryValue(entry.contents, key))
      std::from_chars(text->begin(), text->end(), number);
  return number;
}

}  // namespace

bool isReadChannelsFirst(const abi::Model& model, std::string_view input) {
  static const std::set<std::string_view> channelsFirstOperators{
      "AveragePool",   "BatchNormalization",    "Conv",
      "ConvTranspose", "InstanceNormalization", "MaxPool"};
  static const std::set<std::string_view> axisPreservingOperators{
      "Add", "Cast", "Div", "Dropout", "Identity", "Mul", "Pad", "Sub"};
  std::set<std::string_view> values{input};
  for (const Field& node : findInGraph(getEmbeddedBytes(model), graphNode)) {
    if (!values.contains(findField(node.contents, nodeInput).contents.view())) continue;
    std::string_view type = findField(node.contents, nodeOpType).contents.view();
    if (channelsFirstOperators.contains(type)) return true;
    if (axisPreservingOperators.contains(type))
      values.insert(findField(node.contents, nodeOutput).contents.view());
  }
  return false;
}

uint64_t hashGraph(const abi::Model& model) {
  Bytes file = getEmbeddedBytes(model);
  uint64_t hash = 0;
  Bytes trainingInfo = findField(file, modelTrainingInfo).contents;
  std::vector<Field> nodes = findInGraph(file, graphNode);
  nodes.append_range(findFields(findField(trainingInfo, trainingAlgorithm).contents, graphNode));
  for (const Field& node : nodes)
    for (int number : {nodeInput, nodeOutput, nodeOpType, nodeAttribute})
      for (const Field& field : findFields(node.contents, number))
        hash = hashBytes(field.contents.view(), hash);
  std::set<std::string_view> weights;
  for (const abi::Tensor& tensor : model.tensors)
    if (isWeight(tensor)) weights.insert(tensor.name);
  for (const Field& tensor : findInGraph(file, graphInitializer))
    if (!weights.contains(findField(tensor.contents, tensorName).contents.view()))
      hash = hashBytes(findField(tensor.contents, tensorRawData).contents.view(), hash);
  return hash;
}

std::string addStandardizationNodes(const Bytes& file, const abi::Model& model,
                                    const Preprocessing& preprocessing) {
  std::string nodes;
  for (const abi::Tensor* input : getTensors(model, Role::Input))
    if (auto found = preprocessing.standardization.find(input->name);
        found != preprocessing.standardization.end())
      nodes += encodeStandardization(model, *input, found->second);
  auto renameInput = [&](std::string_view input) {
    std::string name(input);
    return preprocessing.standardization.contains(name) ? abi::standardizationPrefix + name : name;
  };
  return rewriteGraphs(file, nodes, renameInput);
}

std::string removeStandardizationNodes(const Bytes& file) {
  auto renameInput = [](std::string_view input) {
    std::string_view prefix = abi::standardizationPrefix;
    return std::string(input.substr(input.starts_with(prefix) ? prefix.size() : 0));
  };
  return rewriteGraphs(file, "", renameInput);
}

StringList listOperators(const Bytes& file) {
  StringList types;
  for (const Field& node : findInGraph(file, graphNode))
    types.emplace_back(findField(node.contents, nodeOpType).contents.view());
  return types;
}

std::map<std::string, Array> readInitializers(const Bytes& file) {
  Bytes externalData = findField(file, abi::externalDataField).contents;
  std::map<std::string, Array> initializers;
  for (const Field& initializer : findInGraph(file, graphInitializer)) {
    const Bytes& tensor = initializer.contents;
    Shape shape;
    for (const Field& size : findFields(tensor, tensorDims))
      shape.push_back(static_cast<int64_t>(size.integer));
    Bytes data = findField(tensor, tensorRawData).contents;
    if (size_t length = readExternalNumber(tensor, "length"))
      data = externalData.slice(readExternalNumber(tensor, "offset"), length);
    auto type = static_cast<DataType>(findField(tensor, tensorType).integer);
    if (data.size() > 0 && std::ranges::contains(allTypes, type, &TypeInfo::type))
      initializers[std::string(findField(tensor, tensorName).contents.view())] = {type, shape,
                                                                                  data};
  }
  return initializers;
}

}  // namespace onnxc::runtime
