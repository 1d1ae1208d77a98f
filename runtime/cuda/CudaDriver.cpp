// Loads the CUDA driver, and checks that it and the GPU can run the model.
#include "runtime/cuda/CudaDriver.h"

#include <dlfcn.h>

#include "runtime/host/Error.h"

namespace onnxc::runtime {
namespace {

constexpr int minDriverVersion = 12000;  // As cuDriverGetVersion counts: 1000 · major + 10 · minor.

}  // namespace

void* findDriverFunction(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail(
        "the model was compiled for CUDA, but NVIDIA's driver (libcuda.so.1) cannot be loaded; "
        "install the driver, or compile with --target cpu");
  void* function = dlsym(library, name);
  if (!function) fail("NVIDIA's driver lacks {}; install a newer driver", name);
  return function;
}

void checkDriverCall(CUresult result, const char* name) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_NO_DEVICE)
    fail("NVIDIA's driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  const char* reason = nullptr;
  ONNXC_DRIVER(cuGetErrorString)(result, &reason);
  fail("the GPU's driver failed in {}: {} (error {})", name, reason ? reason : "unknown",
       static_cast<int>(result));
}

CudaContext::CudaContext(const abi::Model& model, std::optional<int> gpu) {
  ONNXC_CUDA(cuDriverGetVersion, &driverVersion);
  if (driverVersion < minDriverVersion)
    fail("NVIDIA's driver supports CUDA {}.{}, but {}.0 or later is needed; update it",
         driverVersion / 1000, driverVersion % 1000 / 10, minDriverVersion / 1000);
  ONNXC_CUDA(cuInit, 0);
  if (gpu || ONNXC_DRIVER(cuCtxGetDevice)(&device) != CUDA_SUCCESS) {
    int deviceCount = 0;
    ONNXC_CUDA(cuDeviceGetCount, &deviceCount);
    ONNXC_CUDA(cuDeviceGet, &device, gpu.value_or(0) % std::max(deviceCount, 1));
  }
  int major = 0;
  int minor = 0;
  ONNXC_CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  ONNXC_CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  capability = 10 * major + minor;
  bool isPortable = model.gpuKernels.items->portable.ptx != nullptr;
  if (isPortable ? capability < model.gpuCapability : capability != model.gpuCapability)
    fail("the model was compiled for sm_{} {}, but the GPU is sm_{}; see onnxc's --gpu",
         model.gpuCapability, isPortable ? "or later" : "alone", capability);
  ONNXC_CUDA(cuDevicePrimaryCtxRetain, &context, device);
}

CudaContext::~CudaContext() { ONNXC_DRIVER(cuDevicePrimaryCtxRelease)(device); }

CudaContext::Scope::Scope(const CudaContext& context)
    : isActive(ONNXC_DRIVER(cuCtxPushCurrent)(context.context) == CUDA_SUCCESS) {}

CudaContext::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (isActive) ONNXC_DRIVER(cuCtxPopCurrent)(&popped);
}

std::shared_ptr<CUstream_st> CudaContext::createStream() const {
  CUstream stream = nullptr;
  ONNXC_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return wrapHandle(stream, ONNXC_DRIVER(cuStreamDestroy));
}

std::shared_ptr<CUevent_st> CudaContext::createEvent(unsigned flags) const {
  CUevent event = nullptr;
  ONNXC_CUDA(cuEventCreate, &event, flags);
  return wrapHandle(event, ONNXC_DRIVER(cuEventDestroy));
}

std::shared_ptr<uint8_t> CudaContext::allocatePinned(int64_t bytes) const {
  void* memory = nullptr;
  ONNXC_CUDA(cuMemAllocHost, &memory, bytes);
  return wrapHandle(static_cast<uint8_t*>(memory), ONNXC_DRIVER(cuMemFreeHost));
}

}  // namespace onnxc::runtime
