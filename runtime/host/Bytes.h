// Shared, immutable bytes: a mapped file, a decompressed buffer, or a slice of either.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/host/Error.h"

namespace onnxc::runtime {

/// Appends numbers in little-endian order.
void appendBytes(std::string& to, auto... numbers) {
  (to.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
}

/// The bytes of a contiguous range.
std::string_view viewAsBytes(const auto& values) {
  return {reinterpret_cast<const char*>(std::data(values)), std::span(values).size_bytes()};
}

/// Returns all that `produce` writes.
inline std::string writeToString(FunctionRef<void(Writer)> produce, size_t expectedSize = 0) {
  std::string result;
  result.reserve(expectedSize);
  produce([&](const void* data, int64_t byteCount) {
    result.append(static_cast<const char*>(data), byteCount);
  });
  return result;
}

class Bytes {
 public:
  Bytes() = default;
  /// Without an owner, the caller keeps `view` alive.
  explicit Bytes(std::string_view view, std::shared_ptr<const void> owner = {})
      : bytes(view), owner(std::move(owner)) {}
  explicit Bytes(std::string&& buffer) {
    auto shared = std::make_shared<std::string>(std::move(buffer));
    bytes = *shared;
    owner = std::move(shared);
  }

  std::string_view view() const { return bytes; }
  const char* data() const { return bytes.data(); }
  size_t size() const { return bytes.size(); }
  operator Reader() const { return {data(), std::ssize(bytes)}; }

  Bytes slice(size_t offset, size_t length) const {
    requireRange(offset, length);
    return Bytes(bytes.substr(offset, length), owner);
  }
  Bytes slice(ByteRange range) const { return slice(range.begin, range.getSize()); }
  Bytes dropFront(size_t length) const { return slice(length, size() - std::min(length, size())); }

  template <typename T>
  T read(size_t offset) const {
    requireRange(offset, sizeof(T));
    return load<T>(data() + offset);
  }

 private:
  void requireRange(size_t offset, size_t length) const {
    if (offset > size() || length > size() - offset)
      fail("the file is truncated or corrupt: {} bytes at offset {} exceed a section of {}", length,
           offset, size());
  }

  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

}  // namespace onnxc::runtime
