// Sequential output and random-access input, in memory or in a file.
#pragma once

#include "runtime/abi/Abi.h"
#include "runtime/portable/Freestanding.h"

namespace onnxc::runtime {

using Writer = FunctionRef<void(const void* data, int64_t byteCount)>;

/// A `Writer` that stores the first `capacity` bytes and counts all of them.
struct BufferWriter {
  void operator()(const void* data, int64_t byteCount) {
    if (size < capacity)
      copyBytes(static_cast<char*>(buffer) + size, data, min(byteCount, capacity - size));
    size += byteCount;
  }

  void* buffer = nullptr;
  int64_t capacity = 0;
  int64_t size = 0;
};

inline void print(Writer out, StringView text) { out(text.data, text.size); }

inline void print(Writer out, char character) { out(&character, 1); }

template <typename Integer, typename = decltype(Integer{} % 10)>
void print(Writer out, Integer number) {
  auto magnitude = static_cast<uint64_t>(number);
  if (static_cast<Integer>(-1) < 1 && magnitude >> 63) print(out, '-'), magnitude = 0 - magnitude;
  if (magnitude >= 10) print(out, magnitude / 10);
  print(out, static_cast<char>('0' + magnitude % 10));
}

/// Defined by the platform.
void print(Writer out, float number);

inline void print(Writer out, abi::List<int64_t> shape) {
  print(out, '[');
  for (const int64_t& size : shape) {
    if (&size != shape.items) print(out, ", ");
    print(out, size);
  }
  print(out, ']');
}

/// Prints `pattern` up to its first `{}`, and returns the text after that.
inline const char* printUntilField(Writer out, const char* pattern) {
  int64_t length = 0;
  while (!skipPrefix(pattern + length, "{}")) ++length;
  out(pattern, length);
  return pattern + length + 2;
}

/// `pattern` has one `{}` for each of `values`.
template <typename... Values>
void printFormatted(Writer out, const char* pattern, const Values&... values) {
  ((pattern = printUntilField(out, pattern), print(out, values)), ...);
  print(out, pattern);
}

struct HexDigits {
  explicit HexDigits(uint32_t value) {
    for (int i = 0; i < 8; ++i) text[i] = "0123456789abcdef"[value >> (28 - 4 * i) & 15];
  }
  char text[9] = "";
};

struct ByteRange {
  int64_t getSize() const { return end - begin; }

  int64_t begin = 0, end = 0;
};

/// The contents of a file. Callers must keep every range within `size`.
struct Reader {
  /// Returns the address of the bytes, which it copies to `buffer` unless they are in memory.
  const uint8_t* read(int64_t offset, int64_t byteCount, void* buffer) const {
    if (!readFromFile) return static_cast<const uint8_t*>(memory) + offset;
    (*readFromFile)(offset, byteCount, buffer);
    return static_cast<const uint8_t*>(buffer);
  }

  template <typename T = uint8_t>
  T readValue(int64_t offset) const {
    T buffer{};
    return load<T>(read(offset, sizeof buffer, &buffer));
  }

  void copyRange(ByteRange range, Writer out) const {
    uint8_t buffer[blockSize];
    int64_t step = readFromFile ? blockSize : range.getSize();
    for (int64_t offset = range.begin; offset < range.end; offset += step) {
      int64_t byteCount = min(step, range.end - offset);
      out(read(offset, byteCount, buffer), byteCount);
    }
  }

  /// Whether the bytes at `offset` equal those at `expected`.
  bool hasBytes(int64_t offset, const void* expected, int64_t byteCount) const {
    const auto* next = static_cast<const uint8_t*>(expected);
    uint8_t difference = 0;
    copyRange({offset, offset + byteCount}, [&](const void* data, int64_t count) {
      for (int64_t i = 0; i < count; ++i) difference |= load<uint8_t>(data, i) ^ next[i];
      next += count;
    });
    return difference == 0;
  }

  const void* memory;
  int64_t size;
  const FunctionRef<void(int64_t offset, int64_t byteCount, void* to)>* readFromFile = nullptr;
};

}  // namespace onnxc::runtime
