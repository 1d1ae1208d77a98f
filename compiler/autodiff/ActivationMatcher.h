// Finds activations such as GELU: elementwise functions of one matmul's result.
#pragma once

#include "dialects/layer/Layer.h"

namespace onnxc::layer {

struct Activation {
  Value input;
  /// In topological order. No other op uses the input, or any result but the last.
  SmallVector<Operation*> ops;
};

/// The activations that contain an exponential function, keyed by their results.
DenseMap<Value, Activation> findActivations(Block& block);

}  // namespace onnxc::layer
