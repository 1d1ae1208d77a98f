// Registers the `layer` dialect, verifies its attributes, and defines the type and shape helpers.
#include "dialects/layer/Layer.h"

#include "mlir/IR/DialectImplementation.h"

namespace onnxc::layer {

static LogicalResult verifyShapes(Operation* op) {
  try {
    checkShapes(op);
  } catch (const Error& error) {
    return op->emitOpError(error.what());
  }
  return success();
}

}  // namespace onnxc::layer

#include "dialects/layer/LayerDialect.cpp.inc"
#include "dialects/layer/LayerEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/layer/LayerAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/layer/LayerOps.cpp.inc"

namespace onnxc::layer {

void LayerDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/layer/LayerAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/layer/LayerOps.cpp.inc"
      >();
}

Operation* LayerDialect::materializeConstant(OpBuilder& builder, Attribute value, Type type,
                                             Location loc) {
  return builder.create<ConstantOp>(loc, type, cast<ElementsAttr>(value));
}

OpFoldResult ConstantOp::fold(FoldAdaptor) { return getValue(); }

LogicalResult verifyTypedAttribute(Operation* op, NamedAttribute attribute) {
  if (attribute.getName() == attribute.getValue().getAbstractAttribute().getName())
    return success();
  return op->emitOpError() << "has the attribute " << attribute.getName() << " = "
                           << attribute.getValue()
                           << "; the key must be the name of the value's attribute class";
}

LogicalResult LayerDialect::verifyOperationAttribute(Operation* op, NamedAttribute attribute) {
  return verifyTypedAttribute(op, attribute);
}

LogicalResult BatchAttr::verify(ErrorEmitter emitError, int64_t size, bool, StringAttr) {
  if (size >= 0) return success();
  return emitError() << "the batch size " << size << " is negative";
}

LogicalResult ProgramAttr::verify(ErrorEmitter emitError, ProgramKind kind, StringAttr loss) {
  using enum ProgramKind;
  if (is_contained({Step, Evaluate, Gradients}, kind) == (loss != nullptr)) return success();
  return emitError() << "a program of kind " << stringifyProgramKind(kind)
                     << (loss ? " cannot have a loss" : " needs a loss");
}

LogicalResult StateEntryAttr::verify(ErrorEmitter emitError, StringAttr, DenseI64ArrayAttr,
                                     DenseI64ArrayAttr, DenseI64ArrayAttr layout) {
  if (layout.size() % 2 == 0) return success();
  return emitError() << "the layout has " << layout.size()
                     << " values; expected (size, stride) pairs";
}

LogicalResult GlobalOp::verify() {
  int64_t rank = getType().getRank();
  if (getBatchAxis() != 0 && (getBatchAxis() < 0 || getBatchAxis() >= rank))
    return emitOpError() << "has batch_axis " << getBatchAxis() << ", but rank " << rank;
  if (getDomain() == Domain::Labels && !getIndexLimit())
    return emitOpError() << "holds labels, but has no index_limit for the class count";
  return success();
}

TensorInfoAttr GlobalOp::getInfo() {
  return TensorInfoAttr::get(getContext(), getLabel() ? getLabelAttr() : getSymNameAttr(),
                             getRole(), getType(), getLikeAttr(), getDeclaredType().value_or(0),
                             dyn_cast_if_present<DenseElementsAttr>(getInitialAttr()),
                             getFileOffsetsAttr(), getIndexUserAttr(), getIndexLimit().value_or(0),
                             getDomain(), getBatchAxis(), getLengthAxis(), getStateEntriesAttr(),
                             getIsOptional());
}

RankedTensorType getTensorType(MLIRContext* context, ShapeRef shape, Element element) {
  countElements(shape);
  if (element == Element::F32) return RankedTensorType::get(shape, Float32Type::get(context));
  return RankedTensorType::get(shape, IntegerType::get(context, element == Element::I64 ? 64 : 1));
}

Element getElementType(Type tensor) {
  Type type = cast<ShapedType>(tensor).getElementType();
  if (type.isF32()) return Element::F32;
  return type.isInteger(1) ? Element::Bool : Element::I64;
}

int64_t countElements(ShapeRef shape) {
  constexpr int64_t limit = int64_t{1} << 48;  // Keeps byte counts far from overflow.
  int64_t nonEmpty = 1;
  for (int64_t size : shape) {
    require(size >= 0, "the shape {} has a negative size", shape);
    require(size <= limit / nonEmpty, "the shape {} has too many elements; the limit is 2^48",
            shape);
    nonEmpty *= std::max<int64_t>(size, 1);
  }
  return is_contained(shape, 0) ? 0 : nonEmpty;
}

void checkTableSize(int64_t entryCount) {
  constexpr int64_t maxEntryCount = 1 << 24;
  require(entryCount <= maxEntryCount, "a compile-time table of {} entries exceeds the limit of {}",
          entryCount, maxEntryCount);
}

IntVector makeRange(int64_t begin, int64_t end) {
  checkTableSize(end - begin);
  return to_vector(seq(begin, std::max(begin, end)));
}

IntVector selectDims(IntArrayRef values, IntArrayRef indices) {
  IntVector selected;
  for (int64_t index : indices) {
    require(index >= 0 && index < std::ssize(values), "the shape {} has no axis {}", values, index);
    selected.push_back(values[index]);
  }
  return selected;
}

IntVector dropDims(IntArrayRef values, IntArrayRef indices) {
  IntVector kept;
  for (auto [index, value] : enumerate(values))
    if (!is_contained(indices, static_cast<int64_t>(index))) kept.push_back(value);
  return kept;
}

IntVector replaceDim(IntArrayRef values, int64_t index, IntArrayRef replacement) {
  require(index >= 0 && index < std::ssize(values), "the shape {} has no axis {}", values, index);
  return concatDims(concatDims(values.take_front(index), replacement),
                    values.drop_front(index + 1));
}

IntVector concatDims(IntArrayRef first, IntArrayRef second) {
  IntVector joined(first);
  append_range(joined, second);
  return joined;
}

IntVector invertPermutation(IntArrayRef permutation) {
  IntVector inverse(permutation.size());
  for (auto [to, from] : enumerate(permutation)) inverse[from] = static_cast<int64_t>(to);
  return inverse;
}

}  // namespace onnxc::layer
