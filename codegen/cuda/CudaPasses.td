// The passes of the CUDA back end, in the order that they run.

include "mlir/Pass/PassBase.td"

class CudaPass<string name, string text, list<Option> moreOptions = []> : Pass<name, "::mlir::ModuleOp"> {
  let summary = text;
  let options = !listconcat([
    Option<"precision", "precision", "Precision", "Precision::Fp32",
           "What matmuls round their operands to", [{llvm::cl::values(
      clEnumValN(Precision::Fp32, "fp32", ""), clEnumValN(Precision::Tf32, "tf32", ""),
      clEnumValN(Precision::Bf16, "bf16", ""))}]>
  ], moreOptions);
}

def CudaFuseAttention : CudaPass<"cuda-fuse-attention", "Keeps attention's scores out of memory">;

def CudaExpandContractions : CudaPass<"cuda-expand-contractions",
                                      "Writes contractions as reductions of views, with split-K">;

def CudaAssignLayouts : Pass<"cuda-assign-layouts", "::mlir::ModuleOp"> {
  let summary = "Chooses each buffer's layout, for coalesced accesses";
}

def CudaStoreBf16 : Pass<"cuda-store-bf16", "::mlir::ModuleOp"> {
  let summary = "Keeps activations and matmul operands in bfloat16";
}

def CudaScheduleLaunches : CudaPass<"cuda-schedule-launches", "Groups nests into few launches">;

def KernelToCuda : CudaPass<"kernel-to-cuda", "Maps kernels to blocks and threads", [
  Option<"capability", "capability", "int", "90", "The oldest GPU to run on">,
  Option<"isHopperOnly", "hopper-only", "bool", "false", "Whether there are no portable images">
]> {
  let description = [{
    Each group of overlapping launches becomes the launch of one GPU kernel, whose blocks are
    partitioned among the group's nests.
  }];
  let dependentDialects = [
    "mlir::arith::ArithDialect", "mlir::LLVM::LLVMDialect", "mlir::math::MathDialect",
    "mlir::scf::SCFDialect", "mlir::vector::VectorDialect"
  ];
}
