// Builds `layer` ops as mathematics: `x * tanh(softplus(x))`.
//
//   Builder builder(opBuilder, loc);
//   Tensor x = builder.wrap(value);
//   Value y = sum(x * x, {1}) / 2;
//
// Every function infers its result type, throws `Error` if the shapes are incompatible, and
// simplifies as it builds, so the result may be an existing value or a constant. Axes are never
// negative.
#pragma once

#include "dialects/layer/Evaluator.h"

namespace onnxc::layer {

class Builder;

/// A value, and the builder that creates the ops computed from it.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Builder& builder, Value value) : owner(&builder), wrapped(value) {}

  operator Value() const { return wrapped; }  // NOLINT(google-explicit-constructor)
  explicit operator bool() const { return static_cast<bool>(wrapped); }
  Value value() const { return wrapped; }
  Builder& builder() const { return *owner; }
  template <typename Op>
  Op getDefiningOp() const {
    return wrapped.getDefiningOp<Op>();
  }

  ShapeRef shape() const { return getShape(wrapped); }
  int64_t rank() const { return std::ssize(shape()); }
  int64_t size() const { return countElements(shape()); }
  /// Unlike elsewhere, a negative axis counts from the end.
  int64_t dim(int64_t axis) const {
    return selectDims(shape(), axis < 0 ? axis + rank() : axis)[0];
  }
  Element element() const { return getElementType(wrapped); }
  bool isFloat() const { return element() == Element::F32; }

  /// The value of every element, if this is a splat constant.
  std::optional<double> getSplatValue() const;

 private:
  Builder* owner = nullptr;
  Value wrapped;
};

/// Inserts at an `OpBuilder`'s insertion point. It must outlive the tensors that it creates.
class Builder {
 public:
  Builder(OpBuilder& ops, Location loc) : ops(ops), loc(loc) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Tensor wrap(Value value) { return {*this, value}; }
  SmallVector<Tensor> wrap(ValueRange values);

  Tensor constant(DenseElementsAttr value);
  Tensor constant(const Array& array) { return constant(array.toAttribute(ops.getContext())); }
  Tensor splat(Scalar value, ShapeRef shape, Element element);
  Tensor full(double value, ShapeRef shape = {}, Element element = Element::F32);
  Tensor integer(int64_t value) { return splat({.integer = value}, {}, Element::I64); }
  Tensor integers(IntArrayRef values);
  Tensor floats(ArrayRef<double> values);
  Tensor iota(ShapeRef shape, int64_t axis, Element element = Element::F32);
  Tensor random(ShapeRef shape, int64_t stream, Tensor like = {});
  Tensor read(GlobalOp global);
  void write(GlobalOp global, Tensor value);

  /// An op of any kind, from the arguments of its `build` that follow the result type.
  template <typename Op, typename... Args>
  Tensor create(ShapeRef shape, Element element, Args&&... args) {
    OperationState state(loc, Op::getOperationName());
    Op::build(ops, state, getTensorType(ops.getContext(), shape, element),
              std::forward<Args>(args)...);
    return insert(Operation::create(state));
  }

  /// An op with the kind and attributes of `op`, but other operands and another shape.
  Tensor clone(Operation* op, ArrayRef<Tensor> operands, ShapeRef shape);

  OpBuilder& ops;
  Location loc;

 private:
  Tensor insert(Operation* op);
};

/// A simpler value equal to `op`'s result, built with `builder`, or null.
Tensor simplify(Builder& builder, Operation* op);

//===- Elementwise: operands broadcast as NumPy's do ------------------------------------------===//

/// A tensor, or a number that takes the element type of the other operands.
struct Operand {
  Operand(Tensor tensor) : tensor(tensor) {}  // NOLINT(google-explicit-constructor)
  template <typename Number>
    requires std::is_arithmetic_v<Number>
  Operand(Number number)  // NOLINT(google-explicit-constructor)
      : number(static_cast<double>(number)) {}

  Tensor tensor;
  double number = 0;
};

Tensor map(Map kind, ArrayRef<Operand> operands);
Tensor convert(Tensor x, Element element);
Tensor fullLike(Tensor x, double value);
/// [counts.shape..., size], true for the first `counts` elements of the last axis.
Tensor prefixMask(Tensor counts, int64_t size);

inline Tensor operator-(Tensor x) { return map(Map::Neg, {x}); }
inline Tensor abs(Tensor x) { return map(Map::Abs, {x}); }
inline Tensor sqrt(Tensor x) { return map(Map::Sqrt, {x}); }
inline Tensor exp(Tensor x) { return map(Map::Exp, {x}); }
inline Tensor expm1(Tensor x) { return map(Map::Expm1, {x}); }
inline Tensor log(Tensor x) { return map(Map::Log, {x}); }
inline Tensor log1p(Tensor x) { return map(Map::Log1p, {x}); }
inline Tensor tanh(Tensor x) { return map(Map::Tanh, {x}); }
inline Tensor sigmoid(Tensor x) { return map(Map::Sigmoid, {x}); }
inline Tensor erf(Tensor x) { return map(Map::Erf, {x}); }
inline Tensor sin(Tensor x) { return map(Map::Sin, {x}); }
inline Tensor cos(Tensor x) { return map(Map::Cos, {x}); }
inline Tensor floor(Tensor x) { return map(Map::Floor, {x}); }
inline Tensor round(Tensor x) { return map(Map::Round, {x}); }
inline Tensor relu(Tensor x) { return map(Map::Relu, {x}); }

inline Tensor operator+(Operand x, Operand y) { return map(Map::Add, {x, y}); }
inline Tensor operator-(Operand x, Operand y) { return map(Map::Sub, {x, y}); }
inline Tensor operator*(Operand x, Operand y) { return map(Map::Mul, {x, y}); }
inline Tensor operator/(Operand x, Operand y) { return map(Map::Div, {x, y}); }
inline Tensor operator%(Operand x, Operand y) { return map(Map::Rem, {x, y}); }
inline Tensor operator&(Operand x, Operand y) { return map(Map::And, {x, y}); }
inline Tensor operator|(Operand x, Operand y) { return map(Map::Or, {x, y}); }
inline Tensor operator^(Operand x, Operand y) { return map(Map::Xor, {x, y}); }
inline Tensor operator<<(Tensor x, Operand y) { return map(Map::ShiftLeft, {x, y}); }
inline Tensor operator>>(Tensor x, Operand y) { return map(Map::ShiftRight, {x, y}); }
inline Tensor operator<(Operand x, Operand y) { return map(Map::Less, {x, y}); }
inline Tensor operator<=(Operand x, Operand y) { return map(Map::LessEqual, {x, y}); }
inline Tensor operator>(Operand x, Operand y) { return y < x; }
inline Tensor operator>=(Operand x, Operand y) { return y <= x; }
inline Tensor equal(Operand x, Operand y) { return map(Map::Equal, {x, y}); }
inline Tensor notEqual(Operand x, Operand y) { return map(Map::NotEqual, {x, y}); }
inline Tensor logicalNot(Tensor x) { return x ^ 1; }
inline Tensor maximum(Operand x, Operand y) { return map(Map::Max, {x, y}); }
inline Tensor minimum(Operand x, Operand y) { return map(Map::Min, {x, y}); }
/// If both `x` and `y` are numbers, the result is float.
inline Tensor select(Tensor condition, Operand x, Operand y) {
  return map(Map::Select, {condition, x, y});
}

//===- Views ----------------------------------------------------------------------------------===//

Tensor reshape(Tensor x, ShapeRef shape);
/// Inserts axes of size 1 that are `axes` of the result.
Tensor unsqueeze(Tensor x, AxesRef axes);
Tensor transpose(Tensor x, IntArrayRef permutation);
Tensor moveAxis(Tensor x, int64_t from, int64_t to);
/// Swaps the last two axes.
Tensor matrixTranspose(Tensor x);
/// Repeats `x` along the new `axes` of `shape`.
Tensor broadcast(Tensor x, ShapeRef shape, AxesRef axes);
/// Repeats `x`, whose axes are `axes` of `shape`, along all the others.
Tensor broadcastInDim(Tensor x, ShapeRef shape, AxesRef axes);
/// Broadcasts as NumPy does.
Tensor broadcastTo(Tensor x, ShapeRef shape);
IntVector broadcastShapes(IntArrayRef first, IntArrayRef second);
Tensor reverse(Tensor x, AxesRef axes);
Tensor slice(Tensor x, ShapeRef shape, IntArrayRef starts, IntArrayRef steps);
/// `count` elements along one axis.
Tensor sliceAxis(Tensor x, int64_t axis, int64_t start, int64_t count, int64_t step = 1);
/// Indexes one axis, which the result drops.
Tensor take(Tensor x, int64_t axis, int64_t index);
Tensor pad(Tensor x, Operand fill, ShapeRef shape, IntArrayRef starts, IntArrayRef steps);
/// Adds `low` and `high` elements at the ends of each axis; negative counts crop.
Tensor padEdges(Tensor x, Operand fill, IntArrayRef low, IntArrayRef high);
Tensor concat(ArrayRef<Tensor> inputs, int64_t axis);
/// Concatenates along a new axis.
Tensor stack(ArrayRef<Tensor> inputs, int64_t axis);
/// The last `windowShape.size()` axes become [windowCounts..., windowShape...].
Tensor unfold(Tensor x, IntArrayRef windowCounts, ShapeRef windowShape, IntArrayRef strides,
              IntArrayRef dilations);
Tensor gather(Tensor x, Tensor indices, int64_t axis);

//===- Ops that combine elements --------------------------------------------------------------===//

Tensor reduce(Combiner combiner, Tensor x, AxesRef axes);
inline Tensor sum(Tensor x, AxesRef axes) { return reduce(Combiner::Add, x, axes); }
inline Tensor sum(Tensor x) { return sum(x, makeRange(0, x.rank())); }
Tensor fold(Tensor windows, ShapeRef shape, IntArrayRef strides, IntArrayRef dilations);
Tensor scatter(Combiner combiner, Tensor x, Tensor indices, Tensor updates, int64_t axis);
/// [b..., m, k] by [b..., k, n].
Tensor matmul(Tensor lhs, Tensor rhs);

struct ConvGeometry {
  IntVector strides, dilations, pads;
  int64_t groups = 1;
};
Tensor conv(ConvRole role, Tensor lhs, Tensor rhs, ShapeRef shape, const ConvGeometry& geometry);

//===- Ops that only the front end sees -------------------------------------------------------===//

Tensor softmax(Tensor x, int64_t axis, bool log = false);
/// The value of `x`, with the gradient of `proxy` or none.
Tensor detach(Tensor x, Tensor proxy = {});
/// Gathers along axis 0. The gradient is gathered by `inverse`.
Tensor permute(Tensor x, Tensor indices, Tensor inverse);
Tensor extent(Tensor x, int64_t axis);
Tensor tieShape(Tensor x, Tensor sizes);
Tensor batchSum(Tensor x);

//===- Hints for fusion -----------------------------------------------------------------------===//

/// Has an elementwise value stored where it is defined, however cheap it is to recompute.
inline Tensor materialize(Tensor x) {
  if (auto op = x.getDefiningOp<MapOp>()) setTypedAttr<MaterializeAttr>(op);
  return x;
}

/// Adds `addend` to a running `sum`, which may be null. Without the hint, fusion would defer the
/// additions and keep every addend in memory until then.
inline Tensor accumulateEagerly(Tensor sum, Tensor addend) {
  return materialize(sum ? sum + addend : addend);
}

}  // namespace onnxc::layer
