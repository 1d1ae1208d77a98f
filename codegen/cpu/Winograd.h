// 3×3 convolutions in a quarter of the multiplications, by Winograd's F(4×4, 3×3).
#pragma once

#include "dialects/layer/Tensor.h"

namespace onnxc::cpu::winograd {

constexpr int64_t tileSide = 4;
constexpr int64_t patchSide = tileSide + 2;

/// Whether the saved arithmetic outweighs the transforms' memory traffic.
bool isProfitable(layer::ConvOp op, int64_t lanes);

// A convolution is 36 independent matmuls between these transforms:
//   y  = recoverOutput(Σ_c transformInput(x) · transformFilter(w))
//   dw = recoverFilter(Σ transformInput(x) · transformGradient(dy))
// Each maps [..., side, side] to or from an axis of 36. That is the second axis, so that each image
// stays contiguous, and in the cache of the core that transformed it.
layer::Tensor transformInput(layer::Tensor patches);
layer::Tensor transformFilter(layer::Tensor taps);
layer::Tensor transformGradient(layer::Tensor tiles);
layer::Tensor recoverOutput(layer::Tensor sums);
layer::Tensor recoverFilter(layer::Tensor sums);

}  // namespace onnxc::cpu::winograd
