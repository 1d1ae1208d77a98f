// Collects the inputs and scalars of several runs in pinned memory, to upload them in one copy.
#pragma once

#include <array>
#include <map>
#include <span>

#include "runtime/abi/CudaAbi.h"
#include "runtime/cuda/CudaDriver.h"
#include "runtime/host/Executor.h"

namespace onnxc::runtime {

bool changesEachRun(const abi::Tensor& tensor);

/// A staging buffer has a table of `Copy`s for each run and one that follows the last, and then
/// the values and row indices that those read. A table has one entry for each tensor.
class Staging {
 public:
  static constexpr int64_t maxRuns = 16;

  /// With `poison`, each table also fills the scratch memory with NaN.
  Staging(const abi::Model& model, bool poison);

  int64_t getBufferBytes() const { return contentsOffset + maxRunBytes + batchingBytes; }
  /// `deviceBuffer` has `getBufferBytes()`.
  void attachBuffers(const CudaContext& context, CUdeviceptr arena, CUdeviceptr deviceBuffer);

  bool isStaged(const abi::Tensor& tensor) const { return getEntry(tensor).rowCount > 0; }
  bool isEmpty() const { return contentsEnd == contentsOffset; }
  /// As the methods of `Executor`, for a tensor that is not staged yet.
  uint8_t* stageValue(const abi::Tensor& tensor);
  void stageRows(const abi::Tensor& tensor, DeviceRows deviceRows, std::span<const int64_t> rows);

  /// Starts the next table. Returns whether the buffer has capacity for another run.
  bool finishRun();
  /// Queues the copy to the device, and starts the next buffer.
  void uploadBuffer(CUstream stream);

  /// The parameters that describe the copy table of run `runIndex`.
  abi::cuda::ServiceParameters getServiceParameters(int64_t runIndex) const;

 private:
  /// Runs share a buffer until their values take this much.
  static constexpr int64_t batchingBytes = 1 << 20;

  struct HostBuffer {
    std::shared_ptr<uint8_t> memory;
    std::shared_ptr<CUevent_st> uploaded;
  };

  abi::cuda::Copy* getTable() const;
  abi::cuda::Copy& getEntry(const abi::Tensor& tensor) const;
  void clearTable();
  /// Returns the offset of the bytes in the buffer.
  int64_t reserveBytes(int64_t bytes);

  const abi::Model& model;
  bool poison;
  std::map<const abi::Tensor*, int64_t> entryIndices;
  int64_t arrayCount = 0, entryCount = 0, blocksPerArray = 1;
  int64_t poisonOffset = 0, contentsOffset = 0, maxRunBytes = 0;

  CUdeviceptr arena = 0, deviceBuffer = 0;
  std::array<HostBuffer, 4> ring;
  size_t ringIndex = 0;
  int64_t runCount = 0, contentsEnd = 0;
};

}  // namespace onnxc::runtime
