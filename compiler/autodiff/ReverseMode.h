// Reverse-mode automatic differentiation of `layer` ops.
#pragma once

#include "dialects/layer/Math.h"

namespace onnxc::layer {

/// Whether any gradient flows from an op's result back to this operand.
bool isDifferentiable(OpOperand& operand);

/// The gradient with respect to an operand, given `dy`, the one with respect to its op's result.
/// Null where it is zero.
Tensor applyGradientRule(OpOperand& operand, Tensor dy);

/// The values that have a gradient path from `variables`, and whether each is only a view of them.
DenseMap<Value, bool> findActiveValues(Block& block, ArrayRef<Value> variables);

using GradientCallback = llvm::function_ref<void(mlir::Value variable, Tensor gradient)>;

/// Builds the gradient of the sum of `y` with respect to each of `variables` that it depends on,
/// and calls `onGradient` as soon as each is complete. The builder must insert after `y`.
void differentiate(Tensor y, ArrayRef<Value> variables, GradientCallback onGradient);

}  // namespace onnxc::layer
