// The passes of the CPU back end, in the order that they run.

include "mlir/Pass/PassBase.td"

class CpuPass<string name, string text, list<Option> moreOptions = []> : Pass<name, "::mlir::ModuleOp"> {
  let summary = text;
  let options = !listconcat(
      [Option<"lanes", "lanes", "int64_t", "8", "Floats in a vector register">], moreOptions);
}

defvar panelWidth = Option<"panelWidth", "panel-width", "int64_t", "16", "Columns in a matmul's tile">;
defvar usesBf16 = Option<"usesBf16", "bf16", "bool", "false", "Whether operands are rounded to bfloat16">;

def CpuExpandContractions : CpuPass<"cpu-expand-contractions",
    "Writes contractions as reductions of views, with cache blocking, split-K and Winograd",
    [panelWidth, usesBf16]>;

def CpuAssignLayouts : CpuPass<"cpu-assign-layouts",
    "Chooses each buffer's layout, and repacks operands that need another", [panelWidth, usesBf16]>;

def CpuPackBf16 : CpuPass<"cpu-pack-bf16",
    "Stores activations in bfloat16, and gives matmuls operands whose K elements lie in pairs", [panelWidth]> {
  let dependentDialects = ["mlir::arith::ArithDialect"];
}

def CpuTileBatch : CpuPass<"cpu-tile-batch", "Runs nests depth first, one slice of the batch at a time">;

def CpuPairBf16 : Pass<"cpu-pair-bf16", "::mlir::ModuleOp"> {
  let summary = "Accesses pairs of bfloat16 in planned buffers as words, and multiplies them with `kernel.dot`";
  let dependentDialects = ["mlir::arith::ArithDialect"];
}

def KernelToCpu : CpuPass<"kernel-to-cpu", "Tiles and vectorizes kernels, and partitions them into tasks", [
  Option<"registerCount", "registers", "int64_t", "16", "The number of vector registers">,
  Option<"hasDot", "dot", "bool", "false", "Whether one instruction multiplies pairs of bfloat16">,
  Option<"hasAmx", "amx", "bool", "false", "Whether AMX multiplies tiles of bfloat16">,
  Option<"keepsCalls", "keeps-calls", "bool", "false",
         "Whether transcendental functions stay calls, as C++ source needs">
]> {
  let description = [{
    Each kernel function gets the signature of `abi::Kernel`, and its launches the number of tasks.
  }];
  let dependentDialects = [
    "mlir::arith::ArithDialect", "mlir::LLVM::LLVMDialect", "mlir::math::MathDialect",
    "mlir::scf::SCFDialect", "mlir::vector::VectorDialect"
  ];
}
