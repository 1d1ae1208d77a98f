// `cpu-expand-contractions`: chooses cache blocking, split-K, and each convolution's algorithm.
#include <numeric>

#include "codegen/cpu/CpuCostModel.h"
#include "codegen/cpu/CpuPasses.h"
#include "codegen/cpu/Winograd.h"
#include "compiler/fusion/ExpandContractions.h"

using namespace onnxc::layer;

namespace onnxc::cpu {

#define GEN_PASS_DEF_CPUEXPANDCONTRACTIONS
#include "codegen/cpu/CpuPasses.h.inc"

namespace {

/// Of K, or of N: the operands of a register tile then stay in the cache.
constexpr int64_t blockLength = 1024;
/// A shorter chunk of K would not amortize loading and storing its accumulators.
constexpr int64_t minChunkDepth = 128;
/// Each chunk of a weight gradient adds a copy of that gradient to L2.
constexpr int64_t maxGradientChunks = 8;

int64_t countMatmulChunks(int64_t depth, int64_t resultCount, int64_t smallerOperandSize) {
  // Split K when both operands are much larger than the result, so that each core reduces rows that
  // are in its L2. An unsplit sum keeps the weight update in its epilogue.
  constexpr int64_t minOperandRatio = 3, maxLocalityChunks = 32;
  int64_t count =
      std::min({depth / minChunkDepth, smallerOperandSize / (minOperandRatio * resultCount),
                maxLocalityChunks});
  // A tile's operands would overflow L2 at this depth.
  constexpr int64_t minUncachedDepth = 4096, cachedDepth = 512;
  constexpr int64_t maxPartialElements = 1 << 21, maxChunks = 256;
  if (depth < minUncachedDepth) return count;
  return std::max(count,
                  std::min({depth / cachedDepth, maxPartialElements / resultCount, maxChunks}));
}

/// A large reduction with few results is split so that every thread has work.
int64_t countReductionChunks(Tensor x, AxesRef axes, int64_t length) {
  constexpr int64_t minParallelRows = 8, maxResults = 4096;
  constexpr int64_t minChunkLength = 32, minChunkElements = 1 << 14, maxChunks = 64;
  if (countElements(x.shape().take_front(axes.front())) >= minParallelRows ||
      x.size() / length > maxResults || x.size() < l2Elements)
    return 1;
  return std::min({length / minChunkLength, x.size() / minChunkElements, maxChunks});
}

/// At most `count`, such that chunks take whole leading axes and a divisor of the next one.
int64_t alignChunkCount(ShapeRef sizes, int64_t count, bool mayMergeAxes) {
  int64_t leading = 1;
  for (; sizes.size() > 1 && sizes.front() <= count; sizes = sizes.drop_front()) {
    count /= sizes.front();
    leading *= sizes.front();
  }
  int64_t size = sizes.front();
  while (size % count != 0) --count;
  // The axis may merge two that are apart in memory, such as time and batch. A chunk that ends
  // inside the inner one, which is commonly a power of two, would leave a division in the loop.
  constexpr int64_t maxInnerSize = 64;
  for (int64_t fewer = count; mayMergeAxes && fewer > 1 && 2 * fewer >= count; --fewer)
    if (size % (fewer * std::gcd(size, maxInnerSize)) == 0) return leading * fewer;
  return leading * count;
}

/// Phases multiply zeros beyond the edges, and where the stride does not divide the filter's size.
bool isCol2imFaster(ConvOp op) {
  constexpr int64_t multipliesPerStore = 16;  // The cost of storing an element and adding it later.
  constexpr int64_t maxOverlaps = 16;         // Each takes code, and as much memory as the result.
  auto [x, w, y] = getConvShapes(op);
  int64_t coveredCount = 1, tapCount = 1;
  for (auto [axis, stride] : enumerate(op.getStrides())) {
    coveredCount *= divideCeilSigned(x[2 + axis], stride) * stride;
    tapCount *= getPhaseTaps(op, axis).count;
  }
  int64_t usefulCount = countElements(y.drop_front(2)) * countElements(w.drop_front(2));
  int64_t wastedCount = (coveredCount * tapCount - usefulCount) * (w[0] / op.getGroups());
  return wastedCount > multipliesPerStore * usefulCount && tapCount <= maxOverlaps;
}

class CpuExpander : public ContractionExpander {
 public:
  explicit CpuExpander(const CpuExpandContractionsOptions& options) : options(options) {}

 private:
  Tensor expandReduction(Combiner combiner, Tensor x, AxesRef axes,
                         int64_t minChunkCount) override {
    Shape sizes = selectDims(x.shape(), axes);
    int64_t length = countElements(sizes), operandSize = getSmallerOperandSize(x);
    int64_t count = operandSize ? countMatmulChunks(length, x.size() / length, operandSize)
                                : countReductionChunks(x, axes, length);
    constexpr int64_t maxSumLength = 1 << 16;  // A longer float32 sum loses its later addends.
    count = std::max({count, minChunkCount, length / maxSumLength, int64_t{1}});
    return reduceInChunks(combiner, x, axes, alignChunkCount(sizes, count, minChunkCount > 1));
  }

  Tensor expandMatmul(Tensor lhs, Tensor rhs) override {
    int64_t depth = lhs.dim(-1), columns = rhs.dim(-1), last = rhs.rank() - 1;
    auto sliceBlock = [](Tensor x, int64_t axis, int64_t start) {
      return sliceAxis(x, axis, start, std::min(blockLength, x.dim(axis) - start));
    };
    // The blocks of K share one kernel, which adds to the previous block's result.
    if (depth > 3 * blockLength && lhs.size() / depth * columns >= l2Elements) {
      Tensor total;
      for (int64_t k = 0; k < depth; k += blockLength) {
        Tensor lhsBlock = sliceBlock(lhs, last, k);
        total = accumulateEagerly(total, expandMatmul(lhsBlock, sliceBlock(rhs, last - 1, k)));
      }
      return total;
    }
    // A vocabulary is seldom a multiple of the panel width, but all blocks except the last are.
    if (rhs.getDefiningOp<TransposeOp>() && columns > 8 * blockLength &&
        columns % options.panelWidth != 0) {
      SmallVector<Tensor> blocks;
      for (int64_t n = 0; n < columns; n += blockLength)
        blocks.push_back(expandMatmul(lhs, sliceBlock(rhs, last, n)));
      return concat(blocks, last);
    }
    if (lhs.rank() > 2 || !lhs.getDefiningOp<TransposeOp>()) return emitMatmul(lhs, rhs);
    // xᵀ·dy: each core reduces the rows that it computed, if the partial results fit in L2.
    return emitMatmul(
        lhs, rhs,
        std::min({depth / minChunkDepth, l2Elements / (lhs.dim(0) * columns), maxGradientChunks}));
  }

  Tensor expandConv(ConvOp op, Tensor lhs, Tensor rhs) override {
    // Winograd's transforms would amplify bfloat16's rounding error many times.
    if (!options.usesBf16 && winograd::isProfitable(op, options.lanes))
      return emitWinogradConv(op, lhs, rhs);
    if (op.getRole() == ConvRole::InputGradient && isCol2imFaster(op))
      return emitCol2im(op, lhs, rhs);
    if (op.getRole() != ConvRole::WeightGradient) return emitDirectConv(op, lhs, rhs);
    // A tile reads a few channels of each position, but the others occupy the same cache sets.
    auto [x, w, y] = getConvShapes(op);
    int64_t sweptCount = countElements(y) + countElements(y) / y[1] * x[1] * op.getStrides().back();
    return emitDirectConv(op, lhs, rhs,
                          std::min({2 * sweptCount / l2Elements, 4 * l2Elements / countElements(w),
                                    maxGradientChunks}));
  }

  /// One matmul for each output position's contribution to each tap, then sums of the overlaps.
  Tensor emitCol2im(ConvOp op, Tensor dy, Tensor w) {
    ConvLabels l(op);
    ShapeRef x = getShape(op);
    int64_t groups = op.getGroups();
    Tensor columns = emitEinsum({splitAxis(dy, 1, groups), Labels{l.n, l.g, l.f} + l.positions},
                                {splitAxis(w, 0, groups), Labels{l.g, l.f, l.c} + l.taps},
                                Labels{l.n} + l.positions + Labels{l.g} + l.taps + Labels{l.c},
                                {l.f}, Labels{l.n, l.g, l.c} + l.positions + l.taps);
    Shape span(x.take_front(2)), low{0, 0}, high{0, 0};
    for (const auto& [i, stride, dilation, pad] :
         enumerate(op.getStrides(), op.getDilations(), op.getPads())) {
      span.push_back((dy.shape()[2 + i] - 1) * stride + (w.shape()[2 + i] - 1) * dilation + 1);
      low.push_back(-pad);
      high.push_back(x[2 + i] + pad - span.back());
    }
    columns = reshape(columns, concatDims(x.take_front(2), columns.shape().drop_front(3)));
    return padEdges(fold(columns, span, op.getStrides(), op.getDilations()), 0, low, high);
  }

  /// [n, tile row, tile column, c, side, side]
  Tensor unfoldTiles(Tensor x, ShapeRef tileCounts, int64_t side, IntArrayRef pads) {
    ConvGeometry geometry{{winograd::tileSide, winograd::tileSide}, {1, 1}, IntVector(pads)};
    return moveAxis(take(unfoldWindows(x, tileCounts, {side, side}, geometry), 1, 0), 1, 3);
  }

  /// [n, 36, tile row, tile column, c]
  Tensor getTransformedInput(Tensor x, ShapeRef output, IntArrayRef pads) {
    Shape tileCounts{divideCeilSigned(output[2], winograd::tileSide),
                     divideCeilSigned(output[3], winograd::tileSide)};
    Value& cached = transformedInputs[{x.value().getAsOpaquePointer(), tileCounts, Shape(pads)}];
    // Storing a large transform for the weight gradient costs as much as repeating it per slice.
    if (!cached || (x.dim(0) >= minBatchSlices && x.size() >= 2 * l2Elements))
      cached = winograd::transformInput(unfoldTiles(x, tileCounts, winograd::patchSide, pads));
    return x.builder().wrap(cached);
  }

  Tensor emitWinogradConv(ConvOp op, Tensor lhs, Tensor rhs) {
    using namespace winograd;
    enum : int8_t { point, n, row, column, c, f };
    auto [x, w, y] = getConvShapes(op);
    IntArrayRef pads = op.getPads();
    Labels input{n, point, row, column, c}, weights{c, point, f}, output{n, point, row, column, f};
    if (op.getRole() == ConvRole::WeightGradient) {
      Tensor patches = getTransformedInput(lhs, y, pads);
      Tensor tiles =
          transformGradient(unfoldTiles(rhs, patches.shape().slice(2, 2), tileSide, {0, 0}));
      Tensor sums =
          emitEinsum({patches, input}, {tiles, output}, weights, {n, row, column}, weights);
      return transpose(recoverFilter(sums), {1, 0, 2, 3});
    }

    // The input gradient is a convolution too, with the filter reversed and the channels swapped.
    bool isForward = op.getRole() == ConvRole::Forward;
    ShapeRef result = isForward ? y : x;
    Tensor patches =
        getTransformedInput(lhs, result, isForward ? Shape(pads) : Shape{2 - pads[0], 2 - pads[1]});
    Tensor filter =
        transformFilter(isForward ? transpose(rhs, {1, 0, 2, 3}) : reverse(rhs, {2, 3}));
    Tensor tiles =
        recoverOutput(emitEinsum({patches, input}, {filter, weights}, output, {c}, output));
    Tensor padded =
        reshape(transpose(tiles, {0, 3, 1, 4, 2, 5}),
                {result[0], result[1], tiles.dim(1) * tileSide, tiles.dim(2) * tileSide});
    return slice(padded, result, {0, 0, 0, 0}, {1, 1, 1, 1});
  }

  CpuExpandContractionsOptions options;
  std::map<std::tuple<const void*, Shape, Shape>, Value> transformedInputs;
};

struct ExpandContractionsPass : impl::CpuExpandContractionsBase<ExpandContractionsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>())
      CpuExpander({lanes, panelWidth, usesBf16}).expandProgram(program.front());
  }
};

}  // namespace
}  // namespace onnxc::cpu
