// The functions of a C++ source: one for each kernel, and one for each program that calls them.
#pragma once

#include "dialects/layer/Module.h"

namespace onnxc::cpp {

std::string emitFunctions(ModuleOp module, int64_t lanes);

/// The name of the function that runs `program`.
std::string getProgramName(func::FuncOp program);

}  // namespace onnxc::cpp
