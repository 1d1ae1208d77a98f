// Lowers a node of a custom domain to a call of a function that the user links in.
#include "compiler/onnx_to_layer/Node.h"
#include "runtime/abi/Abi.h"

namespace onnxc::lower {

/// Keeps only letters and digits, so that a name in a model cannot inject code or a linker flag.
static std::string getForwardSymbol(StringRef opType) {
  std::string symbol = opType.str();
  std::ranges::replace_if(symbol, [](char c) { return !llvm::isAlnum(c); }, '_');
  require(!llvm::isDigit(symbol[0]),
          "the domain of the custom operator {} cannot start with a digit", opType.str());
  return symbol + "_forward";
}

/// The sizes that the file declares, with symbolic ones taken from the first input.
static Shape inferOutputShape(ArrayAttr declared, Tensor first) {
  if (!declared) return IntVector(first.shape());
  Shape shape;
  for (auto [axis, dim] : enumerate(declared)) {
    auto size = dyn_cast<IntegerAttr>(dim);
    require(size || axis < first.shape().size(),
            "axis {} of the output has no size; declare it in the graph's value_info", axis);
    shape.push_back(size ? size.getInt() : first.shape()[axis]);
  }
  return shape;
}

Outputs lowerCustom(Node& node) {
  constexpr size_t maxInputCount = (abi::maxCustomArguments - 2) / 2;  // Each has a gradient too.
  require(node.getOutputCount() == 1, "a custom operator has one output, not {}",
          node.getOutputCount());
  require(node.inputs.size() <= maxInputCount, "a custom operator has at most {} inputs, not {}",
          maxInputCount, node.inputs.size());
  for (NamedAttribute attribute : node.op.getOpAttributes())
    require(node.op.getGraphs().empty() &&
                isa<IntegerAttr, FloatAttr, StringAttr, DenseArrayAttr>(attribute.getValue()),
            "the attribute \"{}\" must be a number, a list of numbers or a string",
            attribute.getName().str());

  DataType type = node.op.getDeclaredType() ? *node.op.getDeclaredType() : node.getType(0);
  Shape shape = inferOutputShape(node.op.getDeclaredDimsAttr(), node.getInput(0));
  Tensor y = node.builder.create<CustomOp>(
      shape, onnx::getTypeInfo(type).element, getForwardSymbol(node.op.getKind()),
      llvm::to_vector_of<Value>(node.getAllInputs()), node.op.getOpAttributes(), 0, 1);
  return OnnxValue(y, type);
}

}  // namespace onnxc::lower
