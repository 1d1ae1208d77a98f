// Builds the `onnx` dialect from a `GraphProto`, one op for each node.
#include <onnx/defs/schema.h>

#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {
namespace {

/// What all the graphs of a model share.
struct ModelContext {
  std::map<std::string, int> opsets;
  const Names& invalidNames;
  const Annotations& annotations;
  SymbolTable globals;
  int depth = 0;
};

std::string getCanonicalDomain(const std::string& domain) {
  return domain == "ai.onnx" ? "" : domain;
}

/// The names of one graph. A name is defined when first needed, so nodes may come in any order.
class Scope {
 public:
  Scope(ModelContext& model, const proto::GraphProto& graph, Block& block, Scope* parent)
      : model(model),
        graph(graph),
        parent(parent),
        builder(model.globals.getOp()->getContext()),
        valueType(builder.getType<onnx::ValueType>()) {
    builder.setInsertionPointToEnd(&block);
    for (const proto::TensorProto& tensor : graph.initializer())
      initializers[tensor.name()] = &tensor;
    for (const proto::NodeProto& node : graph.node())
      for (const std::string& output : node.output())
        if (!output.empty() && !producers.emplace(output, &node).second)
          createInvalid(getLocation(node),
                        fmt::format("another node also computes \"{}\"", output));
  }

  void translateMain() {
    for (const proto::ValueInfoProto& input : graph.input())
      if (!initializers.contains(input.name()) && !model.invalidNames.contains(input.name()))
        values[input.name()] = translateInput(input);
    translateNodes();
    const Annotations& annotations = model.annotations;
    for (auto [index, output] : enumerate(graph.output())) {
      Location loc = NameLoc::get(builder.getStringAttr("output \"" + output.name() + "\""));
      Value value = lookUp(output.name(), loc);
      if (!annotations.trainingOutputs.empty())
        value = builder.create<onnx::ModeOp>(
            loc, valueType, lookUp(annotations.trainingOutputs[index], loc), value);
      builder.create<onnx::OutputOp>(loc, output.name(), value, translateDims(output));
    }
    for (const auto& [buffer, value] : annotations.updates) {
      auto global = model.globals.lookup<layer::GlobalOp>("weight." + buffer);
      if (!global || global.getRole() != Role::Statistic) continue;
      Location loc = NameLoc::get(builder.getStringAttr("buffer \"" + buffer + "\""));
      builder.create<onnx::UpdateOp>(loc, global.getSymName(), lookUp(value, loc));
    }
    builder.create<func::ReturnOp>(builder.getUnknownLoc());
  }

 private:
  void translateSubgraph(Location loc) {
    for (const proto::ValueInfoProto& input : graph.input())
      values[input.name()] = builder.getBlock()->addArgument(valueType, loc);
    translateNodes();
    SmallVector<Value> outputs;
    for (const proto::ValueInfoProto& output : graph.output())
      outputs.push_back(lookUp(output.name(), loc));
    builder.create<onnx::YieldOp>(loc, outputs);
  }

  void translateNodes() {
    for (const proto::NodeProto& node : graph.node())
      if (!started.contains(&node)) translateNode(node);
  }

  Location getLocation(const proto::NodeProto& node) {
    return getNodeLocation(node, *builder.getContext());
  }

  Value createInvalid(Location loc, const std::string& message = "") {
    if (!message.empty()) emitError(loc, message);
    return builder.create<onnx::InvalidOp>(loc, valueType);
  }

  ArrayAttr translateDims(const proto::ValueInfoProto& value) {
    SmallVector<Attribute> dims;
    for (const auto& dim : value.type().tensor_type().shape().dim()) {
      if (dim.has_dim_value() && dim.dim_value() >= 0)
        dims.push_back(builder.getI64IntegerAttr(dim.dim_value()));
      else if (!dim.dim_param().empty())
        dims.push_back(builder.getStringAttr(dim.dim_param()));
      else
        dims.push_back(builder.getStringAttr(fmt::format("{}.{}", value.name(), dims.size())));
    }
    return builder.getArrayAttr(dims);
  }

  Value translateInput(const proto::ValueInfoProto& input) {
    Location loc = NameLoc::get(builder.getStringAttr("input \"" + input.name() + "\""));
    Value value;
    LogicalResult result = onnx::runWithDiagnostics(loc, [&] {
      require(input.type().has_tensor_type(), "only tensors can be inputs");
      require(input.type().tensor_type().has_shape(),
              "the file declares no shape; export the model with input shapes");
      onnx::DataType type = onnx::toDataType(input.type().tensor_type().elem_type());
      value =
          builder.create<onnx::InputOp>(loc, valueType, input.name(), type, translateDims(input));
    });
    return succeeded(result) ? value : createInvalid(loc);
  }

  Value lookUp(const std::string& name, Location user) {
    if (name.empty()) return builder.create<onnx::AbsentOp>(user, valueType);
    if (values.contains(name)) return values[name];
    if (model.invalidNames.contains(name)) return createInvalid(user);
    if (initializers.contains(name)) return translateInitializer(*initializers[name], user);
    if (!producers.contains(name)) {
      if (parent) return parent->lookUp(name, user);
      return values[name] = createInvalid(
                 user, fmt::format("no node, input or initializer defines \"{}\"", name));
    }
    constexpr int maxDepth = 1000;
    if (started.contains(producers[name]))
      return createInvalid(user,
                           fmt::format("the graph has a cycle through \"{}\" and {}", name,
                                       onnx::describeLocation(getLocation(*producers[name]))));
    require(
        ++model.depth < maxDepth,
        "more than {} nodes precede the nodes that they depend on; sort the graph topologically",
        maxDepth);
    translateNode(*producers[name]);
    --model.depth;
    return values[name];
  }

  Value translateInitializer(const proto::TensorProto& tensor, Location loc) {
    std::string symbol = "weight." + tensor.name();
    if (!parent && model.globals.lookup(symbol))
      return values[tensor.name()] = builder.create<onnx::WeightOp>(loc, valueType, symbol);
    NamedAttrList attributes;
    addTensor(attributes, "value", tensor);
    auto constant =
        builder.create<onnx::NodeOp>(loc, valueType, "Constant", 1, ValueRange(),
                                     builder.getDictionaryAttr(attributes), nullptr, nullptr, 0);
    return values[tensor.name()] = constant.getResult(0);
  }

  void addTensor(NamedAttrList& attributes, const std::string& name,
                 const proto::TensorProto& tensor) {
    attributes.set(name, decodeTensor(tensor).toAttribute(builder.getContext()));
    attributes.set(name + "_type", builder.getI64IntegerAttr(tensor.data_type()));
  }

  void addAttribute(NamedAttrList& attributes, const std::string& name,
                    const proto::AttributeProto& value) {
    using Kind = proto::AttributeProto;
    require(!name.empty(), "an attribute has no name");
    if (value.has_t()) return addTensor(attributes, name, value.t());
    if (value.type() == Kind::INT || value.has_i())
      attributes.set(name, builder.getI64IntegerAttr(value.i()));
    else if (value.type() == Kind::FLOAT || value.has_f())
      attributes.set(name, builder.getF32FloatAttr(value.f()));
    else if (value.type() == Kind::STRING || value.has_s())
      attributes.set(name, builder.getStringAttr(value.s()));
    else if (value.type() == Kind::INTS || value.ints_size() > 0)
      attributes.set(name, builder.getDenseI64ArrayAttr(to_vector(value.ints())));
    else if (value.type() == Kind::FLOATS || value.floats_size() > 0)
      attributes.set(name, builder.getDenseF32ArrayAttr(to_vector(value.floats())));
    else if (value.type() == Kind::STRINGS || value.strings_size() > 0)
      attributes.set(name, builder.getStrArrayAttr(llvm::to_vector_of<StringRef>(value.strings())));
  }

  /// Null for an operator that ONNX does not define; lowering rejects it if its result is used.
  const proto::OpSchema* findSchema(const proto::NodeProto& node, const std::string& domain) {
    if (!model.opsets.contains(domain)) return nullptr;
    const auto* schema =
        proto::OpSchemaRegistry::Schema(node.op_type(), model.opsets[domain], domain);
    if (!schema) return nullptr;
    require(node.input_size() >= schema->min_input() && node.input_size() <= schema->max_input(),
            "the node has {} inputs, but the operator takes {} to {}", node.input_size(),
            schema->min_input(), schema->max_input());
    return schema;
  }

  Operation* createNode(const proto::NodeProto& node, Location loc) {
    SmallVector<Value> inputs;
    for (auto [index, name] : enumerate(node.input())) {
      inputs.push_back(lookUp(name, loc));
      if (model.annotations.detachedInputs.contains({node.output(0), index}))
        inputs.back() = builder.create<onnx::DetachOp>(loc, valueType, inputs.back());
    }
    std::string domain = getCanonicalDomain(node.domain());
    const proto::OpSchema* schema = findSchema(node, domain);
    NamedAttrList attributes;
    if (schema)
      for (const auto& [name, attribute] : schema->attributes())
        addAttribute(attributes, name, attribute.default_value);

    if (!getMetadata(node.metadata_props(), biasedVarianceKey).empty())
      attributes.set("biased_variance", builder.getI64IntegerAttr(1));
    if (auto found = model.annotations.attributes.find(node.output(0));
        found != model.annotations.attributes.end())
      for (const auto& [name, value] : found->second)
        attributes.set(name, builder.getI64IntegerAttr(value));

    SmallVector<std::unique_ptr<Region>> graphs;
    for (const proto::AttributeProto& attribute : node.attribute()) {
      addAttribute(attributes, attribute.name(), attribute);
      if (!attribute.has_g()) continue;
      attributes.set(attribute.name(), builder.getI64IntegerAttr(std::ssize(graphs)));
      Block& body = graphs.emplace_back(std::make_unique<Region>())->emplaceBlock();
      Scope(model, attribute.g(), body, this).translateSubgraph(loc);
    }
    // Gradient alone names values in its attributes. It gets them as further inputs.
    if (schema && node.op_type() == "Gradient")
      for (const char* key : {"xs", "zs", "y"})
        for (const proto::AttributeProto& attribute : node.attribute()) {
          if (attribute.name() != key) continue;
          if (attribute.has_s()) inputs.push_back(lookUp(attribute.s(), loc));
          for (const std::string& name : attribute.strings()) inputs.push_back(lookUp(name, loc));
        }

    auto op = builder.create<onnx::NodeOp>(
        loc, SmallVector<Type>(node.output_size(), valueType),
        domain.empty() ? node.op_type() : domain + "." + node.op_type(),
        schema ? schema->since_version() : 0, inputs, builder.getDictionaryAttr(attributes),
        /*declared_dims=*/nullptr, /*declared_type=*/nullptr, graphs.size());
    for (auto [region, built] : zip(op.getGraphs(), graphs)) region.takeBody(*built);
    if (!schema) declareOutput(op, node.output(0));
    return op;
  }

  /// A custom operator has no shape inference, so its output type comes from the file.
  void declareOutput(onnx::NodeOp op, const std::string& name) {
    for (const auto* list : {&graph.value_info(), &graph.output()})
      for (const proto::ValueInfoProto& value : *list) {
        if (value.name() != name) continue;
        const auto& type = value.type().tensor_type();
        if (type.has_shape()) op.setDeclaredDimsAttr(translateDims(value));
        if (type.elem_type()) op.setDeclaredType(onnx::toDataType(type.elem_type()));
      }
  }

  void translateNode(const proto::NodeProto& node) {
    started.insert(&node);
    Location loc = getLocation(node);
    Operation* op = nullptr;
    if (node.output().empty()) return;
    if (!model.invalidNames.contains(node.output(0)))
      (void)onnx::runWithDiagnostics(loc, [&] { op = createNode(node, loc); });
    for (auto [index, name] : enumerate(node.output())) {
      values[name] = op ? op->getResult(index) : createInvalid(loc);
      if (model.annotations.detachedValues.contains(name))
        values[name] = builder.create<onnx::DetachOp>(loc, valueType, values[name]);
    }
  }

  ModelContext& model;
  const proto::GraphProto& graph;
  Scope* parent;
  OpBuilder builder;
  Type valueType;
  std::map<std::string, Value> values;
  std::map<std::string, const proto::TensorProto*> initializers;
  std::map<std::string, const proto::NodeProto*> producers;
  std::set<const proto::NodeProto*> started;
};

}  // namespace

void translateGraph(const proto::ModelProto& source, const Names& invalidNames,
                    const Annotations& annotations, ModuleOp module) {
  ModelContext model{{}, invalidNames, annotations, SymbolTable(module)};
  const auto& knownDomains = proto::OpSchemaRegistry::DomainToVersionRange::Instance().Map();
  for (const proto::OperatorSetIdProto& opset : source.opset_import()) {
    std::string domain = getCanonicalDomain(opset.domain());
    if (!knownDomains.contains(domain)) continue;
    require(opset.version() <= knownDomains.at(domain).second,
            "the model uses opset {}, but the newest supported opset is {}", opset.version(),
            knownDomains.at(domain).second);
    model.opsets[domain] = static_cast<int>(opset.version());
  }
  require(!source.opset_import().empty(), "the model has no opset_import");

  auto function = func::FuncOp::create(module.getLoc(), "graph",
                                       FunctionType::get(module.getContext(), {}, {}));
  model.globals.insert(function);
  Scope(model, source.graph(), *function.addEntryBlock(), nullptr).translateMain();
}

}  // namespace onnxc::import
