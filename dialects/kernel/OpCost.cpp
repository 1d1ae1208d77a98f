// Lists the expensive elementwise functions of the `layer` and `kernel` dialects.
#include "dialects/kernel/OpCost.h"

#include "dialects/kernel/Kernel.h"

namespace onnxc::kernel {

FunctionClass classifyFunction(Operation* op) {
  using enum layer::Map;
  auto map = dyn_cast<layer::MapOp>(op);
  auto isMap = [&](std::initializer_list<layer::Map> kinds) {
    return map && is_contained(kinds, map.getKind());
  };
  if (isMap({Exp, Tanh, Sigmoid, Erf}) || isa<math::ExpOp, math::TanhOp, math::ErfOp>(op))
    return FunctionClass::Exponential;
  if (isMap({Expm1, Log, Log1p, Sin, Cos}) ||
      isa<math::ExpM1Op, math::LogOp, math::Log1pOp, math::SinOp, math::CosOp>(op))
    return FunctionClass::Transcendental;
  if (isMap({Div, Rem, Sqrt, Hash}) || isa<arith::DivFOp, math::SqrtOp>(op))
    return FunctionClass::Division;
  return FunctionClass::Simple;
}

double estimateCycles(Operation* op) {
  constexpr double divisionCycles = 4, simpleCycles = 0.5;  // Two vector ports.
  if (isa<LoadOp, StoreOp, BoundOp, ReduceOp, arith::ConstantOp>(op)) return 0;
  if (isTranscendental(op)) return transcendentalCycles;
  return classifyFunction(op) == FunctionClass::Division ? divisionCycles : simpleCycles;
}

}  // namespace onnxc::kernel
