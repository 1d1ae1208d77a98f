// Scalar multiply-adds for fp32, mma.sync for tf32 and bf16, and Hopper's wgmma for large tiles.
#include "codegen/cuda/TileMatmul.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace onnxc::cuda {
namespace {

/// A warp's lanes form a grid of 4 × 8, and each takes four steps along K at a time.
class ScalarMatmul : public TileMatmul {
 public:
  using TileMatmul::TileMatmul;

  Values multiply(Thread& thread, const Index& base, ValueRange accumulators,
                  function_ref<void()> prefetch) const override {
    prefetch();
    WarpOrigin warp = locateWarp(thread);
    auto [rowLane, columnLane] = thread.divide(thread.laneIndex, columnLanes);
    int64_t stepCount = config.tileDepth / config.warpDepth / stepDepth;
    return thread.repeat(
        stepCount, accumulators, [&](Thread& at, const Index& step, ValueRange in) {
          Index k = (step * config.warpDepth + warp.depthIndex) * stepDepth;
          auto left = getRowStrip().load(at, base, warp.row, rowLane, k);
          auto right =
              getColumnStrip().load(at, base + rows.layout.getBytes(), warp.column, columnLane, k);
          Values sums(in);
          for (int64_t depth : seq(stepDepth))
            for (auto [index, sum] : enumerate(sums))
              sum = at.kernel.create<LLVM::FMulAddOp>(left[index / right.size()][depth],
                                                      right[index % right.size()][depth], sum);
          return sums;
        });
  }

  std::pair<Index, Index> locateAccumulator(Thread& thread, int64_t index) const override {
    WarpOrigin warp = locateWarp(thread);
    auto [rowLane, columnLane] = thread.divide(thread.laneIndex, columnLanes);
    Strip across = getColumnStrip();
    return {warp.row + getRowStrip().locate(rowLane, index / across.count),
            warp.column + across.locate(columnLane, index % across.count)};
  }

  int64_t getAdjacentCount() const override { return getColumnStrip().getAdjacentCount(); }

 private:
  static constexpr int64_t rowLanes = 4, columnLanes = 8, stepDepth = 4;

  /// The `count` lines of an operand that one of `laneCount` lanes multiplies.
  struct Strip {
    int64_t getAdjacentCount() const { return tile.isKMajor ? 1 : std::min<int64_t>(count, 4); }
    Index locate(const Index& lane, int64_t index) const {
      int64_t adjacent = getAdjacentCount();
      return (lane + index / adjacent * laneCount) * adjacent + index % adjacent;
    }
    /// [line][depth]
    SmallVector<Values> load(Thread& thread, const Index& base, const Index& origin,
                             const Index& lane, const Index& k) const {
      SmallVector<Values> lines(count);
      for (int64_t first = 0; first < count; first += getAdjacentCount()) {
        auto loadAt = [&](int64_t width, int64_t depth) {
          return thread.kernel.loadFloats(
              width, tile.getAddress(thread, base, origin + locate(lane, first), k + depth));
        };
        if (tile.isKMajor) lines[first] = loadAt(stepDepth, 0);
        for (int64_t depth : seq(tile.isKMajor ? 0 : stepDepth))
          for (auto [offset, value] : enumerate(loadAt(getAdjacentCount(), depth)))
            lines[first + offset].push_back(value);
      }
      return lines;
    }

    const OperandTile& tile;
    int64_t laneCount, count;
  };

  Strip getRowStrip() const { return {rows, rowLanes, getWarpRowCount() / rowLanes}; }
  Strip getColumnStrip() const {
    return {columns, columnLanes, getWarpColumnCount() / columnLanes};
  }
};

/// Where accumulator `index` lies in a strip of 16 rows, for mma and for wgmma alike.
std::pair<Index, Index> locateInFragments(Thread& thread, int64_t index) {
  auto [quad, quadLane] = thread.divide(thread.laneIndex, 4);
  return {quad + index % 4 / 2 * 8, quadLane * 2 + index / 4 * 8 + index % 2};
}

class WarpMatmul : public TileMatmul {
 public:
  WarpMatmul(const MatmulConfig& config, const OperandTile& rows, const OperandTile& columns,
             Precision precision)
      : TileMatmul(config, rows, columns), precision(precision) {}

  Values multiply(Thread& thread, const Index& base, ValueRange accumulators,
                  function_ref<void()> prefetch) const override {
    prefetch();
    WarpOrigin warp = locateWarp(thread);
    int64_t stepDepth = 32 / getOperandBytes(precision);
    Values sums(accumulators);
    for (int64_t first = 0; first < config.tileDepth; first += stepDepth * config.warpDepth) {
      Index k = warp.depthIndex * stepDepth + first;
      SmallVector<Values> right;
      for (int64_t column = 0; column < getWarpColumnCount(); column += 16)
        right.push_back(columns.layout.loadFragment(thread, base + rows.layout.getBytes(),
                                                    columns.isKMajor, warp.column + column, k));
      MutableArrayRef<Value> remaining = sums;
      for (int64_t row = 0; row < getWarpRowCount(); row += 16) {
        Values left = rows.layout.loadFragment(thread, base, rows.isKMajor, warp.row + row, k);
        for (const Values& fragment : right) {
          thread.kernel.multiplyFragments(precision, left, fragment, remaining.take_front(8));
          remaining = remaining.drop_front(8);
        }
      }
    }
    return sums;
  }

  std::pair<Index, Index> locateAccumulator(Thread& thread, int64_t index) const override {
    WarpOrigin warp = locateWarp(thread);
    int64_t perStrip = getWarpColumnCount() / 2;
    auto [row, column] = locateInFragments(thread, index % perStrip);
    return {warp.row + row + index / perStrip * 16, warp.column + column};
  }

 private:
  Precision precision;
};

/// Each of the block's two warpgroups takes every other strip of 64 rows.
class WarpgroupMatmul : public TileMatmul {
 public:
  using TileMatmul::TileMatmul;

  Values multiply(Thread& thread, const Index& base, ValueRange accumulators,
                  function_ref<void()> prefetch) const override {
    KernelBuilder& kernel = thread.kernel;
    // The hardware swizzles the address, so this is where the element would be without that.
    auto describe = [&](const OperandTile& tile, const Index& start, const Index& line, int64_t k) {
      int64_t rowBytes = tile.layout.getRowBytes(), panelBytes = tile.layout.getPanelBytes();
      Index offset = tile.isKMajor ? line * rowBytes + k * tile.layout.elementBytes
                                   : line / stripRows * panelBytes + k * rowBytes;
      return KernelBuilder::MatrixDescriptor{thread.getSharedAddress(start + offset), tile.isKMajor,
                                             panelBytes};
    };
    Index warpgroup = thread.divide(thread.warpIndex, 4).first;
    Values sums(accumulators);
    kernel.beginWarpgroupMatmul();
    for (int64_t k = 0; k < config.tileDepth; k += 16) {
      auto* next = sums.begin();
      for (int64_t row = 0; row < config.tileRows; row += 2 * stripRows)
        next = llvm::copy(
            kernel.multiplyInWarpgroup(describe(rows, base, warpgroup * stripRows + row, k),
                                       describe(columns, base + rows.layout.getBytes(), 0, k),
                                       ArrayRef(next, config.tileColumns / 2)),
            next);
    }
    return kernel.finishWarpgroupMatmul(sums, prefetch);
  }

  std::pair<Index, Index> locateAccumulator(Thread& thread, int64_t index) const override {
    int64_t perStrip = config.tileColumns / 2;
    auto [row, column] = locateInFragments(thread, index % perStrip);
    return {thread.warpIndex * 16 + row + index / perStrip * 2 * stripRows, column};
  }

 private:
  static constexpr int64_t stripRows = 64;
};

}  // namespace

TileMatmul::WarpOrigin TileMatmul::locateWarp(Thread& thread) const {
  auto [rest, column] = thread.divide(thread.warpIndex, config.warpColumns);
  auto [depth, row] = thread.divide(rest, config.warpRows);
  return {row * getWarpRowCount(), column * getWarpColumnCount(), depth};
}

std::unique_ptr<TileMatmul> createTileMatmul(const MatmulConfig& config, Precision precision,
                                             const OperandTile& rows, const OperandTile& columns) {
  if (precision == Precision::Fp32) return std::make_unique<ScalarMatmul>(config, rows, columns);
  if (config.usesWarpgroups) return std::make_unique<WarpgroupMatmul>(config, rows, columns);
  return std::make_unique<WarpMatmul>(config, rows, columns, precision);
}

}  // namespace onnxc::cuda
