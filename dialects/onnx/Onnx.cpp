// Registers the `onnx` dialect, and describes its element types and locations.
#include "dialects/onnx/Onnx.h"

#include "mlir/IR/DialectImplementation.h"

#include "dialects/onnx/OnnxDialect.cpp.inc"
#include "dialects/onnx/OnnxEnums.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/onnx/OnnxOps.cpp.inc"

namespace onnxc::onnx {

using layer::Element;

void OnnxDialect::initialize() {
  addTypes<ValueType>();
  addOperations<
#define GET_OP_LIST
#include "dialects/onnx/OnnxOps.cpp.inc"
      >();
}

Type OnnxDialect::parseType(DialectAsmParser& parser) const {
  if (parser.parseKeyword("value")) return {};
  return ValueType::get(getContext());
}

void OnnxDialect::printType(Type, DialectAsmPrinter& printer) const { printer << "value"; }

TypeInfo getTypeInfo(DataType type) {
  switch (type) {
    case DataType::Float16:
    case DataType::BFloat16: return {Element::F32, 16, true};
    case DataType::Float: return {Element::F32, 32, true};
    case DataType::Double: return {Element::F32, 64, true};
    case DataType::Int8: return {Element::I64, 8, true};
    case DataType::Int16: return {Element::I64, 16, true};
    case DataType::Int32: return {Element::I64, 32, true};
    case DataType::Int64: return {Element::I64, 64, true};
    case DataType::UInt8: return {Element::I64, 8, false};
    case DataType::UInt16: return {Element::I64, 16, false};
    case DataType::UInt32: return {Element::I64, 32, false};
    case DataType::UInt64: return {Element::I64, 64, false};
    case DataType::Bool: return {Element::Bool, 8, false};
    default: layer::fail("the element type {} is not supported", stringifyDataType(type).str());
  }
}

DataType toDataType(int64_t number) {
  layer::require(number >= 0 && number <= getMaxEnumValForDataType(),
                 "{} is not a valid TensorProto.DataType", number);
  return static_cast<DataType>(number);
}

DataType getDefaultType(Element element) {
  if (element == Element::F32) return DataType::Float;
  return element == Element::I64 ? DataType::Int64 : DataType::Bool;
}

Location getNodeLocation(MLIRContext* context, StringRef name, StringRef opType) {
  return NameLoc::get(StringAttr::get(context, name),
                      NameLoc::get(StringAttr::get(context, opType)));
}

StringRef getOpType(Location loc) {
  auto node = dyn_cast<NameLoc>(loc);
  auto opType = node ? dyn_cast<NameLoc>(node.getChildLoc()) : NameLoc();
  return opType ? opType.getName().getValue() : "";
}

std::string describeLocation(Location loc) {
  auto named = dyn_cast<NameLoc>(loc);
  if (!named) return "";
  if (getOpType(loc).empty()) return named.getName().str();
  return fmt::format("node \"{}\" ({})", named.getName().str(), getOpType(loc).str());
}

LogicalResult runWithDiagnostics(Location loc, function_ref<void()> action) {
  try {
    action();
  } catch (const layer::Error& error) {
    return emitError(loc, error.what());
  }
  return success();
}

}  // namespace onnxc::onnx
