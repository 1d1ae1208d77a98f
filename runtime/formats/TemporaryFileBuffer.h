// An append-only buffer in a temporary file, for data that may exceed memory.
#pragma once

#include <cstdio>

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// The file is unlinked as soon as it is created, so no exit leaves it behind.
class TemporaryFileBuffer {
 public:
  TemporaryFileBuffer();

  void append(std::string_view bytes);
  Bytes mapContents();

 private:
  void requireSuccess(bool succeeded) const;

  std::string directory;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file{nullptr, std::fclose};
};

}  // namespace onnxc::runtime
