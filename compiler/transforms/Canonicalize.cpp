// `layer-canonicalize`: applies the dialect's simplifications and common subexpression elimination.
#include "compiler/transforms/Canonicalize.h"

#include "compiler/Passes.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERCANONICALIZE
#include "compiler/Passes.h.inc"

namespace {

struct CanonicalizePass : impl::LayerCanonicalizeBase<CanonicalizePass> {
  void runOnOperation() override {
    layer::rewriteOps(getOperation(), layer::simplify);
    IRRewriter rewriter(&getContext());
    eliminateCommonSubExpressions(rewriter, getAnalysis<DominanceInfo>(), getOperation());
  }
};

}  // namespace

void layer::rewriteOps(ModuleOp module, function_ref<Tensor(Builder&, Operation*)> rewrite) {
  eraseDeadOps(module);
  for (func::FuncOp program : module.getOps<func::FuncOp>())
    for (Operation& op : program.front()) {
      if (op.getNumResults() != 1 || isa<ConstantOp>(op)) continue;
      OpBuilder ops(&op);
      Builder builder(ops, op.getLoc());
      if (Tensor result = rewrite(builder, &op)) op.getResult(0).replaceAllUsesWith(result);
    }
  eraseDeadOps(module);
}

}  // namespace onnxc
