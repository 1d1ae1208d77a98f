// Declares the passes of FusionPasses.td.
#pragma once

#include "dialects/Support.h"

namespace onnxc {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "compiler/fusion/FusionPasses.h.inc"

}  // namespace onnxc
