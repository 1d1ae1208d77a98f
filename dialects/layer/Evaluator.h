// The reference semantics of `layer` ops in float64, for constant folding and as the tests' oracle.
#pragma once

#include <vector>

#include "dialects/layer/Layer.h"

namespace onnxc::layer {

/// `floating` for F32 elements; `integer` for I64, and for Bool as 0 or 1.
union Scalar {
  double floating;
  int64_t integer;
};

/// A tensor's elements, row-major.
struct Array {
  Shape shape;
  Element element;
  std::vector<Scalar> values;

  Array(ShapeRef shape, Element element);
  explicit Array(DenseElementsAttr attribute);

  Scalar& at(IntArrayRef index) { return values[getOffset(index)]; }
  Scalar at(IntArrayRef index) const { return values[getOffset(index)]; }
  int64_t getOffset(IntArrayRef index) const;

  std::vector<double> toFloats() const;
  IntVector toIntegers() const;
  DenseElementsAttr toAttribute(MLIRContext* context) const;
};

/// The identity element of `combiner`.
Scalar getIdentity(Combiner combiner, Element element);

/// Each round of `Map::Hash` is x = (x ^ x >> shift) · multiplier.
inline constexpr std::array<std::pair<int, uint64_t>, 3> hashRounds = {
    {{30, 0xBF58476D1CE4E5B9}, {27, 0x94D049BB133111EB}, {31, 1}}};

Scalar evaluateMap(Map kind, ArrayRef<Scalar> operands, Element from, Element to);

/// False for ops that depend on run-time state, or that must be decomposed first.
bool canEvaluate(Operation* op);

Array evaluate(Operation* op, ArrayRef<const Array*> operands);

/// The elements of a value that depends only on constants and shapes, rounded to float32 after each
/// op. `getExtent` overrides the result of each `layer.extent`.
std::optional<Array> evaluateStatic(Value value, function_ref<int64_t(ExtentOp)> getExtent = {});

}  // namespace onnxc::layer
