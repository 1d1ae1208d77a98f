// Differential testing: compiled code against the float64 evaluator.
#pragma once

#include "codegen/Backend.h"

namespace onnxc::test {

/// Operands keep 10 and 7 bits of their mantissas, and several matmuls may follow one another.
inline double getTolerance(Precision precision) {
  return precision == Precision::Fp32 ? 1e-4 : precision == Precision::Tf32 ? 0x1p-7 : 0x1p-4;
}

/// Compiles and runs `@predict`, all of whose globals must have initial values, and consumes the
/// module. `tolerance` is relative to each tensor's largest magnitude, or to 1 if that is smaller.
/// Returns a description of the first mismatch, or an empty string.
std::string findMismatch(ModuleOp module, const Backend& backend, double tolerance,
                         int threadCount);

}  // namespace onnxc::test
