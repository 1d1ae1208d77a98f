// The processor that code is generated for.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "llvm/TargetParser/Triple.h"

namespace llvm {
class TargetMachine;
}

#include "dialects/Support.h"

namespace onnxc::cpu {

/// The vector registers that tiles are sized for.
struct RegisterFile {
  int64_t lanes = 8;
  int64_t count = 16;
  bool hasDot = false;  ///< AVX512-BF16's dot product.
  bool hasAmx = false;  ///< AMX-BF16's tile registers.
};

struct Target {
  llvm::Triple triple;
  std::string cpu;
  std::vector<std::string> features;  ///< All of them, by LLVM's names.
  RegisterFile registers;

  /// `name` is `native` or one of LLVM's processors. An empty `triple` means this machine's.
  static llvm::Expected<Target> resolve(StringRef name, StringRef triple = "");
  std::unique_ptr<llvm::TargetMachine> createTargetMachine() const;
};

}  // namespace onnxc::cpu
