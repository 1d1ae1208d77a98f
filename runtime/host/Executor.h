// The interface to the device that holds the arena and runs the kernels.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/portable/ModelState.h"

namespace onnxc::runtime {

inline constexpr int maxThreads = 1024;

struct ExecutorOptions {
  int threads = 0;              ///< Including the caller; 0 means one for each available core.
  void* memory = nullptr;       ///< `getRequiredMemoryBytes` at `abi::arenaAlignment`, or null.
  bool poison = false;          ///< Fills scratch memory with NaN before each program.
  int rank = 0, rankCount = 1;  ///< Among the processes that share each batch.
  /// Modulo the number of visible GPUs. By default the calling thread's current one, or GPU 0.
  std::optional<int> gpu;
};

struct DeviceRows {
  uint64_t address;
  int64_t rowBytes;
};
using RowWriter = FunctionRef<void(int64_t row, uint8_t* to)>;

/// Staging and `runProgram` do not wait for the device, so a series of steps runs asynchronously.
class Executor {
 public:
  virtual ~Executor() = default;

  /// See `ModelState`.
  virtual const uint8_t* fetchTensor(const abi::Tensor& tensor) = 0;
  virtual uint8_t* stageTensor(const abi::Tensor& tensor) = 0;
  /// Copies a dataset to a device that has enough free memory, so a batch needs only row indices.
  virtual std::optional<DeviceRows> uploadRows(int64_t rowCount, int64_t rowBytes,
                                               RowWriter write) {
    return std::nullopt;
  }
  /// Stages `rows` of `source`, and pads the batch with copies of the first.
  virtual void stageDeviceRows(const abi::Tensor& tensor, DeviceRows source,
                               std::span<const int64_t> rows) {}

  /// Copies the start of a row-major tensor to host or device memory.
  virtual void copyTensorOut(const abi::Tensor& tensor, void* to, size_t bytes) = 0;
  /// Whether the caller's buffer is in device memory. If so, earlier work on it has finished.
  virtual bool isOnDevice(const void* data, size_t bytes) { return false; }
  /// Copies to or from a buffer for which `isOnDevice` holds.
  virtual void copyMemory(const void* from, void* to, size_t bytes) {}
  /// After a program fails, does nothing until the next `collectMetrics`.
  virtual void runProgram(const abi::Program& program) = 0;
  /// Returns the scratch memory to the operating system until the next program.
  virtual void releaseScratch() {}
  /// Waits for the programs since the last call, and returns their metrics.
  virtual StepMetrics collectMetrics() = 0;
  /// Runs `program`, and returns the seconds that each launch took.
  virtual std::vector<double> timeLaunches(const abi::Program& program) = 0;
  /// Reruns a failed program up to the first launch that stores NaN or infinity; null if none does.
  virtual const abi::Launch* findFirstNonFinite(const abi::Program& program) = 0;
};

/// Matches only the bit patterns that CPU or GPU arithmetic produces. The others occur as halves of
/// integers, or as a mask's -infinity.
inline bool isNonFinite(uint32_t bits) {
  return bits == 0x7F800000 || (bits & 0x7FFFFFFF) == 0x7FC00000 || bits == 0x7FFFFFFF;
}

// The arena of a new executor holds zeros.
std::unique_ptr<Executor> createCpuExecutor(const abi::Model& model,
                                            const ExecutorOptions& options);
extern "C" Executor* onnxc_cuda_executor(const abi::Model& model, const ExecutorOptions& options);

}  // namespace onnxc::runtime
