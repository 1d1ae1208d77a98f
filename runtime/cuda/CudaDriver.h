// The CUDA driver API, loaded at run time so that a trainer can start and report a missing driver.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>

#include "runtime/abi/Abi.h"

// The second version of this call needs a newer driver than anything else here.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end);

namespace onnxc::runtime {

/// The address of a driver function. Fails if there is no driver, or it lacks the function.
void* findDriverFunction(const char* name);
void checkDriverCall(CUresult result, const char* name);

// cuda.h renames some functions to their versions, so the name is expanded before it is quoted.
#define ONNXC_QUOTE(name) #name
#define ONNXC_DRIVER(name)                                                          \
  [] {                                                                              \
    static auto* function =                                                         \
        reinterpret_cast<decltype(&(name))>(findDriverFunction(ONNXC_QUOTE(name))); \
    return function;                                                                \
  }()
/// Calls a driver function, and fails if it does.
#define ONNXC_CUDA(name, ...) checkDriverCall(ONNXC_DRIVER(name)(__VA_ARGS__), #name)

/// A GPU's primary context, which a host program that uses CUDA shares.
class CudaContext {
 public:
  /// Fails unless the driver and the GPU can run `model`. For `gpu`, see `ExecutorOptions::gpu`.
  CudaContext(const abi::Model& model, std::optional<int> gpu);
  CudaContext(const CudaContext&) = delete;
  ~CudaContext();

  /// Makes the context current on the calling thread. It does not throw, since destructors use it
  /// after the driver has shut down; driver calls in its scope report the failure.
  class Scope {
   public:
    explicit Scope(const CudaContext& context);
    Scope(const Scope&) = delete;
    ~Scope();

    const bool isActive;
  };

  /// Returns an owner that calls `release(handle)` in this context.
  template <typename Handle, typename Release>
  std::shared_ptr<Handle> wrapHandle(Handle* handle, Release release) const {
    return {handle, [this, release](Handle* owned) {
              // It fails only after an earlier failure, which has been reported.
              if (Scope scope(*this); scope.isActive) release(owned);
            }};
  }

  // These need a `Scope`.
  std::shared_ptr<CUstream_st> createStream() const;
  std::shared_ptr<CUevent_st> createEvent(unsigned flags = CU_EVENT_DISABLE_TIMING) const;
  std::shared_ptr<uint8_t> allocatePinned(int64_t bytes) const;

  CUdevice device = 0;
  int capability = 0;     ///< 90 for sm_90.
  int driverVersion = 0;  ///< 1000 · major + 10 · minor.

 private:
  CUcontext context = nullptr;
};

}  // namespace onnxc::runtime
