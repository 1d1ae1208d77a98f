// Formats and throws errors.
#include "runtime/host/Error.h"

namespace onnxc::runtime {

void throwError(std::string_view location, fmt::string_view format, fmt::format_args arguments) {
  Error error(fmt::vformat(format, arguments));
  error.location = location;
  throw std::move(error);
}

void requireOk(onnxc_status status) {
  if (status == ONNXC_OK) return;
  Error error(lastError);
  error.status = status;
  throw std::move(error);
}

void print(Writer out, float number) { print(out, fmt::format("{}", number)); }

}  // namespace onnxc::runtime
