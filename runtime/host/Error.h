// The one exception that the hosted runtime throws.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>

#include "runtime/portable/Status.h"

namespace onnxc::runtime {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
  std::string location;            ///< A file, or a file and a line; empty if no file is involved.
  onnxc_status status = ONNXC_OK;  ///< Set only if the error came from the portable runtime.
};

[[noreturn]] void throwError(std::string_view location, fmt::string_view format,
                             fmt::format_args arguments);

template <typename... Args>
[[noreturn]] void failAt(std::string_view location, fmt::format_string<Args...> format,
                         Args&&... arguments) {
  throwError(location, format.get(), fmt::make_format_args(arguments...));
}

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... arguments) {
  throwError({}, format.get(), fmt::make_format_args(arguments...));
}

/// Throws the portable runtime's `lastError` unless `status` is `ONNXC_OK`.
void requireOk(onnxc_status status);

/// Runs `action`, and gives `location` to any error that has none.
auto withErrorLocation(std::string_view location, auto action) try {
  return action();
} catch (Error& error) {
  if (error.location.empty()) error.location = location;
  throw;
}

}  // namespace onnxc::runtime
