// A mean and a standard deviation, and their online computation.
#pragma once

#include <cmath>

namespace onnxc::runtime {

struct Moments {
  double mean = 0, deviation = 1;
};

/// Welford's method, which stays accurate however large the mean is.
class MomentAccumulator {
 public:
  void addValue(double value) {
    double delta = value - mean;
    mean += delta / ++count;
    squaredDeviationSum += delta * (value - mean);
  }
  double getMean() const { return mean; }
  double getDeviation() const { return std::sqrt(squaredDeviationSum / count); }
  /// Constant values get a deviation of 1, so that they can be divided by it.
  Moments getMoments() const { return {mean, squaredDeviationSum > 0 ? getDeviation() : 1}; }

 private:
  double count = 0, mean = 0, squaredDeviationSum = 0;
};

}  // namespace onnxc::runtime
