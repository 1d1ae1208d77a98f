// The `layer` dialect's ops and attributes, and the shape and error helpers that they use.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "dialects/Support.h"

#include "dialects/layer/LayerDialect.h.inc"
#include "dialects/layer/LayerEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/layer/LayerAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialects/layer/LayerOps.h.inc"

namespace onnxc::layer {

using IntVector = llvm::SmallVector<int64_t>;
using IntArrayRef = llvm::ArrayRef<int64_t>;
using Shape = IntVector;
using ShapeRef = IntArrayRef;
using Axes = IntVector;
using AxesRef = IntArrayRef;

enum class Element : uint8_t { F32, I64, Bool };

/// A discardable attribute is stored under the name of its class, so that no pass spells a key.
/// Null if `op` has none.
template <typename Attr>
Attr getTypedAttr(Operation* op) {
  return cast_if_present<Attr>(op->getDiscardableAttr(Attr::name));
}

template <typename Attr, typename... Args>
void setTypedAttr(Operation* op, Args&&... parameters) {
  op->setDiscardableAttr(Attr::name,
                         Attr::get(op->getContext(), std::forward<Args>(parameters)...));
}

/// Rejects a discardable attribute that `getTypedAttr` would not find.
LogicalResult verifyTypedAttribute(Operation* op, NamedAttribute attribute);

using ErrorEmitter = llvm::function_ref<mlir::InFlightDiagnostic()>;

/// An error in the model. It has no location: the code that catches it adds the node's.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(format, std::forward<Args>(args)...);
}

RankedTensorType getTensorType(MLIRContext* context, ShapeRef shape, Element element);
Element getElementType(Type tensor);
inline Element getElementType(Value value) { return getElementType(value.getType()); }
inline ShapeRef getShape(Value value) { return cast<ShapedType>(value.getType()).getShape(); }

/// Throws if a size is negative or the count could overflow.
int64_t countElements(ShapeRef shape);
/// begin, begin + 1, ..., end - 1.
IntVector makeRange(int64_t begin, int64_t end);
/// Throws if a table that the compiler builds, with a size from the file, would be too large.
void checkTableSize(int64_t entryCount);
/// `values` at `indices`, in that order. Throws if an index is out of range.
IntVector selectDims(IntArrayRef values, IntArrayRef indices);
/// `values` without those at `indices`.
IntVector dropDims(IntArrayRef values, IntArrayRef indices);
/// `values` with the one at `index` replaced by any number of others.
IntVector replaceDim(IntArrayRef values, int64_t index, IntArrayRef replacement);
IntVector concatDims(IntArrayRef first, IntArrayRef second);
IntVector invertPermutation(IntArrayRef permutation);

/// The shapes of a convolution's input, weights and output, whichever of them is the op's result.
struct ConvShapes {
  IntArrayRef x, w, y;
};
ConvShapes getConvShapes(ConvOp op);

/// Throws unless the op's operands, attributes and result are consistent.
void checkShapes(Operation* op);

}  // namespace onnxc::layer
