// The learning rate over a run, as PyTorch's schedulers of the same names give it.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace onnxc::runtime {

struct LearningRateSchedule {
  enum class Kind : uint8_t { Constant, Cosine, Linear, Step, OneCycle };

  Kind kind = Kind::Constant;
  int64_t warmup = 0;
  double minRate = 0;
  int64_t stepSize = 1;
  double gamma = 0.1;

  double getLearningRate(double peak, int64_t step, int64_t steps, int64_t epoch) const {
    if (step < warmup) return peak * getFraction(step + 1, warmup);
    double progress = getFraction(step - warmup, steps - warmup);
    switch (kind) {
      case Kind::Constant: break;
      case Kind::Cosine: return annealCosine(peak, minRate, progress);
      case Kind::Linear: return std::lerp(peak, minRate, progress);
      case Kind::Step: return peak * std::pow(gamma, std::floor(getFraction(epoch, stepSize)));
      case Kind::OneCycle: return getOneCycleRate(peak, step - warmup, steps - warmup);
    }
    return peak;
  }

 private:
  static double getFraction(double numerator, double denominator) {
    return denominator > 0 ? numerator / denominator : 1;
  }

  static double annealCosine(double from, double to, double progress) {
    return to + (from - to) * (1 + std::cos(std::numbers::pi * progress)) / 2;
  }

  static double getOneCycleRate(double peak, double step, double steps) {
    double first = peak / 25, last = first / 1e4, peakStep = 0.3 * steps - 1;
    return step <= peakStep
               ? annealCosine(first, peak, getFraction(step, peakStep))
               : annealCosine(peak, last, getFraction(step - peakStep, steps - 1 - peakStep));
  }
};

}  // namespace onnxc::runtime
