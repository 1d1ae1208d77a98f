// Normalizes the encoding and line endings of text files.
#pragma once

#include <filesystem>

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// Removes any byte-order mark, and converts UTF-16. Other text is not copied.
inline Bytes toUtf8(const Bytes& file) try {
  if (file.view().starts_with("\xEF\xBB\xBF")) return file.dropFront(3);
  if (!file.view().starts_with("\xFF\xFE")) return file;
  std::u16string units(file.size() / 2 - 1, 0);
  std::memcpy(units.data(), file.data() + 2, 2 * units.size());
  return Bytes(std::filesystem::path(units).string());
} catch (const std::filesystem::filesystem_error&) {
  fail("the file has a UTF-16 byte-order mark, but is not valid UTF-16; save it as UTF-8");
}

/// Removes up to `maxBytes` from the front of `text`: whole lines if possible, else whole words,
/// else whole characters. Converts line endings to \n.
inline std::string takeTextChunk(std::string_view& text, size_t maxBytes) {
  size_t size = text.size();
  if (size > maxBytes) {
    size = text.substr(0, maxBytes).rfind('\n') + 1;
    if (size == 0) size = text.substr(0, maxBytes).rfind(' ') + 1;
    if (size == 0)
      for (size = maxBytes; size > maxBytes - 3 && (text[size] & 0xC0) == 0x80;) --size;
  }
  std::string chunk;
  for (size_t index = 0; index < size; ++index)
    if (!text.substr(index).starts_with("\r\n")) chunk += text[index] == '\r' ? '\n' : text[index];
  text.remove_prefix(size);
  return chunk;
}

}  // namespace onnxc::runtime
