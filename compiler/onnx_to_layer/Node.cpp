// Reads a node's inputs and attributes, and reports those that are missing or malformed.
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {

const OnnxValue& Node::getValue(size_t index) const {
  require(hasInput(index), "input {} is missing", index);
  return inputs[index];
}

Tensor Node::getInput(size_t index) const {
  require(static_cast<bool>(getValue(index).tensor), "input {} is a sequence, not a tensor", index);
  return inputs[index].tensor;
}

Tensor Node::getScalar(size_t index) const {
  require(getInput(index).size() == 1, "input {} must be a scalar, not {}", index,
          getInput(index).shape());
  return reshape(getInput(index), {});
}

SmallVector<Tensor> Node::getAllInputs() const {
  SmallVector<Tensor> tensors;
  for (size_t index = 0; index < inputs.size(); ++index) tensors.push_back(getInput(index));
  return tensors;
}

Tensor Node::getFloatInput(size_t index) const {
  Tensor surrogate = getValue(index).surrogate;
  return surrogate ? detach(toFloat(getInput(index)), surrogate) : toFloat(getInput(index));
}

Array Node::getConstant(size_t index) const {
  std::optional<Array> value = evaluateStatic(getInput(index));
  if (!value) fail("input {} depends on the data, but must be known at compile time", index);
  constantInputs.push_back(getInput(index));
  return std::move(*value);
}

Tensor Node::tieToShapeInputs(Tensor output) const {
  Tensor x = inputs.empty() ? Tensor() : inputs[0].tensor;
  if (onnx::NodeOp(op).getKind() == "Reshape" || (x && x.value() == output.value())) return output;
  for (Tensor sizes : constantInputs) output = tieShape(output, sizes);
  // For a result such as pow(x, 0), which folding has detached from x.
  if (x && output.getSplatValue() && !x.getDefiningOp<ConstantOp>() && x.shape() == output.shape())
    return tieShape(output, shapeTensor(x));
  return output;
}

double Node::getConstantFloat(size_t index) const {
  getScalar(index);
  return getConstant(index).toFloats()[0];
}

int64_t Node::getConstantInt(size_t index) const {
  getScalar(index);
  return getConstantInts(index)[0];
}

template <typename Attr>
Attr Node::getAttribute(StringRef name) {
  auto value = op.getOpAttributes().getAs<Attr>(name);
  require(static_cast<bool>(value), "the attribute \"{}\" {}", name.str(),
          hasAttr(name) ? "has the wrong type" : "is missing");
  return value;
}

int64_t Node::getInt(StringRef name) { return getAttribute<IntegerAttr>(name).getInt(); }

double Node::getFloat(StringRef name) {
  if (op.getOpAttributes().getAs<IntegerAttr>(name)) return static_cast<double>(getInt(name));
  return getAttribute<FloatAttr>(name).getValueAsDouble();
}

std::string Node::getString(StringRef name) { return getAttribute<StringAttr>(name).str(); }

StringRef Node::getChoice(StringRef name, std::initializer_list<StringRef> choices) {
  if (!hasAttr(name)) return *choices.begin();
  const auto* found = llvm::find(choices, getString(name));
  require(found != choices.end(), "the attribute \"{}\" is \"{}\", not one of {}", name.str(),
          getString(name), llvm::join(choices, ", "));
  return *found;
}

IntVector Node::getInts(StringRef name) {
  return IntVector(getAttribute<DenseI64ArrayAttr>(name).asArrayRef());
}

std::vector<double> Node::getFloats(StringRef name) {
  ArrayRef<float> values = getAttribute<DenseF32ArrayAttr>(name);
  return {values.begin(), values.end()};
}

std::vector<std::string> Node::getStrings(StringRef name) {
  auto values = getAttribute<ArrayAttr>(name).getAsValueRange<StringAttr>();
  return {values.begin(), values.end()};
}

OnnxValue Node::getTensor(StringRef name) {
  return {builder.constant(getAttribute<DenseElementsAttr>(name)),
          getDataType((name + "_type").str(), DataType::Undefined)};
}

DataType Node::getDataType(StringRef name, DataType fallback) {
  return getFlag(name) ? onnx::toDataType(getInt(name)) : fallback;
}

int64_t Node::getAxis(Tensor x, int64_t fallback) {
  return wrapAxis(getInt("axis", fallback), x.rank());
}

Outputs Node::lowerSubgraph(StringRef graph, ArrayRef<OnnxValue> arguments, Tensor predicate) {
  auto index = static_cast<size_t>(getInt(graph));
  require(index < op.getGraphs().size(), "the attribute \"{}\" is not a graph", graph.str());
  Block& body = op.getGraphs()[index].front();
  require(body.getNumArguments() == arguments.size(), "\"{}\" takes {} inputs, but gets {}",
          graph.str(), body.getNumArguments(), arguments.size());
  Outputs outputs = program.lowerSubgraph(body, arguments, predicate);
  builder.loc = op.getLoc();
  return outputs;
}

int64_t wrapAxis(int64_t axis, int64_t rank) {
  require(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Axes wrapAxes(AxesRef axes, int64_t rank) {
  IntVector wrapped;
  for (int64_t axis : axes) {
    require(!is_contained(wrapped, wrapAxis(axis, rank)), "the axes {} must be distinct", axes);
    wrapped.push_back(wrapAxis(axis, rank));
  }
  return wrapped;
}

const std::vector<OperatorGroup>& getOperatorGroups() {
  static const std::vector<OperatorGroup> all = {
      getElementwiseOps(), getActivationOps(),    getConversionOps(),    getShapeOps(),
      getIndexingOps(),    getReductionOps(),     getLinearAlgebraOps(), getWindowOps(),
      getResamplingOps(),  getNormalizationOps(), getAttentionOps(),     getRecurrentOps(),
      getControlFlowOps(), getRandomOps(),        getSignalOps(),        getTrainingOps()};
  return all;
}

}  // namespace onnxc::lower
