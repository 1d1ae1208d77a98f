// The mapping from a buffer's indices to offsets in memory.
#pragma once

#include "dialects/kernel/Nest.h"

namespace onnxc {

/// Each axis is split into dimensions, each with a stride. That covers row-major, channels-last,
/// transposed, blocked and padded memory.
class BufferLayout {
 public:
  static BufferLayout getRowMajor(ArrayRef<int64_t> shape);
  /// A matrix split into row-major panels of `width` columns.
  static BufferLayout getPanels(ArrayRef<int64_t> shape, int64_t width);
  /// The layout that `access` walks sequentially when the innermost loops nest as in `order`.
  static BufferLayout fromAccess(const kernel::Access& access, ArrayRef<int64_t> order);

  /// Aligns each long row to a cache line. With `avoidsConflicts`, also pads strides that would map
  /// onto few cache sets: those of rows, and of each axis that `isSliced`, as a concat's is.
  void padRows(int64_t lineElements, ArrayRef<bool> isSliced, bool avoidsConflicts);

  kernel::Index flattenIndices(ArrayRef<kernel::Index> indices) const;
  int64_t getSize() const;
  /// Alternating sizes and strides, most significant first, as the runtime's layouts have them.
  SmallVector<int64_t> getSizesAndStrides() const;

 private:
  struct Dimension {
    size_t axis;
    int64_t unit;  ///< Index i maps to ⌊i / unit⌋ mod size.
    int64_t size;
    bool isLeading;  ///< The most significant of its axis.
    int64_t stride = 0;
  };

  void packDensely();

  SmallVector<Dimension> dimensions;  // From the outermost in memory to the innermost.
};

}  // namespace onnxc
