// The interface for summing floats over all ranks, in host or GPU memory.
#pragma once

#include <span>

namespace onnxc::runtime {

/// Every rank makes the same calls in the same order. `stream` is a GPU's, or null.
class AllReducer {
 public:
  virtual ~AllReducer() = default;

  /// Later work on the host, or on `stream`, sees `result`.
  virtual void allReduce(std::span<const float> values, float* result, void* stream) = 0;

  /// Starts an asynchronous in-place sum. `values` must not be accessed until `waitForRequests`.
  virtual void startAllReduce(std::span<float> values, void* stream) = 0;
  /// Lets the asynchronous sums make progress.
  virtual void pollRequests() {}
  virtual void waitForRequests(void* stream) = 0;
};

}  // namespace onnxc::runtime
