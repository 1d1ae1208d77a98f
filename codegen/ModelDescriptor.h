// Emits a planned module's descriptor into an LLVM module.
#pragma once

namespace llvm {
class Module;
}

#include "dialects/Support.h"

namespace onnxc {

/// The symbol that objcopy defines for the start of a file named "model".
inline constexpr StringLiteral modelFileSymbol = "_binary_model_start";

/// Defines `onnxc_model`, an `abi::Model` that refers to `modelFile` and the kernels by
/// name.
void emitDescriptor(ModuleOp module, StringRef modelFile, llvm::Module& output);

}  // namespace onnxc
