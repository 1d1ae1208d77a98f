// Tracks a logical dimension, such as the batch or the sequence, through an op.
#pragma once

#include "dialects/layer/Layer.h"

namespace onnxc::layer {

/// The position of a logical dimension in a tensor: within `axis`, with a stride of `inner`.
/// The batch is at {0, 1} in [B, T, C], at {0, T} in [B·T, C], and at {0, 1} in [T·B, C].
struct SubAxis {
  int64_t axis;
  int64_t inner = 1;

  auto operator<=>(const SubAxis&) const = default;
};

/// The sub-axis of a dimension of `size` after a reshape, unless that splits it across axes.
std::optional<SubAxis> getReshapedSubAxis(SubAxis subAxis, int64_t size, IntArrayRef from,
                                          IntArrayRef to);

/// The `axis` of a dimension that an op reduces.
inline constexpr int64_t reducedAxis = -1;

/// The sub-axis in an op's result, given that in an operand, unless the op mixes its elements.
std::optional<SubAxis> getResultSubAxis(OpOperand& operand, SubAxis subAxis, int64_t size);
/// The sub-axis in an operand, given that in the op's result, if the dimension comes from there.
std::optional<SubAxis> getOperandSubAxis(OpOperand& operand, SubAxis subAxis, int64_t size);
/// Whether an op's result may vary along `axis` even if no operand varies along the matching axis.
bool variesAlong(Operation* op, int64_t axis);

}  // namespace onnxc::layer
