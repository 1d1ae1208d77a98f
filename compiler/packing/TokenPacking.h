// Moves a run-time subset of a batch's tokens to the front of one long sequence, and back.
#pragma once

#include "compiler/batching/BatchAxisAnalysis.h"
#include "dialects/layer/Tensor.h"

namespace onnxc::layer {

/// Where a tensor has the batch's rows, and the positions within a row.
struct TokenAxes {
  SubAxis row, position;

  auto operator<=>(const TokenAxes&) const = default;
};

/// The size of a padded batch.
struct TokenGrid {
  int64_t rowCount, length;

  /// A packed tensor is a batch of one row that holds every token, so ops apply to it unchanged.
  Shape getPackedShape(ShapeRef padded, TokenAxes axes) const;
  /// [rows, positions, the other axes...]
  Tensor moveTokensFirst(Tensor x, TokenAxes axes) const;
  Tensor moveTokensBack(Tensor x, TokenAxes axes) const;
};

/// Slots beyond the live tokens repeat the first of them, so they are as finite as it is. Masks
/// state that nothing reads those slots, nor a row beyond its last live token, and that both have
/// zero gradients. `kernel-infer-bounds` turns the masks into trip counts.
class TokenPacking {
 public:
  /// `isLive` is [rows, positions], and `isValidRow` [rows].
  TokenPacking(Tensor isLive, Tensor isValidRow);

  /// The tensors that the other methods read.
  SmallVector<Value> getIndexTensors() const { return {count, ends, slots, outputSlots, sources}; }

  /// With `isActivation`, the padding of `x` need not be computed.
  Tensor pack(Tensor x, TokenAxes axes, bool isActivation) const;
  /// For attention. Dead tokens are zeros.
  Tensor unpack(Tensor x, TokenAxes axes) const;
  /// For any other reader. A short batch's padding rows also repeat its first row, as inputs do.
  Tensor unpackOutput(Tensor x, TokenAxes axes) const;
  /// [rows, positions], true up to each row's last live token.
  Tensor getLengthMask() const { return prefixMask(ends, grid.length); }

 private:
  Tensor gatherSlots(Tensor x, TokenAxes axes, Tensor indices) const;

  TokenGrid grid;
  Tensor count, ends;
  Tensor slots, outputSlots;  ///< Of each token; the last slot for a dead one.
  Tensor sources;             ///< The token in each slot.
};

}  // namespace onnxc::layer
