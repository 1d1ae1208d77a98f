// Fused attention. A block keeps 128 rows of the contractions' row operands in shared memory, and
// streams tiles of columns past them. Each warp takes 16 rows: it multiplies out their scores,
// evaluates the nest's elementwise ops on those in registers, and feeds the results to the next mma
// as its left operand. A row maximum is computed online, by rescaling the other sums.
//
// The forward pass and dQ have queries as rows. dK and dV have keys as rows, so nothing is atomic.
#include <numbers>

#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include "codegen/ReductionStages.h"
#include "codegen/cuda/Emitter.h"
#include "codegen/cuda/SharedTile.h"

using namespace onnxc::kernel;
using llvm::divideCeilSigned;

namespace onnxc::cuda {
namespace {

constexpr int64_t warpRows = 16, blockRows = blockWarps * warpRows;

class AttentionEmitter : public Emitter {
 public:
  AttentionEmitter(const NestInfo& info, Precision precision)
      : Emitter(info), precision(precision), stages(info) {
    classifyOps();
    classifyLoops();
    int64_t loop = width.loops.back();
    if (all_of(info.accesses,
               [&](const Access& access) {
                 return access.getStride(loop) != 1 || (access.loops & info.serial) ||
                        isAlignedVector(info, access, loop, 2);
               }) &&
        info.extents[loop] % 2 == 0)
      setVectorLoop(loop, 2);
  }

  int64_t getBlockCount() const override { return batch.count * getRowTileCount(); }
  int64_t getMinBlocksPerSm() const override {
    return precision == Precision::Bf16 && width.count * std::ssize(matmuls) <= 64 ? 2 : 1;
  }
  SmallVector<const Access*> getTiledOperands() const override {
    SmallVector<const Access*> operands;
    for (const Contraction& each : contractions)
      operands.append({each.rowOperand, each.columnOperand});
    for (const Matmul& each : matmuls) operands.push_back(each.operand);
    return operands;
  }

 private:
  struct Contraction {
    Value result;
    const Access *rowOperand, *columnOperand;
  };
  /// A reduction over the columns of `weight` · `operand`.
  struct Matmul {
    Value result, weight;
    const Access* operand;
  };
  /// A tile, and its offset in shared memory or in a stage.
  struct PlacedTile {
    OperandTile tile;
    int64_t offset;
  };
  struct SharedPlan {
    int64_t tileColumns, rowBytes = 0, stageBytes = 0;
    SmallVector<PlacedTile, 2> rowTiles, columnTiles;
    SmallVector<size_t> matmulTiles;  ///< Indices into `columnTiles`, after the contractions' own.
  };

  //===- Analysis ----------------------------------------------------------------------------===//

  void classifyOps() {
    for (ContractOp op : info.contractions) {
      Contraction& each =
          contractions.emplace_back(op, info.findAccess(op.getLhs().getDefiningOp()),
                                    info.findAccess(op.getRhs().getDefiningOp()));
      if (each.rowOperand->loops & info.getLoops(each.result) & info.serial)
        std::swap(each.rowOperand, each.columnOperand);
    }
    for (ReduceOp op : info.reductions) {
      if (op.getCombiner() == Combiner::Max) {
        maximum = op;
      } else if (info.countPoints(info.getLoops(op.getResult())) ==
                 info.countPoints(info.parallel)) {
        Operation* product = op.getInput().getDefiningOp();
        matmuls.push_back(
            {op, product->getOperand(0), info.findAccess(product->getOperand(1).getDefiningOp())});
      } else {
        rowSums.push_back(op);
      }
    }
  }

  void classifyLoops() {
    LoopSet rowLoops = info.parallel, columnLoops = 0, widthLoops = info.parallel;
    for (const Contraction& each : contractions) {
      rowLoops &= each.rowOperand->loops & ~each.columnOperand->loops;
      columnLoops |= info.getLoops(each.result) & info.serial;
      widthLoops &= ~info.getLoops(each.result);
    }
    for (const Matmul& each : matmuls) {
      rowLoops &= ~each.operand->loops;
      widthLoops &= ~info.getLoops(each.weight);
    }
    SmallVector<const Access*> operands = getTiledOperands();
    rows = {info, rowLoops, operands};
    columns = {info, columnLoops, operands};
    depth = {info, info.serial & ~columnLoops, operands};
    width = {info, widthLoops, operands};
    band = {-rows.count, columns.count};
    // The heads that share keys and values count as rows, but for the band's sake.
    ArrayRef<int64_t> given = NestOp(info.nest).getBand().value_or(ArrayRef<int64_t>());
    auto sequenceLoops = filter_to_vector(
        rows.loops, [&](int64_t loop) { return !given.empty() && info.extents[loop] == given[0]; });
    if (sequenceLoops.size() == 1 && columns.loops.size() == 1 && columns.count == given[1]) {
      rows = {info, sequenceLoops};
      rowLoops = getLoopBit(sequenceLoops[0]);
      band = {given[2], given[3]};
    }
    batch = {info, info.parallel & ~rowLoops & ~widthLoops, operands};
  }

  int64_t getRowTileCount() const { return divideCeilSigned(rows.count, blockRows); }

  /// Whether a matmul reads the same matrix as a contraction, with its width for the depth.
  bool isSameMatrix(const Access& ofMatmul, const Access& ofContraction) const {
    if (ofMatmul.buffer != ofContraction.buffer || width.loops.size() != 1 ||
        depth.loops.size() != 1 || ofMatmul.indirectLoops || ofContraction.indirectLoops)
      return false;
    return ofContraction.indices[0] == ofMatmul.indices[0].substitute([&](const Index::Atom& atom) {
      return atom.number == width.loops[0] ? Index::makeLoop(depth.loops[0], depth.count)
                                           : Index(atom);
    });
  }

  SharedPlan planSharedMemory(int64_t tileColumns) const {
    SharedPlan plan{tileColumns};
    auto addTile = [&](auto& tiles, int64_t& bytes, const Access* operand, const TileAxis& lines,
                       const LoopGroup& head) {
      OperandTile tile(info, *operand, lines, {head, head.count, false},
                       getOperandBytes(precision));
      tiles.push_back({tile, std::exchange(bytes, bytes + tile.layout.getBytes())});
    };
    TileAxis columnAxis{columns, tileColumns, true};
    for (const Contraction& each : contractions) {
      addTile(plan.rowTiles, plan.rowBytes, each.rowOperand, {rows, blockRows, false}, depth);
      addTile(plan.columnTiles, plan.stageBytes, each.columnOperand, columnAxis, depth);
    }
    for (const Matmul& matmul : matmuls) {
      const auto* same = find_if(contractions, [&](const Contraction& each) {
        return isSameMatrix(*matmul.operand, *each.columnOperand);
      });
      plan.matmulTiles.push_back(same != contractions.end() ? same - contractions.begin()
                                                            : plan.columnTiles.size());
      if (same == contractions.end())
        addTile(plan.columnTiles, plan.stageBytes, matmul.operand, columnAxis, width);
    }
    return plan;
  }

  /// The widest tile whose scores fit in registers, and of which two fit in shared memory.
  SharedPlan chooseSharedPlan(Architecture architecture) const {
    int64_t sumCount = std::ssize(matmuls) * width.count / 2;
    int64_t maxScoreCount =
        ((getMinBlocksPerSm() == 2 ? 64 : 160) - sumCount) / std::ssize(contractions);
    for (int64_t size = 64;; size /= 2) {
      SharedPlan plan = planSharedMemory(size);
      if (size == 16 || (size / 2 <= maxScoreCount && size < 2 * columns.count &&
                         plan.rowBytes + 2 * plan.stageBytes <= architecture.getMaxSharedBytes()))
        return plan;
    }
  }

  //===- Emission ----------------------------------------------------------------------------===//

  /// What a thread has summed so far for its two rows, which lie 8 apart.
  struct Sums {
    Values maxima;                  ///< [row], if there is a maximum.
    SmallVector<Values> rowSums;    ///< [reduction][row], of this lane's columns alone.
    SmallVector<Values> fragments;  ///< [matmul][accumulator]

    /// Calls `visit` on each in one order.
    void forEach(function_ref<void(Value&)> visit) {
      llvm::for_each(maxima, visit);
      for (Values& values : llvm::concat<Values>(rowSums, fragments)) llvm::for_each(values, visit);
    }
    Values flatten() {
      Values all;
      forEach([&](Value& value) { all.push_back(value); });
      return all;
    }
    Sums replaceValues(ValueRange values) const {
      Sums sums = *this;
      sums.forEach([&, next = values.begin()](Value& value) mutable { value = *next++; });
      return sums;
    }
  };

  /// The row, of a thread's two, that an accumulator of a fragment belongs to.
  static int64_t getRowOf(int64_t accumulator) { return accumulator % 4 / 2; }

  void emitBlock(Thread& thread, const Index& block, Value mayStore) const override {
    KernelBuilder& kernel = thread.kernel;
    SharedPlan plan = chooseSharedPlan(kernel.architecture);
    kernel.reserveShared(plan.rowBytes + 2 * plan.stageBytes);
    // Under a causal mask the longest blocks start first.
    auto [order, batchIndex] = thread.divide(block, batch.count);
    Index rowTile = band.second < columns.count - 1 ? Index(getRowTileCount() - 1) - order : order;
    thread.seek(batch, batchIndex);

    int64_t tileCount = divideCeilSigned(columns.count, plan.tileColumns);
    auto findTile = [&](const Index& column, int64_t maxTile) {
      Value tile = kernel.create<arith::MaxSIOp>(thread.emitIndex(column / plan.tileColumns),
                                                 thread.emitInteger(0));
      return kernel.create<arith::MinSIOp>(tile, thread.emitInteger(maxTile));
    };
    Value firstTile = findTile(rowTile * blockRows + band.first, tileCount - 1);
    Value endTile =
        findTile(rowTile * blockRows + (blockRows - 1 + band.second + plan.tileColumns), tileCount);

    PendingCopies pending;
    auto getStage = [&](Thread& at, const Index& tile) {
      return at.divide(tile, 2).second * plan.stageBytes + plan.rowBytes;
    };
    auto startStage = [&](Thread& at, const Index& tile) {
      Index stage = getStage(at, tile);
      for (const auto& [operand, offset] : plan.columnTiles)
        operand.startCopy(at, stage + offset, tile, 0, pending);
      kernel.commitCopies();
    };
    for (const auto& [operand, offset] : plan.rowTiles) {
      operand.startCopy(thread, offset, rowTile, 0, pending);
      pending.finish(kernel);
    }
    startStage(thread, thread.addVariable(firstTile, tileCount));
    pending.finish(kernel);

    auto [quad, quadLane] = thread.divide(thread.laneIndex, 4);
    std::vector<Thread> rowThreads(2, thread);
    Values isRow;
    for (auto [row, at] : enumerate(rowThreads)) {
      isRow.push_back(at.seek(rows, rowTile * blockRows + thread.warpIndex * warpRows + quad +
                                        8 * static_cast<int64_t>(row)));
      for (const Access& access : info.accesses)
        if (isScoreOperand(access) && !(access.loops & info.serial)) at.preload(access.op);
    }

    // From the lowest float, not −∞, so that a tile which is wholly masked leaves no NaN.
    Value zero = kernel.getFloat(0);
    Sums sums{Values(maximum ? 2 : 0, kernel.getFloat(std::numeric_limits<float>::lowest())),
              SmallVector<Values>(rowSums.size(), Values(2, zero)),
              SmallVector<Values>(matmuls.size(), Values(width.count / 2, zero))};
    sums = sums.replaceValues(kernel.emitLoop(
        firstTile, endTile, thread.emitInteger(1), sums.flatten(),
        [&](Value tile, ValueRange carried) {
          Thread at = thread;
          Index tileIndex = at.addVariable(tile, tileCount);
          kernel.waitForCopies(0);
          kernel.synchronizeBlock();
          kernel.emitIf(kernel.create<arith::CmpIOp>(arith::CmpIPredicate::slt,
                                                     at.emitIndex(tileIndex + 1), endTile),
                        [&] {
                          Thread next = at;
                          startStage(next, tileIndex + 1);
                          pending.finish(kernel);
                        });
          Sums next = sums.replaceValues(carried);
          std::vector<Score> scores = locateScores(rowThreads, tile, plan.tileColumns, quadLane);
          Index stage = getStage(at, tileIndex);
          multiplyScores(at, plan, stage, scores);
          if (maximum) updateMaximum(kernel, scores, next);
          for (auto [reduction, partial] : zip(rowSums, next.rowSums))
            for (auto [index, score] : enumerate(scores)) {
              Value& sum = partial[getRowOf(static_cast<int64_t>(index))];
              sum = kernel.create<arith::AddFOp>(
                  sum, score.emitIndex(ReduceOp(reduction).getInput(), 0));
            }
          for (auto [matmul, tileNumber, fragment] : zip(matmuls, plan.matmulTiles, next.fragments))
            multiplyWeights(at, plan.columnTiles[tileNumber], stage, matmul, scores, fragment);
          return next.flatten();
        }));
    kernel.waitForCopies(0);
    for (auto [row, at] : enumerate(rowThreads))
      storeRow(at, static_cast<int64_t>(row), quadLane, sums, at.conjoin(mayStore, isRow[row]));
  }

  bool isScoreOperand(const Access& access) const {
    return !access.isStore() && access.getSymbols().empty() &&
           none_of(llvm::concat<const int64_t>(width.loops, depth.loops),
                   [&](int64_t loop) { return access.loops & getLoopBit(loop); });
  }

  /// One element of the scores, in the order of mma's accumulators.
  struct Score {
    Thread thread;
    Value isColumn;

    Value emitIndex(Value value, double beyondLastColumn) {
      return thread.kernel.create<arith::SelectOp>(isColumn, thread.getValue(value),
                                                   thread.kernel.getFloat(beyondLastColumn));
    }
  };

  /// It also loads what they need besides the contractions, which then hide the latency.
  std::vector<Score> locateScores(ArrayRef<Thread> rowThreads, Value tile, int64_t tileColumns,
                                  const Index& quadLane) const {
    std::vector<Score> scores;
    for (int64_t index : seq(tileColumns / 2)) {
      Thread at = rowThreads[getRowOf(index)];
      Index first =
          at.addVariable(tile, divideCeilSigned(columns.count, tileColumns)) * tileColumns;
      Value isColumn = at.seek(columns, first + quadLane * 2 + (index / 4 * 8 + index % 2));
      for (const Access& access : info.accesses)
        if (isScoreOperand(access)) at.preload(access.op);
      scores.push_back({at, isColumn});
    }
    return scores;
  }

  void multiplyScores(Thread& thread, const SharedPlan& plan, const Index& stage,
                      std::vector<Score>& scores) const {
    KernelBuilder& kernel = thread.kernel;
    auto loadFragment = [&](const PlacedTile& placed, const Index& base, const Index& line,
                            int64_t k) {
      return placed.tile.layout.loadFragment(thread, base + placed.offset, placed.tile.isKMajor,
                                             line, k);
    };
    for (auto [contraction, rowTile, columnTile] :
         zip(contractions, plan.rowTiles, plan.columnTiles)) {
      Values sums(scores.size(), kernel.getFloat(0));
      for (int64_t k = 0; k < depth.count; k += 32 / getOperandBytes(precision)) {
        Values left = loadFragment(rowTile, 0, thread.warpIndex * warpRows, k);
        for (int64_t column = 0; column < plan.tileColumns; column += 16)
          kernel.multiplyFragments(precision, left, loadFragment(columnTile, stage, column, k),
                                   MutableArrayRef(sums).slice(column / 2, 8));
      }
      for (auto [score, sum] : zip(scores, sums)) score.thread.setValue(contraction.result, sum);
    }
  }

  void updateMaximum(KernelBuilder& kernel, std::vector<Score>& scores, Sums& sums) const {
    ReduceOp op = maximum;
    Values maxima = sums.maxima;
    for (auto [index, score] : enumerate(scores)) {
      Value& largest = maxima[getRowOf(static_cast<int64_t>(index))];
      largest = kernel.getMaximum(
          largest, score.emitIndex(op.getInput(), -std::numeric_limits<double>::infinity()));
    }
    Values scales;
    for (auto [largest, old] : zip(maxima, sums.maxima)) {
      for (int64_t mask : {1, 2})
        largest = kernel.getMaximum(largest, kernel.shuffleXor(largest, mask));
      scales.push_back(kernel.approximateExp2(kernel.create<arith::MulFOp>(
          kernel.create<arith::SubFOp>(old, largest), kernel.getFloat(std::numbers::log2e))));
    }
    sums.maxima = maxima;
    for (auto [index, score] : enumerate(scores))
      score.thread.setValue(op, maxima[getRowOf(static_cast<int64_t>(index))]);
    for (Values& partial : sums.rowSums)
      for (auto [sum, scale] : zip(partial, scales)) sum = kernel.create<arith::MulFOp>(sum, scale);
    for (Values& fragment : sums.fragments)
      for (auto [index, sum] : enumerate(fragment))
        sum = kernel.create<arith::MulFOp>(sum, scales[getRowOf(static_cast<int64_t>(index))]);
  }

  /// The accumulators of one mma are the left operand of the next as they lie, in bf16. In tf32 a
  /// lane's columns 2t and 2t + 1 stand for K indices t and t + 4, in the right operand too.
  void multiplyWeights(Thread& thread, const PlacedTile& placed, const Index& stage,
                       const Matmul& matmul, std::vector<Score>& scores, Values& sums) const {
    KernelBuilder& kernel = thread.kernel;
    const OperandTile& tile = placed.tile;
    Index base = stage + placed.offset;
    bool isBf16 = precision == Precision::Bf16;
    auto [quad, quadLane] = thread.divide(thread.laneIndex, 4);
    for (int64_t column = 0; column < 2 * std::ssize(scores); column += isBf16 ? 16 : 8) {
      auto getWeight = [&](int64_t index) {
        return scores[column / 2 + index].emitIndex(matmul.weight, 0);
      };
      Values left;
      for (int64_t index : seq(4))
        left.push_back(isBf16 ? kernel.packOperand({getWeight(2 * index), getWeight(2 * index + 1)})
                              : kernel.packOperand(getWeight(index % 2 * 2 + index / 2)));
      for (int64_t line = 0; line < width.count; line += 16) {
        Values right = isBf16 ? tile.layout.loadFragment(thread, base, !tile.isKMajor, line, column)
                              : Values();
        for (int64_t index : seq(isBf16 ? 0 : 4))
          right.push_back(kernel.packOperand(
              kernel.load(kernel.builder.getF32Type(),
                          tile.getAddress(thread, base, quadLane * 2 + (column + index / 2),
                                          quad + (line + index % 2 * 8)))));
        kernel.multiplyFragments(precision, left, right, MutableArrayRef(sums).slice(line / 2, 8));
      }
    }
  }

  void storeRow(Thread& thread, int64_t row, const Index& quadLane, const Sums& sums,
                Value isValid) const {
    KernelBuilder& kernel = thread.kernel;
    if (maximum) thread.setValue(ReduceOp(maximum).getResult(), sums.maxima[row]);
    for (auto [reduction, partial] : zip(rowSums, sums.rowSums)) {
      Value total = partial[row];
      for (int64_t mask : {1, 2})
        total = kernel.create<arith::AddFOp>(total, kernel.shuffleXor(total, mask));
      thread.setValue(ReduceOp(reduction).getResult(), total);
    }
    SmallVector<StoreOp> statisticStores, resultStores;
    for (StoreOp store : stages.finalStores)
      (info.getLoops(store) & getLoopBit(width.loops.back()) ? resultStores : statisticStores)
          .push_back(store);
    thread.storeIf(thread.conjoin(isValid, thread.isLess(quadLane, 1)), statisticStores);
    kernel.emitIf(isValid, [&] {
      for (int64_t column = 0; column < width.count; column += 8)
        for (int64_t offset = 0; offset < 2; offset += tiling.lanes) {
          Thread at = thread;
          at.seek(width, (quadLane * 2 + (column + offset)) / tiling.lanes, tiling.lanes);
          for (auto [matmul, fragment] : zip(matmuls, sums.fragments)) {
            ArrayRef values = ArrayRef(fragment).slice(column / 2 + 2 * row + offset, tiling.lanes);
            at.setValue(matmul.result, tiling.lanes == 1
                                           ? values[0]
                                           : kernel.create<vector::FromElementsOp>(
                                                 VectorType::get(2, values[0].getType()), values));
          }
          at.emitStores(resultStores, at.origin);
        }
    });
  }

  Precision precision;
  ReductionStages stages;
  SmallVector<Contraction, 2> contractions;
  SmallVector<Matmul, 2> matmuls;
  SmallVector<ReduceOp, 1> rowSums;
  ReduceOp maximum;
  LoopGroup batch, rows, columns, depth, width;
  std::pair<int64_t, int64_t> band;  ///< The least and greatest column − row that count.
};

}  // namespace

std::unique_ptr<Emitter> createAttentionEmitter(const NestInfo& info, Precision precision) {
  return std::make_unique<AttentionEmitter>(info, precision);
}

}  // namespace onnxc::cuda
