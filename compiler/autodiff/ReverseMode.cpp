// One reverse traversal of a block, which sums each value's gradient and propagates it.
#include "compiler/autodiff/ReverseMode.h"

#include "compiler/autodiff/ActivationMatcher.h"
#include "compiler/autodiff/GradientRewrites.h"
#include "dialects/layer/Module.h"

namespace onnxc::layer {
namespace {

Location getGradientLocation(Location forward) {
  auto node = dyn_cast<NameLoc>(forward);
  if (!node) return forward;
  return getBackwardLocation(forward.getContext(), node.getName().strref() + " (gradient)");
}

class Backpropagation {
 public:
  Backpropagation(Builder& builder, Block& block, ArrayRef<Value> variables,
                  GradientCallback onGradient)
      : builder(builder),
        variables(llvm::from_range, variables),
        onGradient(onGradient),
        active(findActiveValues(block, variables)),
        activations(findActivations(block)) {}

  /// Propagates the gradient of the sum of `y` through `ops`, and returns what reaches each value.
  DenseMap<Value, Addends> propagate(ArrayRef<Operation*> ops, Tensor y, bool isInActivation) {
    DenseMap<Value, Addends> gradients;
    if (active.contains(y)) gradients[y].push_back(fullLike(y, 1));
    for (Operation* op : llvm::reverse(ops)) {
      if (op->getNumResults() != 1 || !gradients.contains(op->getResult(0))) continue;
      Value result = op->getResult(0);
      if (!isInActivation) builder.loc = getGradientLocation(op->getLoc());
      Tensor dy = sumGradients(gradients[result], active[result]);
      if (variables.contains(result)) onGradient(result, dy);
      if (const Activation* activation = isInActivation ? nullptr : findActivation(result)) {
        if (Tensor derivative = buildDerivative(*activation))
          gradients[activation->input].push_back(dy * materialize(derivative));
        continue;
      }
      // A weight's gradient comes last, so that its update can follow and overwrite it in place.
      for (bool isWeight : {false, true})
        for (OpOperand& operand : op->getOpOperands()) {
          auto found = active.find(operand.get());
          if (found == active.end() || found->second != isWeight || !isDifferentiable(operand))
            continue;
          Tensor dx = rewriteViewGradient(op, dy);
          if (!dx) dx = applyGradientRule(operand, dy);
          if (dx) gradients[operand.get()].push_back(dx);
        }
    }
    return gradients;
  }

 private:
  /// The activation that computes `result`, unless a gradient is requested inside it.
  const Activation* findActivation(Value result) const {
    auto found = activations.find(result);
    auto isVariable = [&](Operation* op) { return variables.contains(op->getResult(0)); };
    if (found == activations.end() || any_of(found->second.ops, isVariable)) return nullptr;
    return &found->second;
  }

  /// Builds the derivative in the forward pass, where the activation's intermediate values are in
  /// registers. It is then the only value that is saved for the backward pass.
  Tensor buildDerivative(const Activation& activation) {
    OpBuilder::InsertionGuard guard(builder.ops);
    builder.ops.setInsertionPointAfter(activation.ops.back());
    Tensor y = builder.wrap(activation.ops.back()->getResult(0));
    Addends addends = propagate(activation.ops, y, /*isInActivation=*/true)[activation.input];
    return addends.empty() ? Tensor() : sumGradients(addends, /*isWeight=*/false);
  }

  Builder& builder;
  DenseSet<Value> variables;
  GradientCallback onGradient;
  DenseMap<Value, bool> active;
  DenseMap<Value, Activation> activations;
};

}  // namespace

DenseMap<Value, bool> findActiveValues(Block& block, ArrayRef<Value> variables) {
  DenseMap<Value, bool> active;
  for (Value variable : variables) active[variable] = true;
  auto isVariableView = [&](Operation& op) {
    return isa<ReshapeOp, TransposeOp, SliceOp, ConcatOp>(op) &&
           all_of(op.getOperands(), [&](Value x) { return active.lookup(x); });
  };
  for (Operation& op : block)
    for (OpOperand& operand : op.getOpOperands())
      if (active.contains(operand.get()) && isDifferentiable(operand))
        active.try_emplace(op.getResult(0), isVariableView(op));
  return active;
}

void differentiate(Tensor y, ArrayRef<Value> variables, GradientCallback onGradient) {
  Block& block = *y.value().getParentBlock();
  Backpropagation(y.builder(), block, variables, onGradient)
      .propagate(to_vector(make_pointer_range(block)), y, /*isInActivation=*/false);
}

}  // namespace onnxc::layer
