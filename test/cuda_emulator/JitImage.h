// Compiles the kernels of an image, which is the LLVM IR that would have become PTX, for the host.
#pragma once

#include <memory>

#include "test/cuda_emulator/Block.h"

namespace onnxc::emulator {

class Image {
 public:
  /// Null if the text is not LLVM IR.
  static std::unique_ptr<Image> parse(const char* text);
  virtual ~Image() = default;

  /// Null if there is no such kernel.
  virtual const HostKernel* find(const std::string& name) = 0;
};

}  // namespace onnxc::emulator
