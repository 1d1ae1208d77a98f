// Copies elements between row-major order and a tiled layout, one block at a time.
#pragma once

#include "runtime/portable/Streams.h"

namespace onnxc::runtime {

using Layout = abi::List<abi::LayoutDimension>;

/// Calls `visit(offset, innermost)` for each run of the innermost dimension, in row-major order.
template <typename Visit>
void forEachRun(Layout layout, int64_t offset, const Visit& visit) {
  if (layout.count <= 1)
    return visit(offset, layout.count == 0 ? abi::LayoutDimension{1, 1} : *layout.items);
  for (int64_t i = 0; i < layout.items->size; ++i)
    forEachRun({layout.items + 1, layout.count - 1}, offset + i * layout.items->stride, visit);
}

/// Strides count elements of `elementBytes`, which is 1, 2, 4 or 8.
inline void copyRun(const uint8_t* from, int64_t fromStride, uint8_t* to, int64_t toStride,
                    int64_t count, int64_t elementBytes) {
  auto copyAs = [=](auto element) {
    constexpr int64_t bytes = sizeof element;
    for (int64_t i = 0; i < count; ++i)
      copyBytes(to + i * toStride * bytes, from + i * fromStride * bytes, bytes);
  };
  if (fromStride == 1 && toStride == 1) return copyBytes(to, from, count * elementBytes);
  switch (elementBytes) {
    case 1: return copyAs(uint8_t{});
    case 2: return copyAs(uint16_t{});
    case 4: return copyAs(uint32_t{});
    default: return copyAs(uint64_t{});
  }
}

/// Writes the elements in row-major order, at most `blockSize` in each call of `out`.
inline void gatherElements(const void* strided, Layout layout, int64_t elementBytes, Writer out) {
  alignas(8) uint8_t block[8 * blockSize];
  int64_t filledCount = 0;
  forEachRun(layout, 0, [&](int64_t offset, abi::LayoutDimension run) {
    for (int64_t count = 0; run.size > 0; run.size -= count, offset += count * run.stride) {
      count = min(run.size, blockSize - filledCount);
      copyRun(static_cast<const uint8_t*>(strided) + offset * elementBytes, run.stride,
              block + filledCount * elementBytes, 1, count, elementBytes);
      filledCount = (filledCount + count) % blockSize;
      if (filledCount == 0) out(block, blockSize * elementBytes);
    }
  });
  if (filledCount > 0) out(block, filledCount * elementBytes);
}

/// `getBlock(index)` returns the row-major elements from `index` on, up to `blockSize` of them.
/// The layout's padding is not written, so it stays zero.
inline void scatterElements(void* strided, Layout layout, int64_t elementBytes,
                            FunctionRef<const void*(int64_t index)> getBlock) {
  const uint8_t* block = nullptr;
  int64_t index = 0;
  forEachRun(layout, 0, [&](int64_t offset, abi::LayoutDimension run) {
    for (int64_t count = 0; run.size > 0; run.size -= count, offset += count * run.stride) {
      int64_t usedCount = index % blockSize;
      if (usedCount == 0) block = static_cast<const uint8_t*>(getBlock(index));
      count = min(run.size, blockSize - usedCount);
      copyRun(block + usedCount * elementBytes, 1,
              static_cast<uint8_t*>(strided) + offset * elementBytes, run.stride, count,
              elementBytes);
      index += count;
    }
  });
}

}  // namespace onnxc::runtime
