// Mixed precision: chooses the buffers of a program that are stored in bfloat16.
#pragma once

#include "dialects/kernel/Nest.h"

namespace onnxc {

struct Bf16Loads {
  /// Loads that may be rounded at no cost in accuracy, as those of a matmul's operands.
  DenseSet<Operation*> operands;
  /// Loads whose buffers stay in float32.
  DenseSet<Operation*> exact;
};

/// Stores a temporary in bfloat16 if only `loads.operands` read it, or if it is large and PyTorch's
/// autocast would: a matmul's result, and whatever is computed from such results alone. Any other
/// temporary that `loads.operands` read is stored in both types.
void storeTemporariesInBf16(func::FuncOp program, Bf16Loads loads);

/// Redirects those of `loads` that still read float32, as from weights and inputs, to a bfloat16
/// copy that a nest of its own makes.
void convertOperandsToBf16(func::FuncOp program, const DenseSet<Operation*>& loads);

}  // namespace onnxc
