// Each optimizer as `torch.optim` defines it, with the same defaults.
#include "compiler/training/Optimizers.h"

namespace onnxc::layer {
namespace {

/// An exponential moving average with weight `beta` on the past.
struct MovingAverage {
  explicit MovingAverage(Tensor beta) : beta(beta), complement(1 - beta) {}

  Tensor operator()(const ParameterState& parameter, StringRef name, Tensor sample) const {
    return parameter.updateState(name,
                                 [&](Tensor old) { return beta * old + complement * sample; });
  }

  /// 1 - beta^step, which corrects for the average's start at zero.
  Tensor getBiasCorrection(Tensor step) const { return -expm1(step * log(beta)); }

  Tensor beta, complement;
};

/// Adds the gradient of an L2 penalty to the gradient that `rule` receives.
UpdateRule addL2Penalty(const SharedState& s, UpdateRule rule) {
  Tensor decay = s.readHyperparameter("weight_decay", 0);
  return [=, rule = std::move(rule)](const ParameterState& p) {
    return rule(p.withValues(p.weight, p.gradient + decay * p.weight));
  };
}

/// Decoupled weight decay: scales the weight, and leaves the gradient unchanged.
UpdateRule addDecoupledDecay(const SharedState& s, Tensor lr, double decay, UpdateRule rule) {
  Tensor decayFactor = 1 - lr * s.readHyperparameter("weight_decay", decay);
  return [=, rule = std::move(rule)](const ParameterState& p) {
    return rule(p.withValues(decayFactor * p.weight, p.gradient));
  };
}

template <bool Nesterov>
UpdateRule createSgd(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1e-3);
  Tensor mu = s.readHyperparameter("momentum", Nesterov ? 0.9 : 0);
  return addL2Penalty(s, [=](const ParameterState& p) {
    Tensor velocity =
        p.updateState("momentum_buffer", [&](Tensor v) { return mu * v + p.gradient; });
    return p.weight - lr * (Nesterov ? p.gradient + mu * velocity : velocity);
  });
}

// lr · (m / c1) / (√(v / c2) + eps) = (lr √c2 / c1) · m / (√v + eps √c2), which leaves each element
// one square root and one division.
UpdateRule createAdamCore(const SharedState& s, Tensor lr, bool keepsMaximum) {
  MovingAverage first(s.readHyperparameter("beta1", 0.9));
  MovingAverage second(s.readHyperparameter("beta2", 0.999));
  Tensor root = sqrt(second.getBiasCorrection(s.step));
  Tensor rate = lr * root / first.getBiasCorrection(s.step);
  Tensor eps = s.readHyperparameter("eps", 1e-8) * root;
  return [=](const ParameterState& p) {
    Tensor m = first(p, "exp_avg", p.gradient);
    Tensor v = second(p, "exp_avg_sq", square(p.gradient));
    if (keepsMaximum)
      v = p.updateState("max_exp_avg_sq", [&](Tensor old) { return maximum(old, v); });
    return p.weight - rate * m / (sqrt(v) + eps);
  };
}

template <bool AmsGrad>
UpdateRule createAdam(const SharedState& s) {
  return addL2Penalty(s, createAdamCore(s, s.readHyperparameter("lr", 1e-3), AmsGrad));
}

UpdateRule createAdamW(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1e-3);
  return addDecoupledDecay(s, lr, 1e-2, createAdamCore(s, lr, false));
}

UpdateRule createAdamax(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 2e-3);
  MovingAverage first(s.readHyperparameter("beta1", 0.9));
  Tensor beta2 = s.readHyperparameter("beta2", 0.999);
  Tensor eps = s.readHyperparameter("eps", 1e-8);
  Tensor rate = lr / first.getBiasCorrection(s.step);
  return addL2Penalty(s, [=](const ParameterState& p) {
    Tensor peak = p.updateState(
        "exp_inf", [&](Tensor u) { return maximum(beta2 * u, abs(p.gradient) + eps); });
    return p.weight - rate * first(p, "exp_avg", p.gradient) / peak;
  });
}

UpdateRule createNadam(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 2e-3);
  MovingAverage first(s.readHyperparameter("beta1", 0.9));
  MovingAverage second(s.readHyperparameter("beta2", 0.999));
  Tensor eps = s.readHyperparameter("eps", 1e-8);
  Tensor decay = s.readHyperparameter("momentum_decay", 4e-3) * std::log(0.96);
  auto getMomentum = [&](Tensor step) { return first.beta * (1 - 0.5 * exp(step * decay)); };
  Tensor mu = getMomentum(s.step);
  Tensor next = getMomentum(s.step + 1);
  Tensor product =
      s.updateState("mu_product", [&](Tensor old) { return select(s.step > 1, old, 1) * mu; });
  Tensor root = sqrt(second.getBiasCorrection(s.step));
  Tensor gradientRate = lr * root * (1 - mu) / (1 - product);
  Tensor averageRate = lr * root * next / (1 - product * next);
  return addL2Penalty(s, [=](const ParameterState& p) {
    Tensor m = first(p, "exp_avg", p.gradient);
    Tensor v = second(p, "exp_avg_sq", square(p.gradient));
    return p.weight - (gradientRate * p.gradient + averageRate * m) / (sqrt(v) + eps * root);
  });
}

UpdateRule createRadam(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1e-3);
  MovingAverage first(s.readHyperparameter("beta1", 0.9));
  MovingAverage second(s.readHyperparameter("beta2", 0.999));
  Tensor eps = s.readHyperparameter("eps", 1e-8);
  Tensor correction = second.getBiasCorrection(s.step);
  // rho is the length of the approximated simple moving average. Its two terms nearly cancel in the
  // first steps, so there it is computed from the series of x / (eˣ - 1).
  Tensor limit = 2 / second.complement - 1;
  Tensor a = -log(second.beta);
  auto computeSeries = [](Tensor x) {
    Tensor series = x * (0.5 - x * (1.0 / 12 - square(x) * (1.0 / 720 - square(x) / 30240)));
    return select(x < 0.5, series, 1 - x / expm1(x));
  };
  Tensor rho = 1 + 2 * (computeSeries(a * s.step) - computeSeries(a)) / a;
  Tensor rectification =
      sqrt(correction * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho));
  Tensor rate = lr / first.getBiasCorrection(s.step);
  Tensor isRectified = rho > 5;
  return addL2Penalty(s, [=](const ParameterState& p) {
    Tensor m = first(p, "exp_avg", p.gradient);
    Tensor v = second(p, "exp_avg_sq", square(p.gradient));
    return p.weight - rate * m * select(isRectified, rectification / (sqrt(v) + eps), 1);
  });
}

UpdateRule createAdagrad(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1e-2);
  Tensor eps = s.readHyperparameter("eps", 1e-10);
  return addL2Penalty(s, [=](const ParameterState& p) {
    Tensor total = p.updateState("sum", [&](Tensor old) { return old + square(p.gradient); });
    return p.weight - lr * p.gradient / (sqrt(total) + eps);
  });
}

UpdateRule createAdadelta(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1);
  MovingAverage average(s.readHyperparameter("rho", 0.9));
  Tensor eps = s.readHyperparameter("eps", 1e-6);
  return addL2Penalty(s, [=](const ParameterState& p) {
    Tensor v = average(p, "square_avg", square(p.gradient));
    Tensor delta;
    p.updateState("acc_delta", [&](Tensor old) {
      delta = sqrt((old + eps) / (v + eps)) * p.gradient;
      return average.beta * old + average.complement * square(delta);
    });
    return p.weight - lr * delta;
  });
}

UpdateRule createRmsProp(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1e-2);
  MovingAverage average(s.readHyperparameter("alpha", 0.99));
  Tensor eps = s.readHyperparameter("eps", 1e-8);
  return addL2Penalty(s, [=](const ParameterState& p) {
    return p.weight - lr * p.gradient / (sqrt(average(p, "square_avg", square(p.gradient))) + eps);
  });
}

// PyTorch has no Lion; these are the defaults in common use.
UpdateRule createLion(const SharedState& s) {
  Tensor lr = s.readHyperparameter("lr", 1e-4);
  MovingAverage fast(s.readHyperparameter("beta1", 0.9));
  MovingAverage slow(s.readHyperparameter("beta2", 0.99));
  return addDecoupledDecay(s, lr, 0, [=](const ParameterState& p) {
    Tensor direction;
    p.updateState("exp_avg", [&](Tensor m) {
      direction = sign(fast.beta * m + fast.complement * p.gradient);
      return slow.beta * m + slow.complement * p.gradient;
    });
    return p.weight - lr * direction;
  });
}

constexpr std::array<Optimizer, 15> optimizerTable = {{
    {"adamw", createAdamW, /*isAdaptive=*/true},
    {"adam", createAdam<false>, /*isAdaptive=*/true},
    {"amsgrad", createAdam<true>, /*isAdaptive=*/true},
    {"adamax", createAdamax, /*isAdaptive=*/true},
    {"nadam", createNadam, /*isAdaptive=*/true},
    {"radam", createRadam, /*isAdaptive=*/true},
    {"sgd", createSgd<false>},
    {"nesterov", createSgd<true>},
    {"adagrad", createAdagrad, /*isAdaptive=*/true},
    {"adadelta", createAdadelta, /*isAdaptive=*/true},
    {"rmsprop", createRmsProp, /*isAdaptive=*/true},
    {"lion", createLion},
    {"sgld", createSgld},
    {"sghmc", createSghmc},
    {"hmc", createHmc, /*isAdaptive=*/false, /*needsAllData=*/true},
}};

}  // namespace

ArrayRef<Optimizer> getOptimizers() { return optimizerTable; }

const Optimizer* findOptimizer(StringRef name) {
  const auto* found = std::ranges::find(optimizerTable, name, &Optimizer::name);
  return found == optimizerTable.end() ? nullptr : found;
}

}  // namespace onnxc::layer
