// `layer-differentiate`: makes the training programs write the gradient of each parameter.
#include "compiler/Passes.h"
#include "compiler/autodiff/ReverseMode.h"
#include "compiler/training/GlobalTable.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERDIFFERENTIATE
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

struct DifferentiatePass : impl::LayerDifferentiateBase<DifferentiatePass> {
  using LayerDifferentiateBase::LayerDifferentiateBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    GlobalTable globals(module);
    DenseSet<GlobalOp> reached;
    auto declareGradient = [&](GlobalOp global) {
      return globals.declareLike("gradient", global, Role::Gradient);
    };
    auto isDifferentiatedInput = [&](GlobalOp global) {
      return inputs && global.getRole() == Role::Input && isFloat(global);
    };
    for (func::FuncOp program : module.getOps<func::FuncOp>()) {
      bool isStep = hasProgramKind(program, ProgramKind::Step);
      if (!isStep && !hasProgramKind(program, ProgramKind::Gradients)) continue;
      SmallVector<Value> variables;
      for (ReadOp read : program.getOps<ReadOp>())
        if (GlobalOp global = globals.getAccessed(read);
            global.getRole() == Role::Parameter || (!isStep && isDifferentiatedInput(global)))
          variables.push_back(read);

      Appender end(program.front(), "loss");
      Tensor loss = end.builder.wrap(findWrite(program.front(), "loss").getValue());
      differentiate(loss, variables, [&](Value read, Tensor gradient) {
        GlobalOp variable = globals.getAccessed(read.getDefiningOp());
        reached.insert(variable);
        end.builder.write(declareGradient(variable), gradient);
      });
      if (reached.empty()) {
        reportNoGradient(program.front(), variables);
        return signalPassFailure();
      }
    }
    for (GlobalOp global : to_vector(module.getOps<GlobalOp>())) {
      if (isDifferentiatedInput(global))
        declareGradient(global);  // It stays zero if the loss ignores the input.
      // As in PyTorch, a parameter that gets no gradient does not decay either.
      if (global.getRole() == Role::Parameter && !reached.contains(global))
        global.setRole(Role::Frozen);
    }
  }

  void reportNoGradient(Block& program, ArrayRef<Value> parameters) {
    DenseMap<Value, bool> active = findActiveValues(program, parameters);
    for (Operation& op : llvm::reverse(program))
      if (op.getNumResults() == 1 && !active.contains(op.getResult(0)) &&
          !isa<ExtentOp, RandomOp>(op) &&
          any_of(op.getOperands(), [&](Value x) { return active.contains(x); })) {
        emitError(op.getLoc(),
                  "no gradient passes through this node, and every path from a parameter to the "
                  "loss includes such a node");
        return;
      }
    emitError(getOperation().getLoc(),
              "nothing is left to train: the loss depends on no parameter. `onnxc inspect` gives "
              "each tensor's role; see also --train, --param and --loss none");
  }
};

}  // namespace
}  // namespace onnxc
