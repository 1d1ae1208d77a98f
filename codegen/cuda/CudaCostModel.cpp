// A block's time is that of its loads or of its arithmetic, whichever is longer, and its epilogue.
#include "codegen/cuda/CudaCostModel.h"

#include "codegen/cuda/KernelBuilder.h"

namespace onnxc::cuda {
namespace {

using llvm::divideCeilSigned;

constexpr int64_t minTileSide = 16, maxTileSide = 256;
constexpr int64_t maxWarpResults = 64 * warpThreads;  // Half of the registers of two blocks.
constexpr int64_t stepBytes = 32;                     // Of K, in one mma.
constexpr int64_t preferredStageBytes = 16 << 10;
constexpr double sharedBytesPerCycle = 128;
constexpr double iterationCycles = 100;  // A barrier, and the addresses of the next copies.

/// Cycles of a multiprocessor for one multiply-add, with its share of the operands' loads.
double estimateMultiplyCycles(const MatmulConfig& config, Precision precision) {
  auto rows = static_cast<double>(config.tileRows) / static_cast<double>(config.warpRows);
  auto columns = static_cast<double>(config.tileColumns) / static_cast<double>(config.warpColumns);
  double loadsPerMultiply = (rows + columns) / (rows * columns);
  if (config.usesWarpgroups) return std::max(1.0 / 1900, (64 + columns) / (64 * columns) / 56);
  switch (precision) {
    case Precision::Fp32: return (1 + 2 / rows + 4 / columns + 4 * loadsPerMultiply) / 128;
    case Precision::Tf32: return 1.0 / 640 + 2 * loadsPerMultiply / sharedBytesPerCycle;
    case Precision::Bf16: return 1.0 / 1280 + loadsPerMultiply / sharedBytesPerCycle;
  }
  llvm_unreachable("every precision is handled");
}

double estimateCycles(const MatmulShape& shape, const MatmulConfig& config, Precision precision) {
  int64_t blockCount = shape.batch * divideCeilSigned(shape.rows, config.tileRows) *
                       divideCeilSigned(shape.columns, config.tileColumns);
  int64_t iterationCount = divideCeilSigned(shape.depth, config.tileDepth);
  auto area = static_cast<double>(config.tileRows * config.tileColumns);
  auto loadBytes = static_cast<double>((config.tileRows + config.tileColumns) * shape.depth *
                                       getOperandBytes(precision));
  double loadCycles = loadBytes / (blockCount > smCount / 2 ? busyBytesPerCycle : smBytesPerCycle);
  double mathCycles = static_cast<double>(iterationCount) *
                      (iterationCycles + area * static_cast<double>(config.tileDepth) *
                                             estimateMultiplyCycles(config, precision));
  double epilogueCycles = area * (4 / busyBytesPerCycle +
                                  8 * static_cast<double>(config.warpDepth) / sharedBytesPerCycle);
  // Two resident blocks hide each other's latency, and three stages are in flight in each.
  double latencyCycles = l2LatencyCycles * (1 + static_cast<double>(iterationCount) / 3);
  double blockCycles =
      std::max(loadCycles, mathCycles) + 0.2 * std::min(loadCycles, mathCycles) + epilogueCycles;
  return static_cast<double>(divideCeilSigned(blockCount, smCount)) * blockCycles +
         static_cast<double>(divideCeilSigned(blockCount, 2 * smCount)) * latencyCycles / 2;
}

/// The best way for a block's warps to share a tile.
std::optional<MatmulConfig> chooseWarps(const MatmulShape& shape, int64_t rows, int64_t columns,
                                        Precision precision, Architecture architecture) {
  int64_t elementBytes = getOperandBytes(precision);
  std::optional<MatmulConfig> best;
  auto considerConfig = [&](MatmulConfig config) {
    // Two stages must fit.
    if (2 * (rows + columns) * config.tileDepth * elementBytes > architecture.getMaxSharedBytes() ||
        rows * columns * config.warpDepth > maxWarpResults * blockWarps)
      return;
    config.cycles = estimateCycles(shape, config, precision);
    if (!best || config.cycles < best->cycles) best = config;
  };
  if (architecture.isHopper && precision == Precision::Bf16 && rows >= 128 && columns >= 64)
    considerConfig({rows, columns, 64, blockWarps, 1, 1, /*usesWarpgroups=*/true});
  int64_t maxDepthBytes =
      std::max<int64_t>(llvm::bit_floor<uint64_t>(preferredStageBytes / (rows + columns)),
                        rows + columns > 256 ? 64 : 128);
  for (int64_t warpRows = 1; warpRows <= std::min(blockWarps, rows / minTileSide); warpRows *= 2)
    for (int64_t warpColumns = 1;
         warpColumns <= std::min(blockWarps / warpRows, columns / minTileSide); warpColumns *= 2) {
      int64_t warpDepth = blockWarps / warpRows / warpColumns;
      for (int64_t bytes = stepBytes * warpDepth; bytes <= maxDepthBytes; bytes *= 2)
        considerConfig({rows, columns, bytes / elementBytes, warpRows, warpColumns, warpDepth});
    }
  return best;
}

/// Split-K takes a second kernel, which adds up the partial results in a fixed order.
int64_t countMatmulSplits(const MatmulShape& shape, int64_t innerLength, Precision precision) {
  constexpr int64_t minSplitDepth = 128;
  int64_t bestCount = 1;
  double minCycles = chooseMatmulConfig(shape, precision, hopper).cycles;
  for (int64_t count = 2; count <= std::min(shape.depth / minSplitDepth, 4 * smCount); ++count) {
    // A split that ends inside the innermost axis, or within a vector, would leave scalar copies.
    int64_t depth = shape.depth / count;
    if (shape.depth % count != 0 ||
        (depth % innerLength != 0 && (innerLength % depth != 0 || depth % 8 != 0)))
      continue;
    MatmulShape split{shape.batch * count, shape.rows, shape.columns, depth};
    auto partialBytes = static_cast<double>(4 * split.batch * shape.rows * shape.columns);
    double cycles = chooseMatmulConfig(split, precision, hopper).cycles + launchCycles +
                    partialBytes / (smCount * busyBytesPerCycle / 2);
    if (cycles < minCycles) std::tie(minCycles, bestCount) = std::pair(cycles, count);
  }
  return bestCount;
}

}  // namespace

int64_t countChunks(const ReductionShape& reduction, Precision precision) {
  auto [results, length, innerLength, rows, columns, isOverRows] = reduction;
  MatmulShape matmul{results / (rows * columns), rows, columns, length};
  if (matmul.fillsTiles()) return countMatmulSplits(matmul, innerLength, precision);

  // Unsplit, a block takes one result, or a sector of adjacent ones.
  constexpr int64_t maxBlockElements = 16 << 10, maxCachedElements = 2 << 20;
  int64_t blockCount = isOverRows ? divideCeilSigned(results, sectorElements) : results;
  bool isLarge = isOverRows && results * length > maxCachedElements && length >= 1024;
  if (!isLarge && (blockCount >= 2 * smCount || results * length / blockCount <= maxBlockElements))
    return 1;
  // A chunk of rows that lies within a matmul's tile can be summed in that matmul's blocks.
  int64_t chunkLength = !isOverRows || results < sectorElements ? 4096
                        : length > 8192                         ? 128
                        : length > 2048                         ? 64
                                                                : 32;
  constexpr int64_t maxChunks = 8192;
  chunkLength = std::max(chunkLength, length / maxChunks);
  for (int64_t candidate = chunkLength; 4 * candidate > chunkLength; --candidate)
    if (length % candidate == 0) return length / candidate;
  for (; chunkLength < length; ++chunkLength)
    if (length % chunkLength == 0) break;
  return std::max<int64_t>(length / chunkLength, 1);
}

MatmulConfig chooseMatmulConfig(const MatmulShape& shape, Precision precision,
                                Architecture architecture) {
  std::optional<MatmulConfig> best;
  for (int64_t rows = minTileSide; rows <= maxTileSide; rows *= 2)
    for (int64_t columns = minTileSide; columns <= maxTileSide; columns *= 2) {
      std::optional<MatmulConfig> config = chooseWarps(shape, rows, columns, precision, hopper);
      if (config && (!best || config->cycles < best->cycles)) best = config;
    }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the smallest tile always fits.
  return *chooseWarps(shape, best->tileRows, best->tileColumns, precision, architecture);
}

}  // namespace onnxc::cuda
