// Enqueues NCCL all-reduces on CUDA streams, between the kernels of a step.
#include "runtime/distributed/NcclAllReducer.h"

#include <dlfcn.h>

#include "runtime/cuda/CudaDriver.h"
#include "runtime/host/Error.h"

namespace onnxc::runtime {
namespace {

// As nccl.h has them in every version 2.
struct UniqueId {
  uint8_t bytes[128];
};
constexpr int float32 = 7, add = 0;

void* findNcclFunction(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    fail("several GPUs need NCCL, but libnccl.so.2 cannot be loaded; see LD_LIBRARY_PATH");
  void* function = dlsym(library, name);
  if (!function) fail("NCCL lacks {}; update it", name);
  return function;
}

template <typename... Arguments>
void callNccl(const char* name, Arguments... arguments) {
  int result = reinterpret_cast<int (*)(Arguments...)>(findNcclFunction(name))(arguments...);
  if (result != 0)
    fail("{} failed: {}; set NCCL_DEBUG=WARN for details", name,
         reinterpret_cast<const char* (*)(int)>(findNcclFunction("ncclGetErrorString"))(result));
}

class NcclAllReducer : public AllReducer {
 public:
  NcclAllReducer(const abi::Model& model, Mpi& mpi) : context(model, mpi.localRank) {
    CudaContext::Scope scope(context);
    UniqueId id{};
    if (mpi.rank == 0) callNccl("ncclGetUniqueId", &id);
    mpi.broadcast(id.bytes);
    void* handle = nullptr;
    callNccl("ncclCommInitRank", &handle, mpi.rankCount, id, mpi.rank);
    communicator = context.wrapHandle(
        handle, reinterpret_cast<int (*)(void*)>(findNcclFunction("ncclCommDestroy")));
    communicationStream = context.createStream();
    event = context.createEvent();
  }

  void allReduce(std::span<const float> values, float* result, void* stream) override {
    callNccl("ncclAllReduce", values.data(), result, values.size(), float32, add,
             communicator.get(), stream);
  }

  void startAllReduce(std::span<float> values, void* stream) override {
    addDependency(static_cast<CUstream>(stream), communicationStream.get());
    allReduce(values, values.data(), communicationStream.get());
  }

  void waitForRequests(void* stream) override {
    addDependency(communicationStream.get(), static_cast<CUstream>(stream));
  }

 private:
  void addDependency(CUstream first, CUstream second) {
    ONNXC_CUDA(cuEventRecord, event.get(), first);
    ONNXC_CUDA(cuStreamWaitEvent, second, event.get(), 0);
  }

  CudaContext context;
  std::shared_ptr<void> communicator;
  std::shared_ptr<CUstream_st> communicationStream;
  std::shared_ptr<CUevent_st> event;
};

}  // namespace

std::unique_ptr<AllReducer> createNcclAllReducer(const abi::Model& model, Mpi& mpi) {
  return std::make_unique<NcclAllReducer>(model, mpi);
}

void copyOnGpu(std::span<const float> values, float* result, void* stream) {
  ONNXC_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(result),
             reinterpret_cast<CUdeviceptr>(values.data()), values.size_bytes(),
             static_cast<CUstream>(stream));
}

}  // namespace onnxc::runtime
