// The geometry of the sliding windows of a convolution or a pooling operator.
#pragma once

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {

/// Every list has an entry for each spatial axis.
struct SlidingWindows {
  /// Reads strides, dilations and padding from the node, and positions the windows over `image`.
  SlidingWindows(Node& node, IntArrayRef image, IntArrayRef kernelShape);

  /// `x`, padded with `fill`, as [n, c, outputShape..., kernelShape...].
  Tensor unfoldInput(Tensor x, double fill) const;
  /// The kernel's axes in such a view.
  Axes getKernelAxes() const { return makeRange(2 + rank(), 2 + 2 * rank()); }
  int64_t rank() const { return std::ssize(kernelShape); }
  int64_t getDilatedSize(int64_t axis) const {
    return (kernelShape[axis] - 1) * dilations[axis] + 1;
  }

  IntVector image, kernelShape, strides, dilations, low, high, outputShape;

 private:
  friend struct TransposedWindows;
  SlidingWindows(Node& node, IntArrayRef kernelShape);
};

/// The axes of [n, c, ...] after the first two.
ShapeRef getSpatialShape(Tensor x);

}  // namespace onnxc::lower
