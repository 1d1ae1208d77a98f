// Declares the passes of CpuPasses.td.
#pragma once

#include "codegen/Backend.h"

namespace onnxc::cpu {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "codegen/cpu/CpuPasses.h.inc"

}  // namespace onnxc::cpu
