// Runs AMX's instructions on a processor without them, by trapping and decoding each one.
#pragma once

#include "codegen/cpu/CpuTarget.h"

namespace onnxc::test {

/// Installs the emulator in this process, unless its processor has AMX. Returns this processor with
/// AMX added, and with the registers of AVX-512, which LLVM splits.
cpu::Target enableAmx();

/// Whether the runtime's requests for the permission to use AMX fail from now on.
void setAmxPermissionDenied(bool isDenied);

/// How many tdpbf16ps were emulated. Null on a processor that has AMX.
std::optional<int64_t> countEmulatedAmxMultiplies();

}  // namespace onnxc::test
