// Decides which values of a program are stored. Every other value is an expression that each of its
// readers recomputes.
#pragma once

#include "dialects/Support.h"

namespace onnxc {

inline int64_t getElementCount(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getNumElements();
}

/// Whether the op only remaps the indices of its operand.
bool isView(Operation* op);

/// Reductions, concats, scatters, and values that would be expensive to recompute.
DenseSet<Value> chooseStoredValues(Block& program, int64_t minUncachedElements);

}  // namespace onnxc
