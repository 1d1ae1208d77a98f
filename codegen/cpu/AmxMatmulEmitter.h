// Sums a block of a bfloat16 matmul's results in AMX's tile registers, into a buffer on the stack.
#pragma once

#include "codegen/TileEmitter.h"

namespace onnxc::cpu {

/// A tile register has at most 16 rows of 16 words, and a block at most 2×2 tiles of results.
inline constexpr int64_t amxTileSide = 16, amxBlockSide = 2 * amxTileSide;

/// C[m, n] = Σ dot(A[m, k], B[k, n]), where A and B hold words of two bfloat16 elements.
struct AmxShape {
  int64_t rowLoop, columnLoop, depthLoop;
  int64_t rows, columns, depth;  ///< Of one tile; `depth` counts words.
  int64_t rowTiles, columnTiles;

  int64_t getBlockRows() const { return rows * rowTiles; }
  int64_t getBlockColumns() const { return columns * columnTiles; }
};

/// Null unless the nest is a `kernel.dot` of suitable operands. `pinnedLoops` may not be tiled.
std::optional<AmxShape> chooseAmxShape(const kernel::NestInfo& info,
                                       std::optional<int64_t> vectorLoop,
                                       kernel::LoopSet pinnedLoops);

class AmxMatmulEmitter {
 public:
  /// Loads the tile configuration. `builder` must be in the kernel's entry block.
  AmxMatmulEmitter(ImplicitLocOpBuilder& builder, const kernel::NestInfo& info,
                   const AmxShape& shape);

  /// Zeroes the sums of the block that covers `tile`.
  void beginBlock(const TileEmitter& tile);
  /// Adds `shape.depth` words of K, from the position that `tile` has in the serial loops.
  void emitStep(TileEmitter tile);
  /// Stores the block's sums.
  void endBlock();
  /// The sums for one register of a `tile` within the block.
  Value loadSum(TileEmitter& tile, const Slot& slot);
  /// Returns the tile registers to their initial state, which context switches need not save.
  void emitRelease();

  const AmxShape shape;

 private:
  void emitConfiguration();
  void emitInstruction(StringRef name, ArrayRef<int64_t> tiles, ValueRange operands = {});
  Value emitInteger(int64_t value);
  Value emitStackBuffer(int64_t bytes);
  Value emitSumAddress(Value offset);

  ImplicitLocOpBuilder& builder;
  const kernel::NestInfo& info;
  Value sums;  ///< [amxBlockSide, amxBlockSide] floats.
  kernel::Index firstRow, firstColumn;
};

}  // namespace onnxc::cpu
