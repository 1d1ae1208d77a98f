// What the target-independent passes need to know about a target.
#pragma once

#include <cstdint>

namespace onnxc {

struct TargetInfo {
  /// Attention is split into blocks of at least this many queries, to skip masked scores.
  int64_t minAttentionBlockQueries;
  /// Up to this head size the back end fuses attention, which is then left in one block.
  int64_t maxFusedHeadSize;
  /// The logits of a large vocabulary are computed in chunks of at least this many rows.
  int64_t minLogitChunkRows;
  /// A float tensor of this size no longer stays in the cache, so fusion recomputes more of it.
  int64_t minUncachedElements;
  /// The back end runs `kernel-infer-bounds`, without which packing sequences would save nothing.
  bool boundsLoops = false;
  /// An elementwise pass costs little beside a matmul, so it is repeated to save memory.
  bool recomputesCheapActivations = false;
};

}  // namespace onnxc
