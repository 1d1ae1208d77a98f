// The floating-point mode that kernels run in.
#pragma once

#include <stdint.h>

namespace onnxc::runtime {

// Round to nearest, never trap, and flush denormals. Adam's moments decay into denormals, which
// would cost about a hundred cycles for each operation.
#if defined(__GNUC__) && defined(__SSE2__)
inline constexpr uint64_t kernelFloatMode = 0x1F80 | /*FTZ*/ 0x8000 | /*DAZ*/ 0x40;
inline uint64_t getFloatMode() { return __builtin_ia32_stmxcsr(); }
inline void setFloatMode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__GNUC__) && defined(__aarch64__)
inline constexpr uint64_t kernelFloatMode = /*FZ*/ 1 << 24;
inline uint64_t getFloatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void setFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
inline constexpr uint64_t kernelFloatMode = 0;
inline uint64_t getFloatMode() { return 0; }
inline void setFloatMode(uint64_t) {}
#endif

/// Sets `kernelFloatMode` on the calling thread for its lifetime.
class FloatModeScope {
 public:
  FloatModeScope() { setFloatMode(kernelFloatMode); }
  FloatModeScope(const FloatModeScope&) = delete;
  ~FloatModeScope() { setFloatMode(savedMode); }

 private:
  uint64_t savedMode = getFloatMode();
};

}  // namespace onnxc::runtime
