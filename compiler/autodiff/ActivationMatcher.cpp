// Follows each matmul's result through the elementwise ops that have no other tensor input.
#include "compiler/autodiff/ActivationMatcher.h"

#include "dialects/kernel/OpCost.h"
#include "mlir/IR/Matchers.h"

namespace onnxc::layer {
namespace {

Value skipBias(Value x) {
  auto isBiasOrView = [](Operation* op) {
    auto map = dyn_cast<MapOp>(op);
    return map ? map.getKind() == Map::Add : isa<ReshapeOp>(op);
  };
  while (x.hasOneUse() && isBiasOrView(*x.user_begin())) x = x.user_begin()->getResult(0);
  return x;
}

/// `x`, and every value that is computed elementwise from only `x` and splat constants.
SetVector<Value> collectElementwiseUsers(Value x) {
  SetVector<Value> values;
  values.insert(x);
  auto isKnown = [&](Value operand) {
    SplatElementsAttr number;
    return values.contains(operand) || matchPattern(operand, m_Constant(&number));
  };
  for (size_t next = 0; next < values.size(); ++next)
    for (Operation* user : values[next].getUsers())
      if (isa<MapOp, DetachOp>(user) && all_of(user->getOperands(), isKnown))
        values.insert(user->getResult(0));
  return values;
}

}  // namespace

DenseMap<Value, Activation> findActivations(Block& block) {
  DenseMap<Value, Activation> activations;
  for (MatMulOp matmulOp : block.getOps<MatMulOp>()) {
    Value x = skipBias(matmulOp);
    SetVector<Value> values = collectElementwiseUsers(x);
    auto ops = map_to_vector(drop_begin(values), [](Value value) { return value.getDefiningOp(); });
    auto hasOnlyInternalUses = [&](Value value) {
      return all_of(value.getUsers(), [&](Operation* op) { return is_contained(ops, op); });
    };
    auto isExponential = [](Operation* op) {
      return kernel::classifyFunction(op) == kernel::FunctionClass::Exponential;
    };
    // The gradient of a lone tanh or sigmoid needs only its result, which is stored anyway.
    if (!x.hasOneUse() && any_of(ops, isExponential) &&
        all_of(llvm::drop_end(values), hasOnlyInternalUses))
      activations[values.back()] = {x, ops};
  }
  return activations;
}

}  // namespace onnxc::layer
