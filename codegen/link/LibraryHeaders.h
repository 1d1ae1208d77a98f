// Writes a library's C header and its typed C++ header.
#pragma once

#include "dialects/Support.h"

namespace onnxc {

/// For `output` DIRECTORY/libNAME.a or DIRECTORY/NAME.cpp, calls `writeCode`, and then writes
/// DIRECTORY/NAME.h and DIRECTORY/NAME.hpp, which describe the `kernel.global`s in `module`.
llvm::Error writeLibrary(ModuleOp module, StringRef output,
                         function_ref<llvm::Error(const std::string& name)> writeCode);

}  // namespace onnxc
