// The `onnx` dialect's ops, and how ONNX's element types map to those of `layer`.
#pragma once

#include "dialects/layer/Layer.h"

namespace onnxc::onnx {

struct ValueType : Type::TypeBase<ValueType, Type, TypeStorage> {
  using Base::Base;
  static constexpr StringLiteral name = "onnx.value";
};

}  // namespace onnxc::onnx

#include "dialects/onnx/OnnxDialect.h.inc"
#include "dialects/onnx/OnnxEnums.h.inc"
#define GET_OP_CLASSES
#include "dialects/onnx/OnnxOps.h.inc"

namespace onnxc::onnx {

struct TypeInfo {
  layer::Element element;
  int bits;
  bool isSigned;
};

/// Throws if `type` is not supported.
TypeInfo getTypeInfo(DataType type);
DataType toDataType(int64_t number);
/// The ONNX type of an `element` whose type the file does not declare.
DataType getDefaultType(layer::Element element);

/// The location of a node, and of every op that it is lowered to.
Location getNodeLocation(MLIRContext* context, StringRef name, StringRef opType);
/// The operator's type; empty if `loc` is not a node's.
StringRef getOpType(Location loc);
/// As in `node "/head/MatMul" (MatMul)`; empty if `loc` has no name.
std::string describeLocation(Location loc);

/// Runs `action`, and reports at `loc` any `layer::Error` that it throws.
LogicalResult runWithDiagnostics(Location loc, function_ref<void()> action);

}  // namespace onnxc::onnx
