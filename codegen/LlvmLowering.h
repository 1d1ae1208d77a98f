// The lowering that all targets share: from MLIR's loops and vectors to LLVM IR and machine code.
#pragma once

#include "llvm/Support/CodeGen.h"

namespace llvm {
class LLVMContext;
class Module;
class TargetMachine;
}  // namespace llvm

#include "dialects/Support.h"

namespace onnxc {

/// Loads the dialects that `translateToLlvm` needs. Call it before starting threads.
void loadLlvmDialects(MLIRContext& context);

/// Null on failure, which has then been reported.
std::unique_ptr<llvm::Module> translateToLlvm(ModuleOp module, llvm::LLVMContext& context,
                                              const llvm::TargetMachine& machine);

/// A short pipeline, since the kernels are already tiled, unrolled and vectorized. `extraPasses`
/// run before LICM.
void optimizeModule(llvm::Module& module, llvm::TargetMachine& machine, StringRef extraPasses = "");

SmallString<0> printModule(const llvm::Module& module);
SmallString<0> emitCode(llvm::Module& module, llvm::TargetMachine& machine,
                        llvm::CodeGenFileType type);

}  // namespace onnxc
