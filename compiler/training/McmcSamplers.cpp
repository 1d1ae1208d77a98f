// Update rules whose steps are samples of the posterior, which is proportional to exp(-U):
//
//   U(w) = data_rows · loss_scale · loss(w) + |w|² / (2 prior_std²)
//
// The learning rate is that of gradient descent on U / data_rows, so it suits any data size.
#include "compiler/training/Optimizers.h"
#include "runtime/abi/Abi.h"

namespace onnxc::layer {
namespace {

struct Posterior {
  explicit Posterior(const SharedState& s)
      : rows(s.readHyperparameter("data_rows", 1)),
        rate(s.readHyperparameter("lr", 1e-3) / rows),
        scale(rows * s.readHyperparameter("loss_scale", 1)),
        precision(1 / square(s.readHyperparameter("prior_std", 1))) {}

  /// The gradient of U.
  Tensor getGradient(const ParameterState& p) const {
    return scale * p.gradient + precision * p.weight;
  }

  Tensor rows, rate, scale, precision;
};

/// Standard normal samples. Every call within a step gives the same values.
Tensor sampleNormal(const ParameterState& p) {
  auto sampleUniform = [&](int64_t i) {
    return p.builder->random(p.weight.shape(), p.firstStream + i);
  };
  Tensor radius = sqrt(-2 * log(sampleUniform(0)));
  return radius * cos(2 * pi * sampleUniform(1));
}

}  // namespace

// Welling and Teh, 2011.
UpdateRule createSgld(const SharedState& s) {
  Posterior u(s);
  Tensor noiseScale = sqrt(2 * u.rate);
  return [=](const ParameterState& p) {
    return p.weight - u.rate * u.getGradient(p) + noiseScale * sampleNormal(p);
  };
}

// Chen, Fox and Guestrin, 2014. The friction is 1 - momentum.
UpdateRule createSghmc(const SharedState& s) {
  Posterior u(s);
  Tensor mu = s.readHyperparameter("momentum", 0.9);
  Tensor noiseScale = sqrt(2 * (1 - mu) * u.rate);
  return [=](const ParameterState& p) {
    return p.weight + p.updateState("momentum_buffer", [&](Tensor v) {
      return mu * v - u.rate * u.getGradient(p) + noiseScale * sampleNormal(p);
    });
  };
}

// Each step is one leapfrog step. Every `leapfrog_steps`, it first ends a trajectory: Metropolis's
// test decides whether the weights replace those last accepted, and the next one starts from these.
UpdateRule createHmc(const SharedState& s) {
  Posterior u(s);
  Tensor length = maximum(round(s.readHyperparameter("leapfrog_steps", 10)), 1);
  Tensor isRestart = equal((s.step - 1) % length, 0);
  auto setOnRestart = [&](Tensor value) {
    return [=](Tensor old) { return select(isRestart, value, old); };
  };
  auto sampleUniform = [&](int64_t i) { return s.builder->random({}, s.firstStream + i); };

  Tensor potential = u.scale * s.loss;
  Tensor finalKinetic = s.builder->full(0), initialKinetic = finalKinetic;  // Kinetic energies.
  for (const ParameterState& p : s.parameters) {
    potential = potential + u.precision * sum(square(p.weight)) / 2;
    finalKinetic =
        finalKinetic +
        sum(square(p.readState("momentum") - s.readState("stride") / 2 * u.getGradient(p))) / 2;
    initialKinetic = initialKinetic + sum(square(sampleNormal(p))) / 2;
  }
  Tensor isAccepted =
      isRestart & (equal(s.step, 1) |
                   (log(sampleUniform(0)) < s.readState("energy") - (potential + finalKinetic)));
  auto setOnAccept = [=](Tensor x) {
    return [=](Tensor old) { return select(isAccepted, x, old); };
  };
  s.updateState("trajectories", [&](Tensor n) { return n + toFloat(isRestart); });
  s.updateState("accepted", [&](Tensor n) { return n + toFloat(isAccepted); });
  s.updateState("energy",
                setOnRestart(s.updateState("potential", setOnAccept(potential)) + initialKinetic));
  // A random step size avoids resonance with a periodic trajectory.
  Tensor stepSize =
      s.updateState("stride", setOnRestart(sqrt(2 * u.rate) * (0.8 + 0.4 * sampleUniform(1))));

  return [=](const ParameterState& p) {
    Tensor start = p.updateState(abi::resultPrefix, setOnAccept(p.weight));
    Tensor gradient = p.updateState("accepted_slope", setOnAccept(u.getGradient(p)));
    Tensor momentum = p.updateState("momentum", [&](Tensor old) {
      return select(isRestart, sampleNormal(p) - stepSize / 2 * gradient,
                    old - stepSize * u.getGradient(p));
    });
    return select(isRestart, start, p.weight) + stepSize * momentum;
  };
}

}  // namespace onnxc::layer
