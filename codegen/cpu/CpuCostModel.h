// The figures of a typical x86-64 core that more than one of the CPU's passes uses.
#pragma once

#include <cstdint>

namespace onnxc::cpu {

inline constexpr int64_t cacheLineElements = 16, cacheLineBf16Elements = 32;
/// The floats in a 512 KiB L2 cache.
inline constexpr int64_t l2Elements = 1 << 17;
/// What can stay in L1, and in L2, while another operand streams through.
inline constexpr int64_t l1ResidentBytes = 20 << 10, l2ResidentBytes = 256 << 10;
/// A weight from this size, such as an embedding table, is always read from beyond L2.
inline constexpr int64_t minLargeWeightElements = 8 * l2Elements;

/// A heavy kernel has a task for each of this many threads.
inline constexpr int64_t maxBusyThreads = 64;

/// The slices of a `kernel.batch_tile`. With fewer, two threads would share them unevenly.
inline constexpr int64_t minBatchSlices = 16, maxBatchSlices = 64;

}  // namespace onnxc::cpu
