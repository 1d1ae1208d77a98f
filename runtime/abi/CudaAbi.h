// The data that the CUDA runtime and the generated device code share.
#pragma once

#include <cstdint>

namespace onnxc::abi::cuda {

/// The block size of every kernel. A launch has one block for each task, and its parameters are
/// the arena's address and then its offsets.
inline constexpr int64_t blockThreads = 256;

/// The compute capability of `GpuKernel::hopper`. Kernels compiled for it or a later one wait for
/// their predecessor explicitly, which allows programmatic dependent launch.
inline constexpr int64_t hopperCapability = 90;

/// The first bytes of the arena. While `errorCode` is set, kernels do not store to globals.
struct Header {
  int64_t errorCode;
  int64_t runCount;
  double weightedLoss, weight, correctCount, labelCount;
};

/// Copies row rowIndices[r] of `from`, or row 0 if `rowIndices` is null, to row r of `to`. All
/// three are device addresses. A row has `rowUnits` aligned units of 1, 4 or 16 bytes.
struct Copy {
  uint64_t to, from, rowIndices;
  int64_t rowCount, rowUnits, unitBytes;
};

/// Runs between programs: adds the previous program's metrics to the header, and copies the next
/// program's batch into the arena. It has `arrayCount * blocksPerArray + 1` blocks.
inline constexpr const char* serviceKernel = "onnxc_service";

/// The parameters of `serviceKernel`, in order.
struct ServiceParameters {
  uint64_t arena;
  uint64_t copies;  ///< The address of the arrays' `Copy`s, then the scalars' (one thread each).
  int64_t arrayCount, blocksPerArray, scalarCount;
  int64_t hasMetrics;                                             ///< Whether a program has run.
  int64_t errorCode, loss, lossWeight, correctCount, labelCount;  ///< Offsets in the arena.
};

}  // namespace onnxc::abi::cuda
