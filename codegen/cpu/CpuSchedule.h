// How a CPU runs a nest: what stays in registers, the order of the loops, and the tasks.
#pragma once

#include "codegen/TileEmitter.h"
#include "codegen/cpu/AmxMatmulEmitter.h"
#include "codegen/cpu/CpuTarget.h"

namespace onnxc::cpu {

struct Schedule : Tiling {
  /// From the outermost to the innermost.
  SmallVector<int64_t> parallelOrder, serialOrder;
  /// For each loop, the number of tiles in one iteration.
  SmallVector<int64_t> unroll;
  /// The registers of a tile that go through a long dependency chain in lockstep.
  size_t interleaveCount = 1;
  /// If set, `tile` is the block that AMX sums at once, which then goes through smaller tiles.
  std::optional<AmxShape> amx;

  /// Prefetches what `access` will touch `distance` iterations of `loop` later.
  struct Prefetch {
    Operation* access;
    int64_t loop;
    int64_t distance;
  };
  SmallVector<Prefetch> tilePrefetches, iterationPrefetches;

  /// A task is a box of tiles. Its index is a mixed-radix number with a digit for each partitioned
  /// loop, most significant first, so that a thread's consecutive tasks share the first loop's
  /// range.
  struct Partition {
    int64_t loop;
    int64_t count;
  };
  SmallVector<Partition> partitions;

  int64_t countTasks() const;
};

/// What is known about a kernel from its launches.
struct KernelUsage {
  bool isParallel = false;
  /// The arguments that many launches share, as a recurrence's steps do their weights. Every core
  /// soon has a copy of those.
  SmallVector<unsigned> sharedArguments;
};

/// The first partition of a batch-tiled nest is the slice.
Schedule createSchedule(kernel::NestOp nest, RegisterFile registers, const KernelUsage& usage);

}  // namespace onnxc::cpu
