// Emits a model as one self-contained C++ file.
#pragma once

#include "dialects/Support.h"

namespace onnxc::cpp {

/// `module` has been through `kernel-to-cpu`, which has left its transcendental functions whole.
/// The source includes `<name>.h`, and defines `<name>_model` and the C API.
llvm::Expected<std::string> emitSource(ModuleOp module, StringRef modelFile,
                                       const std::string& name, int64_t lanes);

}  // namespace onnxc::cpp
