// The interface of the optimizers, which compute new weights from gradients.
#pragma once

#include "dialects/layer/Math.h"
#include "dialects/layer/Module.h"

namespace onnxc::layer {

/// Named tensors that persist between steps. Each starts at zero.
struct StateStore {
  /// The value at the start of the step.
  Tensor readState(StringRef name) const { return builder->read(getGlobal(name)); }
  /// Replaces the value v by next(v), and returns the new value.
  Tensor updateState(StringRef name, function_ref<Tensor(Tensor)> next) const {
    Tensor value = next(readState(name));
    if (isWritable) builder->write(getGlobal(name), value);
    return value;
  }

  Builder* builder;
  std::function<GlobalOp(StringRef name)> getGlobal;
  bool isWritable = true;  ///< False if another rule writes the same state.
};

/// The weight, gradient and optimizer state of one parameter.
struct ParameterState : StateStore {
  ParameterState withValues(Tensor newWeight, Tensor newGradient) const {
    return {*this, newWeight, newGradient, scalars, firstStream};
  }

  Tensor weight, gradient;
  StateStore scalars;   ///< State with one value for the whole parameter.
  int64_t firstStream;  ///< The first of this parameter's own random streams.
};

/// The scalars that all parameters share.
struct SharedState : StateStore {
  Tensor step;  ///< Counts from 1, as a float.
  /// Reads a run-time hyperparameter with the default `initial`. NaN makes it mandatory.
  function_ref<Tensor(StringRef name, double initial)> readHyperparameter;
  int64_t firstStream;

  // For an optimizer that `needsAllData`.
  Tensor loss;
  ArrayRef<ParameterState> parameters;
};

/// Builds a parameter's new value.
using UpdateRule = std::function<Tensor(const ParameterState&)>;

/// An optimizer works in two stages, so that its scalars are computed once, ahead of the gradients.
struct Optimizer {
  StringRef name;
  UpdateRule (*createRule)(const SharedState&);
  bool isAdaptive = false;    ///< It divides by a running measure of the gradient's magnitude.
  bool needsAllData = false;  ///< Each step uses the whole data set.
};

ArrayRef<Optimizer> getOptimizers();
const Optimizer* findOptimizer(StringRef name);

/// MCMC samplers of the posterior.
UpdateRule createSgld(const SharedState&), createSghmc(const SharedState&),
    createHmc(const SharedState&);

class UserGraph;
/// The rule in an ONNX file. The graph must outlive it.
UpdateRule createUserRule(const SharedState&, UserGraph& graph);

}  // namespace onnxc::layer
