// Any matmul as C[m, n] = Σ_k A[m, k] · B[k, n], where m, n and k each count through several loops,
// which makes a convolution an implicit GEMM. A block streams tiles of both operands through a ring
// of stages in shared memory. The sums pass through shared memory too, so that the epilogue is one
// short loop with coalesced vector accesses, whichever instructions multiplied.

#include "codegen/ReductionStages.h"
#include "codegen/cuda/Emitter.h"
#include "codegen/cuda/TileMatmul.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {
namespace {

class MatmulEmitter : public Emitter {
 public:
  MatmulEmitter(const NestInfo& info, Precision precision)
      : Emitter(info),
        precision(precision),
        stages(info),
        rowOperand(info.matmulOperands[0]),
        columnOperand(info.matmulOperands[1]) {
    const Access* result = &*std::ranges::max_element(info.accesses, {}, [](const Access& access) {
      return access.isStore() ? llvm::popcount(access.loops) : -1;
    });
    for (int64_t loop : seq(info.getNumLoops()))
      if (result->getStride(loop) == 1 && !(columnOperand->loops & getLoopBit(loop)))
        std::swap(rowOperand, columnOperand);
    LoopSet ofRows = rowOperand->loops & info.parallel;
    LoopSet ofColumns = columnOperand->loops & info.parallel;
    rows = {info, ofRows & ~ofColumns, {rowOperand, result}};
    columns = {info, ofColumns & ~ofRows, {columnOperand, result}};
    batch = {info, info.parallel & ~(ofRows ^ ofColumns), result};
    depth = {info, info.serial, info.matmulOperands};
    for (int64_t loop : seq(info.getNumLoops()))
      if (result->getStride(loop) == 1) columns.moveInnermost(loop);
    if (!isWorthwhile()) return;
    tile = chooseMatmulConfig(getShape(), precision, hopper);
    chooseEpilogueLanes();
  }

  bool isWorthwhile() const {
    return getShape().fillsTiles() && stages.passes.size() == 1 && stages.passes[0].stores.empty();
  }

  int64_t getBlockCount() const override {
    return batch.count * getRowTileCount() * getColumnTileCount();
  }

  std::optional<Index> locateBlock() const override {
    Index row = rows.flatten(info) / tile.tileRows;
    Index column = columns.flatten(info) / tile.tileColumns;
    return batch.flatten(info) * (getRowTileCount() * getColumnTileCount()) +
           (areRowsFastest() ? column * getRowTileCount() + row
                             : row * getColumnTileCount() + column);
  }

  int64_t getMinBlocksPerSm() const override {
    auto copiesAsync = [&](const Access* operand, const LoopGroup& lines) {
      return OperandTile(info, *operand, {lines, 1}, {depth, 1}, getOperandBytes(precision))
          .canCopyAsync();
    };
    // Operands of 32 bits, and copies through registers, leave too few for a large tile's sums.
    bool hasFewSums = tile.tileRows * tile.tileColumns * tile.warpDepth <= 32 * blockThreads;
    return (precision == Precision::Bf16 || (precision == Precision::Tf32 && hasFewSums)) &&
                   copiesAsync(rowOperand, rows) && copiesAsync(columnOperand, columns)
               ? 2
               : 1;
  }

  SmallVector<const Access*> getTiledOperands() const override {
    return {rowOperand, columnOperand};
  }

 private:
  static constexpr int64_t maxStages = 4;
  /// Of the epilogue's loads, a thread has about this many values in flight.
  static constexpr int64_t maxPreloadedValues = 48;

  MatmulShape getShape() const { return {batch.count, rows.count, columns.count, depth.count}; }
  int64_t getRowTileCount() const { return divideCeilSigned(rows.count, tile.tileRows); }
  int64_t getColumnTileCount() const { return divideCeilSigned(columns.count, tile.tileColumns); }
  /// Resident blocks then share the smaller operand in L2, and stream the larger one once.
  bool areRowsFastest() const { return rows.count < columns.count; }

  void chooseEpilogueLanes() {
    int64_t loop = columns.loops.back();
    auto allowsLanes = [&](int64_t lanes) {
      return info.extents[loop] % lanes == 0 &&
             tile.tileRows * tile.tileColumns >= lanes * blockThreads &&
             all_of(info.accesses, [&](const Access& access) {
               return is_contained(info.matmulOperands, &access)
                          ? access.indirectLoops == 0
                          : access.getStride(loop) != 1 ||
                                isAlignedVector(info, access, loop, lanes);
             });
    };
    setVectorLoop(loop, allowsLanes(4) ? 4 : allowsLanes(2) ? 2 : 1);
  }

  /// The tile of the result that a block computes.
  struct TileIndex {
    Index row, column;
  };

  /// A thread's position for one vector of the epilogue.
  struct EpiloguePoint {
    Thread thread;
    Index row, column;
    Value isValid;
  };

  void emitBlock(Thread& thread, const Index& block, Value mayStore) const override {
    KernelBuilder& kernel = thread.kernel;
    MatmulConfig config = chooseMatmulConfig(getShape(), precision, kernel.architecture);
    auto createTile = [&](const Access* operand, const LoopGroup& lines, int64_t size) {
      OperandTile operandTile(info, *operand, {lines, size, false}, {depth, config.tileDepth, true},
                              getOperandBytes(precision));
      // A fragment of these is read as four rows of eight floats.
      if (precision == Precision::Tf32 && !operandTile.isKMajor)
        operandTile.layout.swizzleBytes = 32;
      return operandTile;
    };
    OperandTile rowTile = createTile(rowOperand, rows, config.tileRows);
    OperandTile columnTile = createTile(columnOperand, columns, config.tileColumns);
    std::unique_ptr<TileMatmul> matmul = createTileMatmul(config, precision, rowTile, columnTile);

    auto [batchIndex, inBatch] = thread.divide(block, getRowTileCount() * getColumnTileCount());
    auto [slow, fast] =
        thread.divide(inBatch, areRowsFastest() ? getRowTileCount() : getColumnTileCount());
    TileIndex index = areRowsFastest() ? TileIndex{fast, slow} : TileIndex{slow, fast};
    thread.seek(batch, batchIndex);

    // A small tile's epilogue fetches its operands while the block multiplies.
    int64_t pointCount = config.tileRows * config.tileColumns / tiling.lanes / blockThreads;
    int64_t unrollCount = std::min(pointCount, getMaxEpilogueUnroll());
    std::vector<EpiloguePoint> earlyPoints;
    auto preloadEpilogue = [&] {
      if (unrollCount == pointCount && matmul->getAccumulatorCount() <= 32)
        earlyPoints = preloadPoints(thread, index, 0, unrollCount);
    };
    Values sums =
        emitMainLoop(thread, config, *matmul, rowTile, columnTile, index, preloadEpilogue);

    SharedLayout results{config.warpDepth * config.tileRows, config.tileColumns, sizeof(float), 32};
    kernel.reserveShared(results.getBytes());
    kernel.synchronizeBlock();
    Index firstRow = matmul->locateWarp(thread).depthIndex * config.tileRows;
    for (int64_t first = 0; first < std::ssize(sums); first += matmul->getAdjacentCount()) {
      auto [row, column] = matmul->locateAccumulator(thread, first);
      kernel.storeFloats(ArrayRef(sums).slice(first, matmul->getAdjacentCount()),
                         results.getAddress(thread, 0, firstRow + row, column));
    }
    kernel.synchronizeBlock();
    thread.repeat(pointCount / unrollCount, {}, [&](Thread& at, const Index& round, ValueRange) {
      std::vector points = earlyPoints.empty()
                               ? preloadPoints(at, index, round * unrollCount, unrollCount)
                               : earlyPoints;
      for (EpiloguePoint& point : points) finishPoint(point, results, mayStore);
      return Values();
    });
  }

  /// Iteration i multiplies stage i mod S, and starts the copies for iteration i + S − 1 into the
  /// stage that iteration i − 1 has finished with.
  Values emitMainLoop(Thread& thread, const MatmulConfig& config, const TileMatmul& matmul,
                      const OperandTile& rowTile, const OperandTile& columnTile,
                      const TileIndex& index, function_ref<void()> afterFirstCopies) const {
    KernelBuilder& kernel = thread.kernel;
    int64_t iterationCount = divideCeilSigned(depth.count, config.tileDepth);
    int64_t stageBytes = rowTile.layout.getBytes() + columnTile.layout.getBytes();
    int64_t stageCount =
        std::min({kernel.architecture.hasAsyncCopy() ? maxStages : 2, iterationCount,
                  kernel.architecture.getMaxSharedBytes() / stageBytes});
    bool isRing = stageCount < iterationCount;
    kernel.reserveShared(stageCount * stageBytes);
    PendingCopies pending;
    auto startStage = [&](Thread& at, const Index& iteration) {
      Index base = at.divide(iteration, stageCount).second * stageBytes;
      rowTile.startCopy(at, base, index.row, iteration, pending);
      columnTile.startCopy(at, base + rowTile.layout.getBytes(), index.column, iteration, pending);
      kernel.commitCopies();
    };
    thread.repeat(stageCount - isRing, {}, [&](Thread& at, const Index& iteration, ValueRange) {
      startStage(at, iteration);
      pending.finish(kernel);
      return Values();
    });
    afterFirstCopies();

    auto waitForStage = [&](int64_t pendingCount) {
      kernel.waitForCopies(pendingCount);
      if (config.usesWarpgroups) kernel.fenceSharedWrites();
      kernel.synchronizeBlock();
    };
    if (!isRing) waitForStage(0);
    Values zeros(matmul.getAccumulatorCount(), kernel.getFloat(0));
    Values sums = thread.repeat(iterationCount, zeros,
                                [&](Thread& at, const Index& iteration, ValueRange in) {
                                  if (isRing) waitForStage(stageCount - 2);
                                  Index base = at.divide(iteration, stageCount).second * stageBytes;
                                  Values out = matmul.multiply(at, base, in, [&] {
                                    if (isRing) startStage(at, iteration + (stageCount - 1));
                                  });
                                  pending.finish(kernel);
                                  return out;
                                });
    kernel.waitForCopies(0);  // Of zeros past the end, which would overwrite the results.
    return sums;
  }

  int64_t getMaxEpilogueUnroll() const {
    int64_t valueCount = tiling.lanes;
    for (const Access& access : info.accesses)
      if (!access.isStore() && access.loops && !is_contained(info.matmulOperands, &access))
        valueCount += tiling.lanes;
    return std::clamp<int64_t>(llvm::bit_floor<uint64_t>(maxPreloadedValues / valueCount), 1, 4);
  }

  std::vector<EpiloguePoint> preloadPoints(Thread& thread, const TileIndex& index,
                                           const Index& firstPoint, int64_t count) const {
    int64_t rowVectors = tile.tileColumns / tiling.lanes;
    Thread inColumn = thread;
    auto [firstRow, column] = inColumn.divide(thread.threadIndex, rowVectors);
    Value isColumn = inColumn.seek(columns, index.column * rowVectors + column, tiling.lanes);
    std::vector<EpiloguePoint> points;
    for (int64_t offset : seq(count)) {
      Thread at = inColumn;
      Index row = firstRow + (firstPoint + offset) * (blockThreads / rowVectors);
      Value isValid = at.conjoin(isColumn, at.seek(rows, index.row * tile.tileRows + row));
      for (StoreOp store : stages.finalStores) at.preload(store);
      points.push_back({at, row, column * tiling.lanes, isValid});
    }
    return points;
  }

  void finishPoint(EpiloguePoint& point, const SharedLayout& results, Value mayStore) const {
    Thread& thread = point.thread;
    ReduceOp reduction = info.reductions[0];
    Type type = thread.createAccumulator(reduction).getType();
    Value sum;
    for (int64_t row = 0; row < results.outerSize; row += tile.tileRows) {
      Value part =
          thread.kernel.load(type, results.getAddress(thread, 0, point.row + row, point.column));
      sum = sum ? thread.kernel.create<arith::AddFOp>(sum, part) : part;
    }
    thread.setValue(reduction, sum);
    thread.storeIf(thread.conjoin(point.isValid, mayStore), stages.finalStores);
  }

  Precision precision;
  ReductionStages stages;
  const Access *rowOperand, *columnOperand;
  LoopGroup batch, rows, columns, depth;
  MatmulConfig tile{};  ///< For its rows and columns.
};

}  // namespace

std::unique_ptr<Emitter> createMatmulEmitter(const NestInfo& info, Precision precision) {
  if (info.matmulOperands.empty() || !info.serial) return nullptr;
  auto emitter = std::make_unique<MatmulEmitter>(info, precision);
  return emitter->isWorthwhile() ? std::move(emitter) : nullptr;
}

}  // namespace onnxc::cuda
