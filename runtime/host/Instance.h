// A model's state on an executor, with arrays and exceptions.
#pragma once

#include "runtime/host/Executor.h"
#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {

class Instance : public ModelState {
 public:
  /// Selects a variant of the model, and gives every tensor its initial value.
  Instance(const abi::Model& firstVariant, const ExecutorOptions& options);

  /// Returns the row-major value in its storage type.
  Array getTensor(const abi::Tensor& tensor);
  /// Converts from any type. `value` must have the tensor's shape.
  void setTensor(const abi::Tensor& tensor, const Array& value);

  /// Exchanges each weight with its result tensor: its average, or a sampler's last accepted value.
  void swapResults();
  auto withResults(auto action) {
    swapResults();
    try {
      auto result = action();
      swapResults();
      return result;
    } catch (const Error&) {
      swapResults();
      throw;
    }
  }

  /// The rows in a batch, including those of the other ranks.
  int64_t getBatchSize() const {
    return rankCount > 1 ? model.globalBatch : getBatchRowCount(model);
  }

  /// As `collectMetrics`, but throws if a program failed.
  StepMetrics finishPrograms();

  int rank, rankCount;
  const std::unique_ptr<Executor> executor;
};

}  // namespace onnxc::runtime
