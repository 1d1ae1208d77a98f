// Reads whole files, and replaces them atomically.
#pragma once

#include <string>
#include <string_view>

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// Maps a regular file, so it may be larger than memory; reads a pipe to its end.
Bytes readFile(const std::string& path);

/// Replaces `path` atomically and durably. A device or a pipe is written directly.
void writeBytesToFile(const std::string& path, std::string_view contents);

/// The same, for contents that `produce` streams. If `produce` throws, nothing is replaced.
void writeFile(const std::string& path, FunctionRef<void(Writer)> produce);

/// Whether `path` is a device or a pipe. Fails for a directory.
bool isStream(const std::string& path);

/// The canonical absolute path, or `path` if no such file exists.
std::string resolveSymlinks(const std::string& path);

/// Fails now if `writeFile` would fail to write `bytes`, so that no training is wasted.
void requireWritable(const std::string& path, int64_t bytes = 1);

}  // namespace onnxc::runtime
