// Estimates of a GPU's cycles, and the tile sizes and splits that follow from them.
#pragma once

#include <optional>

#include "codegen/cuda/CudaTarget.h"

namespace onnxc::cuda {

// An H100's figures. Other GPUs have fewer multiprocessors, in much the same proportions.
inline constexpr int64_t smCount = 132;
inline constexpr double l2LatencyCycles = 600;
inline constexpr double smBytesPerCycle = 48;    ///< From L2, while other multiprocessors idle.
inline constexpr double busyBytesPerCycle = 28;  ///< While all of them load.
inline constexpr double launchCycles = 2500;     ///< From one kernel's end to the next's loads.

/// The floats in a 32-byte sector, the minimum that a GPU fetches.
inline constexpr int64_t sectorElements = 8;
/// From this size, storing and reloading a tensor takes a noticeable part of a launch.
inline constexpr int64_t minBandwidthBoundElements = 1 << 18;

struct MatmulShape {
  int64_t batch, rows, columns, depth;

  /// Otherwise it is a reduction like any other.
  bool fillsTiles() const { return std::min({rows, columns, depth}) >= 8; }
};

struct MatmulConfig {
  int64_t tileRows, tileColumns, tileDepth;
  /// The block's warps as a grid. Those along K sum interleaved parts of each tile.
  int64_t warpRows, warpColumns, warpDepth;
  bool usesWarpgroups;
  double cycles;
};

/// The tile's rows and columns do not depend on the architecture, and so neither does the grid.
MatmulConfig chooseMatmulConfig(const MatmulShape& shape, Precision precision,
                                Architecture architecture);

/// A reduction, or a batch of matmuls of `rows` × `columns` results each.
struct ReductionShape {
  int64_t results, length;
  int64_t innerLength;  ///< Of the last axis that it reduces.
  int64_t rows = 1, columns = 1;
  bool isOverRows;  ///< It keeps the last axis in memory, as a bias gradient does.
};

/// The number of equal chunks to split a reduction into. It divides the length.
int64_t countChunks(const ReductionShape& reduction, Precision precision);

}  // namespace onnxc::cuda
