// Turns a nest's `kernel.bound`s into run-time trip counts, or else into masks.
#pragma once

#include "codegen/TileEmitter.h"

namespace onnxc::cpu {

/// Removes the bounds that cannot be trip counts with this vector loop, and masks the reductions by
/// those that are mandatory. Returns whether the nest changed.
bool replaceBoundsWithMasks(kernel::NestOp nest, std::optional<int64_t> vectorLoop);

/// How many iterations of `loop` the bounds leave at the tile's position, inside the parallel loops
/// `entered`. Null if no bound applies.
Value emitLimit(ImplicitLocOpBuilder& builder, TileEmitter& tile, const kernel::NestInfo& info,
                int64_t loop, kernel::LoopSet entered);

/// For an i64 that is not negative.
Value emitCeilDiv(ImplicitLocOpBuilder& builder, Value dividend, int64_t divisor);

}  // namespace onnxc::cpu
