// Runs one block of a kernel on the host: a fiber for each thread, resumed in shuffled order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace onnxc::emulator {

/// The device's allocations, from address to size.
using Allocations = std::map<uintptr_t, size_t>;
bool isAllocated(const Allocations& allocations, uintptr_t address, size_t bytes);

struct HostKernel {
  void (*entry)(const uint64_t* parameters);
  size_t parameters;
  size_t maxSharedBytes = 48 << 10;
};

struct Launch {
  const HostKernel* kernel;
  std::vector<uint64_t> parameters;
  unsigned blockCount, threadCount;
  size_t sharedBytes;
  bool isProgrammatic = false;  ///< It may start before the previous kernel has ended.
};

/// Returns the description of a fault, or an empty string.
std::string runBlock(const Launch& launch, unsigned block, const Allocations& allocations);

//===- What kernels call ---------------------------------------------------------------------===//

uint32_t roundToBf16(uint32_t bits);
std::byte* getSharedMemory();
void checkGlobal(uintptr_t address, uint64_t bytes, uint64_t alignment, uint64_t isStore);
void checkShared(uintptr_t address, uint64_t bytes, uint64_t alignment, uint64_t isStore);

/// wgmma with `accumulatorCount` floats in `words`, and then two matrix descriptors.
void multiplyInWarpgroup(uint32_t* words, uint64_t accumulatorCount, uint64_t transposesA,
                         uint64_t transposesB);

/// Takes an intrinsic's operands, packed in `words`, and leaves its results there.
using Intrinsic = void (*)(uint32_t* words);
/// Null if there is none for this name, which lacks its `llvm.nvvm.`.
Intrinsic findIntrinsic(std::string_view name);

}  // namespace onnxc::emulator
