// The instruction families with which a block multiplies two tiles in shared memory.
#pragma once

#include "codegen/cuda/CudaCostModel.h"
#include "codegen/cuda/SharedTile.h"

namespace onnxc::cuda {

class TileMatmul {
 public:
  /// `rows` lies at the start of a stage, and `columns` follows it.
  TileMatmul(const MatmulConfig& config, const OperandTile& rows, const OperandTile& columns)
      : config(config), rows(rows), columns(columns) {}
  virtual ~TileMatmul() = default;

  int64_t getAccumulatorCount() const {
    return config.tileRows * config.tileColumns * config.warpDepth / blockThreads;
  }
  /// Adds the product of the stage at `base`. `prefetch` is emitted where it delays that least.
  virtual Values multiply(Thread& thread, const Index& base, ValueRange accumulators,
                          function_ref<void()> prefetch) const = 0;

  /// The row and column of the tile that an accumulator is a partial sum of.
  virtual std::pair<Index, Index> locateAccumulator(Thread& thread, int64_t index) const = 0;
  /// This many consecutive accumulators are adjacent columns.
  virtual int64_t getAdjacentCount() const { return 2; }

  struct WarpOrigin {
    Index row, column, depthIndex;
  };
  WarpOrigin locateWarp(Thread& thread) const;

 protected:
  int64_t getWarpRowCount() const { return config.tileRows / config.warpRows; }
  int64_t getWarpColumnCount() const { return config.tileColumns / config.warpColumns; }

  const MatmulConfig& config;
  const OperandTile &rows, &columns;
};

std::unique_ptr<TileMatmul> createTileMatmul(const MatmulConfig& config, Precision precision,
                                             const OperandTile& rows, const OperandTile& columns);

}  // namespace onnxc::cuda
