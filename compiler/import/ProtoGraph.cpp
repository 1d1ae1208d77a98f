// Finds and edits the parts of a `GraphProto` by name.
#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {

void forEachNode(Repeated<proto::NodeProto>& nodes, function_ref<void(proto::NodeProto&)> visit) {
  for (proto::NodeProto& node : nodes) {
    visit(node);
    for (proto::AttributeProto& attribute : *node.mutable_attribute())
      if (attribute.has_g()) forEachNode(*attribute.mutable_g()->mutable_node(), visit);
  }
}

proto::AttributeProto* findAttribute(proto::NodeProto& node, std::string_view name) {
  for (proto::AttributeProto& attribute : *node.mutable_attribute())
    if (attribute.name() == name) return &attribute;
  return nullptr;
}

int64_t getIntAttribute(proto::NodeProto& node, std::string_view name, int64_t fallback) {
  proto::AttributeProto* attribute = findAttribute(node, name);
  return attribute ? attribute->i() : fallback;
}

double getFloatAttribute(proto::NodeProto& node, std::string_view name, double fallback) {
  proto::AttributeProto* attribute = findAttribute(node, name);
  return attribute ? attribute->f() : fallback;
}

static proto::AttributeProto& declareAttribute(proto::NodeProto& node, const std::string& name,
                                               proto::AttributeProto::AttributeType type) {
  proto::AttributeProto* attribute = findAttribute(node, name);
  if (!attribute) attribute = node.add_attribute();
  attribute->set_name(name);
  attribute->set_type(type);
  return *attribute;
}

void setAttribute(proto::NodeProto& node, const std::string& name, int value) {
  declareAttribute(node, name, proto::AttributeProto::INT).set_i(value);
}

void setAttribute(proto::NodeProto& node, const std::string& name, float value) {
  declareAttribute(node, name, proto::AttributeProto::FLOAT).set_f(value);
}

void setMetadata(Repeated<proto::StringStringEntryProto>& entries, std::string_view key,
                 std::string_view value) {
  eraseIf(entries, [&](const auto& entry) { return entry.key() == key; });
  proto::StringStringEntryProto& entry = *entries.Add();
  entry.set_key(key);
  entry.set_value(value);
}

std::string getMetadata(const Repeated<proto::StringStringEntryProto>& entries,
                        std::string_view key) {
  for (const proto::StringStringEntryProto& entry : entries)
    if (entry.key() == key) return entry.value();
  return "";
}

std::string getNodeName(const proto::NodeProto& node) {
  if (!node.name().empty()) return node.name();
  auto output = find_if(node.output(), [](const std::string& name) { return !name.empty(); });
  return output == node.output().end() ? node.op_type() : node.op_type() + ":" + *output;
}

int getOpset(const proto::ModelProto& model) {
  for (const proto::OperatorSetIdProto& opset : model.opset_import())
    if (opset.domain().empty() || opset.domain() == "ai.onnx")
      return static_cast<int>(opset.version());
  return 0;
}

void Graph::reindex() {
  initializers.clear();
  producers.clear();
  readers.clear();
  for (const proto::ValueInfoProto& input : proto.input()) usedNames.insert(input.name());
  for (proto::TensorProto& tensor : *proto.mutable_initializer()) {
    initializers[tensor.name()] = &tensor;
    usedNames.insert(tensor.name());
  }
  forEachNode([&](proto::NodeProto& node) {
    for (int index = 0; index < node.input_size(); ++index)
      readers[node.input(index)].push_back({&node, index});
    for (const std::string& output : node.output())
      if (!output.empty()) producers[output] = &node;
    usedNames.insert(node.output().begin(), node.output().end());
  });
}

template <typename T>
static T lookUp(const std::map<std::string, T>& map, const std::string& name) {
  auto found = map.find(name);
  return found == map.end() ? T() : found->second;
}

static bool containsValue(const Repeated<proto::ValueInfoProto>& values, const std::string& name) {
  return any_of(values, [&](const auto& value) { return value.name() == name; });
}

proto::TensorProto* Graph::findInitializer(const std::string& name) const {
  return lookUp(initializers, name);
}

proto::NodeProto* Graph::getProducer(const std::string& name) const {
  return lookUp(producers, name);
}

std::vector<Use> Graph::getUses(const std::string& name) const { return lookUp(readers, name); }

proto::TensorProto* Graph::findTensor(const std::string& name) const {
  proto::NodeProto* node = getProducer(name);
  if (!node || node->op_type() != "Constant") return findInitializer(name);
  proto::AttributeProto* value = findAttribute(*node, "value");
  return value && value->t().has_raw_data() ? value->mutable_t() : nullptr;
}

std::vector<Use> Graph::findFinalUses(const std::string& name,
                                      function_ref<bool(Use)> isTransparent) const {
  std::vector<Use> finalUses;
  llvm::SetVector<StringRef> values;
  values.insert(name);
  for (size_t index = 0; index < values.size(); ++index)
    for (Use use : getUses(values[index].str())) {
      if (!isTransparent(use)) {
        finalUses.push_back(use);
        continue;
      }
      for (const std::string& output : use.node->output())
        if (!output.empty()) values.insert(output);
    }
  return finalUses;
}

Names Graph::findDataDependentValues() const {
  Names values;
  for (const proto::ValueInfoProto& input : proto.input()) {
    if (findInitializer(input.name())) continue;
    values.insert(input.name());
    findFinalUses(input.name(), [&](Use use) {
      if (use.matches({"Shape", "Size"}) || use.matches({"CastLike"}, {1})) return false;
      values.insert(use.node->output().begin(), use.node->output().end());
      return true;
    });
  }
  values.erase("");
  return values;
}

std::vector<std::string> Graph::listInitializers() const {
  std::vector<std::string> names;
  for (const proto::TensorProto& tensor : proto.initializer()) names.push_back(tensor.name());
  return names;
}

bool Graph::isInput(const std::string& name) const {
  return !findInitializer(name) && containsValue(proto.input(), name);
}

bool Graph::isOutput(const std::string& name) const { return containsValue(proto.output(), name); }

std::string Graph::makeUniqueName(const std::string& preferredName) {
  std::string name = preferredName;
  for (int number = 1; !usedNames.insert(name).second; ++number)
    name = fmt::format("{}_{}", preferredName, number);
  return name;
}

proto::TensorProto& Graph::addInitializer(proto::TensorProto tensor, const std::string& name) {
  tensor.set_name(name);
  proto.mutable_initializer()->Add(std::move(tensor));
  return *(initializers[name] = &*proto.mutable_initializer()->rbegin());
}

void Graph::removeInitializer(const std::string& name) {
  auto isNamed = [name](const auto& item) { return item.name() == name; };
  eraseIf(*proto.mutable_initializer(), isNamed);
  eraseIf(*proto.mutable_input(), isNamed);
  reindex();
}

void Graph::eraseProducers(const Names& names) {
  eraseIf(*proto.mutable_node(), [&](const proto::NodeProto& node) {
    return node.output_size() == 1 && names.contains(node.output(0));
  });
  reindex();
}

void Graph::redirectUse(Use use, const std::string& name) {
  while (use.node->input_size() <= use.index) use.node->add_input();
  std::erase_if(readers[use.name()],
                [&](Use other) { return other.node == use.node && other.index == use.index; });
  use.node->set_input(use.index, name);
  readers[name].push_back(use);
}

proto::NodeProto& Graph::addNode(const std::string& kind, ArrayRef<std::string> inputs,
                                 const std::string& output, const proto::NodeProto* after) {
  proto::NodeProto& node = *proto.add_node();
  node.set_op_type(kind);
  node.add_output(output);
  producers[output] = &node;
  for (auto [index, input] : enumerate(inputs))
    redirectUse({&node, static_cast<int>(index)}, input);
  auto first = proto.mutable_node()->pointer_begin();
  auto last = proto.mutable_node()->pointer_end();
  std::rotate(after ? std::find(first, last, after) + 1 : first, last - 1, last);
  return node;
}

proto::NodeProto& Graph::appendNode(proto::NodeProto& node, const std::string& kind,
                                    ArrayRef<std::string> otherInputs) {
  std::string output = node.output(0);
  node.set_output(0, makeUniqueName(output));
  producers[node.output(0)] = &node;
  std::vector<std::string> inputs = {node.output(0)};
  append_range(inputs, otherInputs);
  return addNode(kind, inputs, output, &node);
}

proto::NodeProto& Graph::addConstant(const proto::TensorProto& value) {
  proto::NodeProto& node = addNode("Constant", {}, makeUniqueName("constant"));
  *declareAttribute(node, "value", proto::AttributeProto::TENSOR).mutable_t() = value;
  return node;
}

proto::NodeProto& Graph::addConstant(IntArrayRef integers) {
  proto::TensorProto tensor;
  tensor.set_data_type(proto::TensorProto::INT64);
  tensor.add_dims(std::ssize(integers));
  tensor.set_raw_data(integers.data(), integers.size() * sizeof(int64_t));
  return addConstant(tensor);
}

proto::NodeProto& Graph::addScalar(double value) {
  proto::TensorProto tensor;
  tensor.set_data_type(proto::TensorProto::FLOAT);
  Array scalar({}, Element::F32);
  scalar.values[0].floating = value;
  encodeTensor(tensor, scalar);
  return addConstant(tensor);
}

}  // namespace onnxc::import
