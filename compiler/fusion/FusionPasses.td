// The passes from `layer` programs to planned kernels that every back end's pipeline uses.

include "mlir/Pass/PassBase.td"

class ModulePass<string name, string text> : Pass<name, "::mlir::ModuleOp"> {
  let summary = text;
}

def LayerRematerialize : ModulePass<"layer-rematerialize",
                                    "Activation checkpointing: recomputes activations to save memory"> {
  let options = [
    Option<"segmentCount", "segments", "int64_t", "2", "The number of segments of the forward pass">
  ];
}

def LayerFuse : ModulePass<"layer-fuse", "Fuses tensor ops into loop nests over buffers"> {
  let dependentDialects = [
    "kernel::KernelDialect", "mlir::arith::ArithDialect", "mlir::math::MathDialect"
  ];
  let options = [
    Option<"minUncachedElements", "min-uncached-elements", "int64_t", "1 << 18", "See TargetInfo">
  ];
}

def KernelInferBounds : ModulePass<"kernel-infer-bounds",
                                   "Bounds each nest by the run-time counts of its valid rows or tokens"> {
  let options = [
    Option<"minPoints", "min-points", "int64_t", "4096", "A smaller nest gets no optional bound">
  ];
}

def KernelPrepack : ModulePass<"kernel-prepack", "Moves work on constant weights into @prepare">;

def KernelPlan : ModulePass<"kernel-plan", "Assigns every buffer an offset in one arena">;

def KernelOutline : ModulePass<"kernel-outline", "Turns nests into launches of shared functions">;
