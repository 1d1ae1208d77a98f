// The descriptor of a model in C++ source, with the static memory for its instances.
#pragma once

#include "runtime/abi/Abi.h"

// The instances that `onnxc_create` can make without memory from the caller.
#ifndef ONNXC_INSTANCES
#define ONNXC_INSTANCES (__STDC_HOSTED__ ? 8 : 1)
#endif
// Each instance's capacity for a trainer's preprocessing JSON.
#ifndef ONNXC_NOTE_BYTES
#define ONNXC_NOTE_BYTES (__STDC_HOSTED__ ? 1 << 16 : 256)
#endif
// 0 omits each instance's buffer for `onnxc_save_memory`.
#ifndef ONNXC_SAVES_TO_MEMORY
#define ONNXC_SAVES_TO_MEMORY 1
#endif

#if __STDC_HOSTED__
#include <atomic>
#endif

namespace onnxc::runtime {

#if __STDC_HOSTED__
using SlotFlag = std::atomic<bool>;
#else
struct SlotFlag {
  bool exchange(bool value) {
    bool previous = isSet;
    isSet = value;
    return previous;
  }
  bool isSet;
};
#endif

/// Negative, so that a compiled library's API rejects the descriptor.
inline constexpr int64_t sourceVersion = -abi::version;

template <void (*Function)(uint8_t* arena)>
void callProgram(uint8_t* arena, const int64_t*, int64_t, int64_t, uint8_t*) {
  Function(arena);
}

/// In C++ source a program is one function, so its `abi::Program` has this one launch.
template <void (*Function)(uint8_t* arena)>
constexpr abi::Launch programLaunch{callProgram<Function>, {}, 1, "", 0, 0, nullptr, nullptr, {}};

constexpr size_t alignSize(size_t byteCount) { return (byteCount + 63) / 64 * 64; }

// An instance's memory holds the instance object, the preprocessing, the arena and the save buffer.
inline constexpr size_t preprocessingOffset = 640;
inline constexpr size_t arenaOffset = preprocessingOffset + alignSize(ONNXC_NOTE_BYTES);

constexpr size_t getSaveBufferOffset(size_t arenaBytes) {
  return arenaOffset + alignSize(arenaBytes + size_t{abi::arenaAlignment});
}

constexpr size_t getInstanceBytes(size_t arenaBytes, size_t maxSavedBytes) {
  constexpr size_t maxEscapedBytes = 6 * size_t{ONNXC_NOTE_BYTES};
  return getSaveBufferOffset(arenaBytes) +
         (ONNXC_SAVES_TO_MEMORY ? alignSize(maxSavedBytes + maxEscapedBytes) : 0);
}

/// At most 1 GiB in all, since linkers reject more than 2 GiB of static memory.
constexpr size_t getSlotCount(size_t instanceBytes) {
  size_t maxCount = (size_t{1} << 30) / instanceBytes;
  return maxCount < size_t{ONNXC_INSTANCES} ? maxCount : size_t{ONNXC_INSTANCES};
}

}  // namespace onnxc::runtime

struct onnxc_descriptor {
  onnxc::abi::Model model;
  size_t instanceBytes;
  uint8_t* slots;
  onnxc::runtime::SlotFlag* isSlotTaken;
};
