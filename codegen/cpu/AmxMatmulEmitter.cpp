// Registers tmm0 to tmm3 hold the sums, tmm4 and tmm5 rows of A, and tmm6 and tmm7 columns of B.
// All blocks of a kernel have one shape: the last along a loop moves back to overlap its neighbour,
// so that no tile is read from beyond an operand.
#include "codegen/cpu/AmxMatmulEmitter.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {
namespace {

constexpr int64_t wordBytes = 4, tileRowBytes = amxTileSide * wordBytes;
/// With fewer rows or words, a tile instruction does little more than a few vector ones.
constexpr int64_t minAmxRows = 4, minAmxDepth = 4;

int64_t getSumTile(int64_t row, int64_t column) { return 2 * row + column; }
int64_t getRowTile(int64_t row) { return 4 + row; }
int64_t getColumnTile(int64_t column) { return 6 + column; }

/// A and B.
std::pair<const Access*, const Access*> getAmxOperands(const NestInfo& info, int64_t columnLoop) {
  bool isSwapped = info.matmulOperands[0]->loops & getLoopBit(columnLoop);
  return {info.matmulOperands[isSwapped], info.matmulOperands[!isSwapped]};
}

/// One step of a block takes about as long as one word does with vector instructions.
int64_t chooseAmxDepth(int64_t extent, bool isBounded) {
  int64_t best = std::min(extent, amxTileSide);
  auto countSteps = [&](int64_t depth) { return extent / depth + extent % depth; };
  for (int64_t depth = best; depth >= minAmxDepth && !isBounded; --depth)
    if (countSteps(depth) < countSteps(best)) best = depth;
  return best;
}

}  // namespace

std::optional<AmxShape> chooseAmxShape(const NestInfo& info, std::optional<int64_t> vectorLoop,
                                       LoopSet pinnedLoops) {
  if (!vectorLoop || info.isSerial(*vectorLoop) || info.matmulOperands.empty() ||
      !ReduceOp(info.reductions[0]).getInput().getDefiningOp<DotOp>() ||
      any_of(info.accesses, [&](const Access& access) {
        return access.isStore() && (info.getLoops(access.op) & info.serial);
      }))
    return std::nullopt;
  auto [a, b] = getAmxOperands(info, *vectorLoop);
  if (a->getStride(*vectorLoop) != 0 || b->getStride(*vectorLoop) != 1) return std::nullopt;

  std::optional<int64_t> rowLoop, depthLoop;
  for (int64_t loop : seq(info.getNumLoops())) {
    if (info.isSerial(loop) && a->getStride(loop) == 1 && b->getStride(loop) > 0 &&
        info.extents[loop] >= (depthLoop ? info.extents[*depthLoop] : minAmxDepth))
      depthLoop = loop;
    if (!info.isSerial(loop) && a->getStride(loop) > 0 && b->getStride(loop) == 0 &&
        !(pinnedLoops & getLoopBit(loop)) &&
        info.extents[loop] >= (rowLoop ? info.extents[*rowLoop] : minAmxRows))
      rowLoop = loop;
  }
  if (!rowLoop || !depthLoop) return std::nullopt;

  int64_t rowCount = info.extents[*rowLoop], columnCount = info.extents[*vectorLoop];
  int64_t rowTiles = rowCount > amxTileSide ? 2 : 1;
  // The blocks are as even as they can be, so 56 rows become two blocks of two tiles of 14.
  int64_t tileCount = divideCeilSigned(rowCount, rowTiles * amxTileSide) * rowTiles;
  bool isBounded = any_of(
      info.bounds, [&](BoundOp bound) { return info.getLoops(bound) & getLoopBit(*depthLoop); });
  return AmxShape{.rowLoop = *rowLoop,
                  .columnLoop = *vectorLoop,
                  .depthLoop = *depthLoop,
                  .rows = std::min(divideCeilSigned(rowCount, tileCount), rowCount / rowTiles),
                  .columns = std::min(columnCount, amxTileSide),
                  .depth = chooseAmxDepth(info.extents[*depthLoop], isBounded),
                  .rowTiles = rowTiles,
                  .columnTiles = columnCount >= amxBlockSide ? 2 : 1};
}

AmxMatmulEmitter::AmxMatmulEmitter(ImplicitLocOpBuilder& builder, const NestInfo& info,
                                   const AmxShape& shape)
    : shape(shape), builder(builder), info(info) {
  // The padding lanes of the last register lie beyond the block.
  sums = emitStackBuffer(amxBlockSide * amxBlockSide * wordBytes + tileRowBytes);
  emitConfiguration();
}

/// Byte 0 is the palette. Each tile's bytes per row are a 16-bit integer from byte 16 on, and its
/// rows are a byte from byte 48 on. Everything else is zero.
void AmxMatmulEmitter::emitConfiguration() {
  constexpr int64_t configurationBytes = 64, rowBytesOffset = 16, rowsOffset = 48;
  std::array<int8_t, configurationBytes> bytes{1};
  auto setShape = [&](int64_t tile, int64_t rows, int64_t words) {
    bytes[rowBytesOffset + 2 * tile] = static_cast<int8_t>(words * wordBytes);
    bytes[rowsOffset + tile] = static_cast<int8_t>(rows);
  };
  for (int64_t row : seq(shape.rowTiles))
    for (int64_t column : seq(shape.columnTiles)) {
      setShape(getSumTile(row, column), shape.rows, shape.columns);
      setShape(getRowTile(row), shape.rows, shape.depth);
      setShape(getColumnTile(column), shape.depth, shape.columns);
    }
  Value configuration = emitStackBuffer(configurationBytes);
  auto type = VectorType::get(configurationBytes, builder.getI8Type());
  builder.create<LLVM::StoreOp>(
      builder.create<arith::ConstantOp>(DenseElementsAttr::get(type, ArrayRef<int8_t>(bytes))),
      configuration, tileRowBytes);
  emitInstruction("ldtilecfg", {}, configuration);
}

void AmxMatmulEmitter::beginBlock(const TileEmitter& tile) {
  firstRow = tile.getStart(shape.rowLoop) + tile.getSize(shape.rowLoop) - shape.getBlockRows();
  firstColumn =
      tile.getStart(shape.columnLoop) + tile.getSize(shape.columnLoop) - shape.getBlockColumns();
  for (int64_t row : seq(shape.rowTiles))
    for (int64_t column : seq(shape.columnTiles))
      emitInstruction("tilezero", getSumTile(row, column));
}

void AmxMatmulEmitter::emitStep(TileEmitter tile) {
  auto [a, b] = getAmxOperands(info, shape.columnLoop);
  auto loadTile = [&](int64_t number, const Access& operand, int64_t strideLoop) {
    Value address = tile.emitAddress(operand, Slot(info.getNumLoops()));
    emitInstruction("tileloadd64", number,
                    {address, emitInteger(operand.getStride(strideLoop).value_or(0) * wordBytes)});
  };
  for (int64_t row : seq(shape.rowTiles)) {
    tile.seekLoop(shape.rowLoop, firstRow + row * shape.rows, shape.rows);
    loadTile(getRowTile(row), *a, shape.rowLoop);
    for (int64_t column : seq(shape.columnTiles)) {
      tile.seekLoop(shape.columnLoop, firstColumn + column * shape.columns, shape.columns);
      if (row == 0) loadTile(getColumnTile(column), *b, shape.depthLoop);
      emitInstruction("tdpbf16ps",
                      {getSumTile(row, column), getRowTile(row), getColumnTile(column)});
    }
  }
}

void AmxMatmulEmitter::endBlock() {
  for (int64_t row : seq(shape.rowTiles))
    for (int64_t column : seq(shape.columnTiles)) {
      Value address =
          emitSumAddress(emitInteger(row * shape.rows * amxBlockSide + column * shape.columns));
      emitInstruction("tilestored64", getSumTile(row, column),
                      {address, emitInteger(amxBlockSide * wordBytes)});
    }
}

Value AmxMatmulEmitter::loadSum(TileEmitter& tile, const Slot& slot) {
  Index row = tile.getStart(shape.rowLoop) + slot[shape.rowLoop] - firstRow;
  Index column = tile.getStart(shape.columnLoop) + slot[shape.columnLoop] - firstColumn;
  return builder.create<LLVM::LoadOp>(VectorType::get(amxTileSide, builder.getF32Type()),
                                      emitSumAddress(tile.emitIndex(row * amxBlockSide + column)),
                                      wordBytes);
}

void AmxMatmulEmitter::emitRelease() { emitInstruction("tilerelease", {}); }

void AmxMatmulEmitter::emitInstruction(StringRef name, ArrayRef<int64_t> tiles,
                                       ValueRange operands) {
  auto arguments = map_to_vector(tiles, [&](int64_t tile) -> Value {
    return builder.create<arith::ConstantOp>(builder.getI8IntegerAttr(static_cast<int8_t>(tile)));
  });
  append_range(arguments, operands);
  builder.create<LLVM::CallIntrinsicOp>(builder.getStringAttr("llvm.x86." + name), arguments);
}

Value AmxMatmulEmitter::emitInteger(int64_t value) {
  return builder.create<arith::ConstantOp>(builder.getI64IntegerAttr(value));
}

Value AmxMatmulEmitter::emitStackBuffer(int64_t bytes) {
  return builder.create<LLVM::AllocaOp>(builder.getType<LLVM::LLVMPointerType>(),
                                        builder.getI8Type(), emitInteger(bytes), tileRowBytes);
}

Value AmxMatmulEmitter::emitSumAddress(Value offset) {
  return builder.create<LLVM::GEPOp>(sums.getType(), builder.getF32Type(), sums, offset);
}

}  // namespace onnxc::cpu
