// Replacements for the few standard library facilities that the portable runtime needs.
//
// This directory is compiled into every library and trainer, and pasted into `--emit cpp`. It is
// C++17 with no heap, exceptions, virtual functions or hosted headers, so that it builds for a
// microcontroller and links into a C program.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "ONNX files and checkpoints are little-endian, so the processor must be too."
#endif

#ifdef __GNUC__
#define ONNXC_C(function) __builtin_##function
#else
#include <math.h>
#include <string.h>
#define ONNXC_C(function) ::function
#endif

namespace onnxc::runtime {

/// The elements in a stack buffer for gathering, converting or reading values.
inline constexpr int64_t blockSize = __STDC_HOSTED__ ? 1024 : 16;

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

/// Unlike `memcpy`, accepts null pointers if `byteCount` is 0.
inline void copyBytes(void* to, const void* from, int64_t byteCount) {
  if (byteCount > 0) ONNXC_C(memcpy)(to, from, static_cast<size_t>(byteCount));
}

/// Loads element `index` of an array with any alignment.
template <typename T>
T load(const void* address, int64_t index = 0) {
  T value;
  ONNXC_C(memcpy)(&value, static_cast<const char*>(address) + index * int64_t{sizeof(T)},
                  sizeof(T));
  return value;
}

template <typename To, typename From>
To bitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

struct StringView {
  constexpr StringView(const char* start, int64_t length) : data(start), size(length) {}
  constexpr StringView(const char* text) : data(text), size(0) {
    while (text[size]) ++size;
  }
  template <typename String, typename = typename String::traits_type>
  StringView(const String& text) : data(text.data()), size(static_cast<int64_t>(text.size())) {}

  const char* begin() const { return data; }
  const char* end() const { return data + size; }

  const char* data;
  int64_t size;
};

/// Returns the rest of `text` after `prefix`, or null if `text` does not start with `prefix`.
inline const char* skipPrefix(const char* text, StringView prefix) {
  for (char c : prefix)
    if (!*text || *text++ != c) return nullptr;
  return text;
}

inline bool isEqual(const char* text, StringView other, StringView otherSuffix = "") {
  const char* rest = skipPrefix(text, other);
  rest = rest ? skipPrefix(rest, otherSuffix) : nullptr;
  return rest && !*rest;
}

template <typename Signature>
class FunctionRef;

/// A non-owning reference to a callable, for use as a parameter type.
template <typename Result, typename... Parameters>
class FunctionRef<Result(Parameters...)> {
 public:
  template <typename Callable>
  FunctionRef(Callable&& callable)  // NOLINT(bugprone-forwarding-reference-overload)
      : context(const_cast<void*>(static_cast<const void*>(&callable))),
        invoke(invokeAs<decltype(&callable)>) {}
  FunctionRef(FunctionRef&) = default;
  FunctionRef(const FunctionRef&) = default;

  Result operator()(Parameters... arguments) const { return invoke(context, arguments...); }

 private:
  template <typename Pointer>
  static Result invokeAs(void* callable, Parameters... arguments) {
    return (*static_cast<Pointer>(callable))(arguments...);
  }

  void* context;
  Result (*invoke)(void*, Parameters...);
};

}  // namespace onnxc::runtime
