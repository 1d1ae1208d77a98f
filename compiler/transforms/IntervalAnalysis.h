// Bounds the elements of a value in a box of indices, for any data and weights.
#pragma once

#include <map>

#include "dialects/layer/Math.h"

namespace onnxc::layer {

/// Integers and booleans are bounded as doubles too.
struct Interval {
  double low = -infinity, high = infinity;
};

/// The indices from `first` to `last` along each axis, both included.
struct Box {
  static Box fromShape(ShapeRef shape) {
    return {IntVector(shape.size(), 0), map_to_vector(shape, [](int64_t n) { return n - 1; })};
  }

  IntVector first, last;
};

/// The only assumption is that a matmul's results are within `maxMatmulMagnitude` of 0.
class IntervalAnalysis {
 public:
  static constexpr double maxMatmulMagnitude = 1e6;

  Interval getInterval(Value value, const Box& box);

 private:
  Interval computeInterval(Value value, const Box& box);
  const std::optional<Array>& getStaticElements(Value value);

  std::map<std::tuple<Operation*, IntVector, IntVector>, Interval> cache;
  std::map<Operation*, std::optional<Array>> elements;
  int depth = 0;
};

}  // namespace onnxc::layer
