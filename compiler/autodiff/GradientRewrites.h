// Cheaper equivalents of what the gradient rules and a plain sum of gradients would build.
#pragma once

#include "dialects/layer/Tensor.h"

namespace onnxc::layer {

/// The gradients that flow into one value, from each of its uses.
using Addends = llvm::SmallVector<Tensor, 2>;

/// `isWeight` is true for a variable or a view of one.
Tensor sumGradients(Addends addends, bool isWeight);

/// A cheaper form of the gradient of the operand of the view `op`, given `dy`; or null.
Tensor rewriteViewGradient(Operation* op, Tensor dy);

}  // namespace onnxc::layer
