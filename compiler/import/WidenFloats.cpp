// Converts a float16 or bfloat16 graph to float32, keeping the types of its inputs and outputs.
#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {
namespace {

constexpr int float32 = proto::TensorProto::FLOAT;

bool is16Bit(int64_t type) {
  return type == proto::TensorProto::FLOAT16 || type == proto::TensorProto::BFLOAT16;
}

void widenTensor(proto::TensorProto& tensor) {
  if (!is16Bit(tensor.data_type())) return;
  Array values = decodeTensor(tensor);
  tensor.set_data_type(float32);
  encodeTensor(tensor, values);
}

void widenType(proto::TypeProto& type) {
  if (type.has_sequence_type()) widenType(*type.mutable_sequence_type()->mutable_elem_type());
  if (is16Bit(type.tensor_type().elem_type())) type.mutable_tensor_type()->set_elem_type(float32);
}

void widenGraph(proto::GraphProto& graph) {
  for (proto::TensorProto& tensor : *graph.mutable_initializer()) widenTensor(tensor);
  for (auto* values : {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()})
    for (proto::ValueInfoProto& value : *values)
      if (value.has_type()) widenType(*value.mutable_type());
  for (proto::NodeProto& node : *graph.mutable_node()) {
    for (proto::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) widenTensor(*attribute.mutable_t());
      if (attribute.has_g()) widenGraph(*attribute.mutable_g());
      if (is_contained({"to", "dtype", "output_dtype"}, attribute.name()) && is16Bit(attribute.i()))
        attribute.set_i(float32);
    }
  }
}

}  // namespace

bool trains16BitWeights(ArrayRef<Weight> weights) {
  return any_of(weights, [](const Weight& weight) {
    return is16Bit(llvm::to_underlying(weight.type)) &&
           (weight.isAdapted || weight.role == Role::Parameter || weight.role == Role::Statistic);
  });
}

void widenToFloat32(proto::GraphProto& proto) {
  Repeated<proto::ValueInfoProto> inputs = proto.input(), outputs = proto.output();
  widenGraph(proto);
  Graph graph(proto);
  // Restores a value's declaration, and gives its readers a float32 value of the returned name.
  auto restoreType = [&](const proto::ValueInfoProto& original, proto::ValueInfoProto& value) {
    value = original;
    eraseIf(*proto.mutable_value_info(),
            [&](const auto& info) { return info.name() == original.name(); });
    std::string wideName = graph.makeUniqueName(original.name() + "_float32");
    for (Use use : graph.getUses(original.name())) graph.redirectUse(use, wideName);
    return wideName;
  };
  for (auto [input, value] : zip(inputs, *proto.mutable_input()))
    if (is16Bit(input.type().tensor_type().elem_type()) && graph.isInput(input.name()))
      setAttribute(graph.addNode("Cast", {input.name()}, restoreType(input, value)), "to", float32);
  for (auto [output, value] : zip(outputs, *proto.mutable_output())) {
    int type = output.type().tensor_type().elem_type();
    proto::NodeProto* producer = graph.getProducer(output.name());
    if (graph.isInput(output.name())) value = output;
    if (!is16Bit(type) || !producer) continue;
    std::string wideName = restoreType(output, value);
    *llvm::find(*producer->mutable_output(), output.name()) = wideName;
    setAttribute(graph.addNode("Cast", {wideName}, output.name(), producer), "to", type);
  }
}

}  // namespace onnxc::import
