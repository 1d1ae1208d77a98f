// Matrices in shared memory: their layout, the copies that fill them, and their MMA fragments.
#pragma once

#include "codegen/cuda/Thread.h"

namespace onnxc::cuda {

/// [outerSize][innerSize], in panels of rows of at most 128 bytes. Within a row, units of
/// `swizzleBytes` are permuted by the row's index, so that a column spans all banks.
struct SharedLayout {
  int64_t outerSize, innerSize, elementBytes;
  int64_t swizzleBytes = 16;

  int64_t getRowBytes() const;
  int64_t getPanelBytes() const { return outerSize * getRowBytes(); }
  int64_t getBytes() const;
  /// `base` is in bytes, and a multiple of 1,024 where wgmma reads the matrix.
  Value getAddress(Thread& thread, const Index& base, const Index& outer, const Index& inner) const;

  /// The registers of mma's A operand for the 16 lines from `line` and 32 bytes of K from `k`.
  Values loadFragment(Thread& thread, const Index& base, bool isKMajor, const Index& line,
                      const Index& k) const;
};

/// One axis of a tile: the loops that it counts through.
struct TileAxis {
  LoopGroup loops;
  int64_t size;
  /// Past the end of the loops it holds zeros. Otherwise it repeats the last element.
  bool padsWithZeros;
};

/// Loaded values that have yet to be stored in shared memory.
class PendingCopies {
 public:
  void add(Value condition, Value value, Value address) {
    copies.push_back({condition, value, address});
  }
  void finish(KernelBuilder& kernel);

 private:
  SmallVector<std::array<Value, 3>> copies;
};

/// A tile of what one load reads. Its inner axis is the one that is contiguous in global memory.
class OperandTile {
 public:
  /// `k` is the axis that a matmul sums over.
  OperandTile(const kernel::NestInfo& info, const kernel::Access& access, const TileAxis& lines,
              const TileAxis& k, int64_t elementBytes);

  /// Starts the block's copy of the tile with these indices along the two axes. It uses cp.async
  /// where the architecture, the alignment and the type allow, and otherwise registers.
  void startCopy(Thread& thread, const Index& base, const Index& lineTile, const Index& kTile,
                 PendingCopies& pending) const;
  bool canCopyAsync() const;

  Value getAddress(Thread& thread, const Index& base, const Index& line, const Index& k) const {
    return layout.getAddress(thread, base, isKMajor ? line : k, isKMajor ? k : line);
  }

  bool isKMajor;
  SharedLayout layout;

 private:
  const kernel::Access* access;
  TileAxis outer, inner;
  int64_t vectorWidth = 1;
  bool isReread;  ///< As a convolution's overlapping windows are.
};

}  // namespace onnxc::cuda
