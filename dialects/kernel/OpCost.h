// Classifies elementwise functions by cost, for every pass that weighs recomputing against storing.
#pragma once

#include "dialects/Support.h"

namespace onnxc::kernel {

/// In order of increasing cost, up to `Transcendental`.
enum class FunctionClass : uint8_t {
  Simple,
  Division,  ///< Square roots too: one instruction with a long latency.
  Transcendental,
  Exponential,  ///< The transcendentals that GELU and SiLU use: exp, tanh, sigmoid and erf.
};

/// Of a `layer.map`, or of a scalar op in a nest. Any other op is `Simple`.
FunctionClass classifyFunction(Operation* op);

inline bool isTranscendental(Operation* op) {
  return classifyFunction(op) >= FunctionClass::Transcendental;
}

/// A range reduction and a polynomial, on one vector.
inline constexpr double transcendentalCycles = 12;

/// The approximate cycles that an op in a nest takes on one vector; 0 for memory accesses.
double estimateCycles(Operation* op);

}  // namespace onnxc::kernel
