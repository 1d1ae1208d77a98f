// An append-only buffer in a temporary file, for data that may exceed memory.
#include "runtime/formats/TemporaryFileBuffer.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "runtime/host/FileSystem.h"

namespace onnxc::runtime {

TemporaryFileBuffer::TemporaryFileBuffer() : directory(std::filesystem::temp_directory_path()) {
  std::string path = directory + "/onnxc-XXXXXX";
  int descriptor = mkstemp(path.data());
  requireSuccess(descriptor >= 0);
  unlink(path.c_str());
  file.reset(fdopen(descriptor, "w"));
  requireSuccess(file != nullptr);
}

void TemporaryFileBuffer::append(std::string_view bytes) {
  requireSuccess(std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size());
}

Bytes TemporaryFileBuffer::mapContents() {
  requireSuccess(std::fflush(file.get()) == 0);
  return readFile(fmt::format("/proc/self/fd/{}", fileno(file.get())));
}

void TemporaryFileBuffer::requireSuccess(bool succeeded) const {
  if (!succeeded)
    failAt(directory, "cannot write a temporary file: {}; set TMPDIR to another directory",
           std::strerror(errno));
}

}  // namespace onnxc::runtime
