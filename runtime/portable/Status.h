// Error reporting without exceptions: a status code, and a message for the calling thread.
#pragma once

#include "runtime/api/onnxc.h"
#include "runtime/portable/Streams.h"

/// Returns from the enclosing function unless `call` gives `ONNXC_OK`.
#define ONNXC_TRY(call)                            \
  do {                                             \
    onnxc_status callStatus = (call);              \
    if (callStatus != ONNXC_OK) return callStatus; \
  } while (false)

namespace onnxc::runtime {

#if __STDC_HOSTED__
inline thread_local char lastError[1024];
#else
inline char lastError[256];
#endif

/// Sets `lastError`, and returns `status`. Any of `values` may be `lastError` itself.
template <typename... Values>
onnxc_status setError(onnxc_status status, const char* pattern, const Values&... values) {
  char message[sizeof lastError] = "";
  printFormatted(BufferWriter{message, sizeof message - 1}, pattern, values...);
  copyBytes(lastError, message, sizeof message);
  return status;
}

}  // namespace onnxc::runtime
