// Identifies an existing file by its first bytes, so that an output does not destroy it.
#pragma once

#include <filesystem>
#include <fstream>

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

enum class FileKind : uint8_t { Other, Model, Checkpoint, Weights, Arrays };

inline const char* describeFileKind(FileKind kind) {
  constexpr const char* descriptions[] = {"a file", "an ONNX model", "a checkpoint",
                                          "trained weights", "a file of arrays"};
  return descriptions[static_cast<int>(kind)];
}

inline std::string getLowercaseExtension(const std::filesystem::path& path) {
  std::string extension = path.extension();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(letter));
  return extension;
}

/// `Other` includes a path that is not a readable regular file.
inline FileKind identifyFile(const std::filesystem::path& path) {
  if (std::error_code ignored; !is_regular_file(path, ignored)) return FileKind::Other;
  if (path.extension() == ".onnxtxt" || path.extension() == ".onnxtext") return FileKind::Model;
  std::string start(1 << 20, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));

  if (start.starts_with("\x93NUMPY") || start.starts_with("PK\3\4")) return FileKind::Arrays;
  if (load<uint32_t>(&start[4]) == 0 && start[8] == '{') {  // A safetensors header.
    std::string header = start.substr(8, load<uint32_t>(start.data()));
    if (header.contains("\"onnxc_checkpoint\":")) return FileKind::Checkpoint;
    return header.contains("\"preparation\":") ? FileKind::Weights : FileKind::Arrays;
  }
  // A ModelProto starts with ir_version, then a field from producer_name to opset_import.
  bool isModel =
      start[0] == '\x08' && std::string_view("\x12\x1A\x22\x28\x32\x3A\x42").contains(start[2]);
  return isModel ? FileKind::Model : FileKind::Other;
}

/// Whether two paths name one file, which need not exist yet.
inline bool isSameFile(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code ignored;
  auto resolve = [&](const auto& path) {
    return weakly_canonical(absolute(path, ignored), ignored);
  };
  return !a.empty() && !b.empty() && !is_other(status(a, ignored)) &&
         (equivalent(a, b, ignored) || resolve(a) == resolve(b));
}

}  // namespace onnxc::runtime
