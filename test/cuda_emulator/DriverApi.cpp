// A libcuda for machines with no GPU: the calls that the runtime makes, with their arguments
// checked. Work on a stream runs as late as it may, so a buffer that is reused too soon gives wrong
// results.
//
// STAND_IN_DEVICES, _VERSION, _CAPABILITY and _MEMORY describe the emulated hardware.
// STAND_IN_COUNTS names a file that gets the number of launches and waits.
#include <cuda.h>
#include <fmt/format.h>
#include <fmt/os.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "test/cuda_emulator/JitImage.h"

#undef cuEventElapsedTime  // The runtime calls the first version, which every driver has.

using namespace onnxc::emulator;
using Work = std::function<void()>;

// NOLINTBEGIN(readability-identifier-naming,performance-no-int-to-ptr): NVIDIA chose the names and
// types.
struct CUctx_st {
  CUdevice device;
};
struct CUmod_st {
  std::unique_ptr<Image> image;
};
struct CUgraphNode_st {
  Launch launch;
  CUgraphNode previous;
};
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};
struct CUgraphExec_st {
  std::shared_ptr<std::vector<Launch>> launches;
};
struct CUstream_st {
  std::deque<Work> pending;
  int64_t finished = 0;
};
struct CUevent_st {
  CUstream stream = nullptr;
  int64_t position = 0;
  std::chrono::steady_clock::time_point time;
};

namespace {

int64_t getEnvInteger(const char* name, int64_t defaultValue) {
  const char* value = std::getenv(name);
  return value ? std::strtoll(value, nullptr, 10) : defaultValue;
}

struct State {
  std::map<CUdevice, CUctx_st> primaries;
  std::map<uintptr_t, CUdevice> owners;  ///< Of each allocation in `device`.
  CUresult fault = CUDA_SUCCESS;
  Allocations device, pinned;
  std::vector<CUstream> streams;
  size_t freeBytes = getEnvInteger("STAND_IN_MEMORY", int64_t{16} << 30);
  std::map<std::string, int64_t> counts;
} state;

thread_local std::vector<CUcontext> contextStack;

/// Runs `call` after the checks of every driver function that needs a context.
template <typename Call>
CUresult runInContext(bool isValid, Call call) {
  if (contextStack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (state.fault) return state.fault;
  if (!isValid) return CUDA_ERROR_INVALID_VALUE;
  call();
  return state.fault;
}

CUresult enqueue(CUstream stream, bool isValid, Work work) {
  return runInContext(isValid && stream, [&] { stream->pending.push_back(std::move(work)); });
}

std::optional<Launch> describeLaunch(const CUDA_KERNEL_NODE_PARAMS& nodeParameters) {
  const auto* kernel = reinterpret_cast<const HostKernel*>(nodeParameters.func);
  Launch launch{kernel, std::vector<uint64_t>(kernel->parameters), nodeParameters.gridDimX,
                nodeParameters.blockDimX, nodeParameters.sharedMemBytes};
  for (size_t i = 0; i < kernel->parameters; ++i)
    std::memcpy(&launch.parameters[i], nodeParameters.kernelParams[i], sizeof(uint64_t));
  bool isValid = launch.blockCount > 0 && launch.threadCount > 0 && launch.threadCount <= 1024 &&
                 nodeParameters.gridDimY * nodeParameters.gridDimZ * nodeParameters.blockDimY *
                         nodeParameters.blockDimZ ==
                     1 &&
                 launch.sharedBytes <= kernel->maxSharedBytes && !nodeParameters.extra &&
                 kernel->parameters * sizeof(uint64_t) <= 4096;
  return isValid ? std::optional(launch) : std::nullopt;
}

void runKernel(const Launch& launch) {
  ++state.counts["kernels"];
  std::vector<unsigned> order(launch.blockCount);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand(state.counts["kernels"]));
  for (unsigned block : order) {
    if (state.fault) return;
    std::string fault = runBlock(launch, block, state.device);
    if (fault.empty()) continue;
    fmt::print(stderr, "CUDA emulator: {}\n", fault);
    state.fault = CUDA_ERROR_LAUNCH_FAILED;
  }
}

void runUntil(CUstream stream, int64_t position) {
  for (; stream->finished < position && !state.fault; ++stream->finished) {
    stream->pending.front()();
    stream->pending.pop_front();
  }
}

int64_t getEndPosition(CUstream stream) { return stream->finished + std::ssize(stream->pending); }

/// Only a copy to pageable memory is done by the time that the call returns.
CUresult enqueueCopy(void* to, const void* from, size_t bytes, CUdeviceptr device, const void* host,
                     CUstream stream) {
  CUresult result = enqueue(stream, isAllocated(state.device, device, bytes),
                            [=] { std::memcpy(to, from, bytes); });
  if (result || host != to || isAllocated(state.pinned, reinterpret_cast<uintptr_t>(host), bytes))
    return result;
  return cuStreamSynchronize(stream);
}

/// New memory holds NaN, not the zeros that would hide a missing store.
uintptr_t allocateMemory(Allocations& allocations, size_t bytes) {
  constexpr size_t alignment = 256;
  void* memory =
      std::memset(std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment), 0xFF, bytes);
  return allocations.emplace(reinterpret_cast<uintptr_t>(memory), bytes).first->first;
}

CUresult freeAllocation(Allocations& allocations, uintptr_t address) {
  return runInContext(allocations.erase(address),
                      [&] { std::free(reinterpret_cast<void*>(address)); });
}

}  // namespace

extern "C" {

//===- Devices -------------------------------------------------------------------------------===//

CUresult cuInit(unsigned flags) {
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  return getEnvInteger("STAND_IN_DEVICES", 1) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = static_cast<int>(getEnvInteger("STAND_IN_VERSION", CUDA_VERSION));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
          : error == CUDA_ERROR_INVALID_PTX ? "the emulator only runs what --gpu stand-in compiled"
                                            : "the emulator refused the call";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(getEnvInteger("STAND_IN_DEVICES", 1));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < getEnvInteger("STAND_IN_DEVICES", 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  auto capability = static_cast<int>(getEnvInteger("STAND_IN_CAPABILITY", 90));
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    *value = capability / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    *value = capability % 10;
  else
    return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &(state.primaries[device] = {device});
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  if (const char* path = std::getenv("STAND_IN_COUNTS")) {
    auto file = fmt::output_file(path);
    for (const auto& [name, count] : state.counts) file.print("{} {}\n", name, count);
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  contextStack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  if (contextStack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  contextStack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return runInContext(true, [&] { *device = contextStack.back()->device; });
}

//===- Memory --------------------------------------------------------------------------------===//

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return runInContext(true, [&] { *free = *total = state.freeBytes; });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes > state.freeBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  return runInContext(bytes > 0, [&] {
    if (++state.counts["allocations"] == 1)
      state.counts["first_bytes"] = static_cast<int64_t>(bytes);
    state.freeBytes -= bytes;
    *address = allocateMemory(state.device, bytes);
    state.owners[*address] = contextStack.back()->device;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  if (auto found = state.device.find(address); found != state.device.end())
    state.freeBytes += found->second;
  return freeAllocation(state.device, address);
}

CUresult cuMemAllocHost(void** address, size_t bytes) {
  return runInContext(
      bytes > 0, [&] { *address = reinterpret_cast<void*>(allocateMemory(state.pinned, bytes)); });
}

CUresult cuMemFreeHost(void* address) {
  return freeAllocation(state.pinned, reinterpret_cast<uintptr_t>(address));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return enqueue(stream, isAllocated(state.device, to, bytes),
                 [=] { std::memset(reinterpret_cast<void*>(to), value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return enqueueCopy(reinterpret_cast<void*>(to), from, bytes, to, from, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueueCopy(to, reinterpret_cast<void*>(from), bytes, from, to, stream);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  auto* target = reinterpret_cast<void*>(to);
  const auto* source = reinterpret_cast<const void*>(from);
  if (!isAllocated(state.device, to, 1)) return cuMemcpyDtoHAsync(target, from, bytes, stream);
  if (!isAllocated(state.device, from, 1)) return cuMemcpyHtoDAsync(to, source, bytes, stream);
  return enqueue(stream,
                 isAllocated(state.device, to, bytes) && isAllocated(state.device, from, bytes),
                 [=] { std::memcpy(target, source, bytes); });
}

/// As the driver does, it returns zeros for unknown memory.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  bool isKnown = isAllocated(state.device, address, 1);
  auto [start, size] =
      isKnown ? *std::prev(state.device.upper_bound(address)) : Allocations::value_type();
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *static_cast<unsigned*>(values[i]) = isKnown ? CU_MEMORYTYPE_DEVICE : 0;
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
      *static_cast<CUdeviceptr*>(values[i]) = start;
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
      *static_cast<size_t*>(values[i]) = size;
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
      *static_cast<int*>(values[i]) = state.owners[start];
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
      *static_cast<unsigned*>(values[i]) = 0;
    else
      return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

//===- Kernels -------------------------------------------------------------------------------===//

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  std::unique_ptr<Image> parsed = Image::parse(static_cast<const char*>(image));
  if (!parsed) return CUDA_ERROR_INVALID_PTX;
  return runInContext(true, [&] { *module = new CUmod_st{std::move(parsed)}; });
}

CUresult cuModuleUnload(CUmodule module) {
  return runInContext(module, [&] { delete module; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const HostKernel* kernel = module->image->find(name);
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  return runInContext(
      true, [&] { *function = reinterpret_cast<CUfunction>(const_cast<HostKernel*>(kernel)); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  int64_t capability = getEnvInteger("STAND_IN_CAPABILITY", 90);
  int maxKib = capability == 90 ? 227 : capability >= 80 ? 99 : 64;
  return runInContext(
      attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= maxKib << 10,
      [&] { reinterpret_cast<HostKernel*>(function)->maxSharedBytes = value; });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned gridY, unsigned gridZ,
                        unsigned threads, unsigned blockY, unsigned blockZ, unsigned dynamicShared,
                        CUstream stream, void** arguments, void** extra) {
  std::optional<Launch> launch = describeLaunch(
      {function, blocks, gridY, gridZ, threads, blockY, blockZ, dynamicShared, arguments, extra});
  if (!launch) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, true, [valid = *launch] { runKernel(valid); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return enqueue(stream, function != nullptr, [=] { function(data); });
}

//===- Streams, events and graphs ------------------------------------------------------------===//

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return runInContext(true, [&] { state.streams.push_back(*stream = new CUstream_st); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return runInContext(stream && stream->pending.empty(), [&] {
    std::erase(state.streams, stream);
    delete stream;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  ++state.counts["stream_waits"];
  return runInContext(true, [&] { runUntil(stream, getEndPosition(stream)); });
}

CUresult cuCtxSynchronize() {
  return runInContext(true, [&] {
    for (CUstream stream : state.streams) runUntil(stream, getEndPosition(stream));
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return runInContext(true, [&] { *event = new CUevent_st; });
}

CUresult cuEventDestroy(CUevent event) {
  return runInContext(event, [&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  *event = {stream, getEndPosition(stream) + 1};
  return enqueue(stream, true, [=] { event->time = std::chrono::steady_clock::now(); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return enqueue(stream, event->stream, [other = event->stream, position = event->position] {
    runUntil(other, position);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return runInContext(event, [&] {
    if (event->stream) runUntil(event->stream, event->position);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  if (!start->stream || !end->stream || end->stream->finished < end->position)
    return CUDA_ERROR_NOT_READY;
  return runInContext(true, [&] {
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return runInContext(true, [&] { *graph = new CUgraph_st; });
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t dependencyCount, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  std::optional<Launch> launch = describeLaunch(*parameters);
  if (!launch || dependencyCount > 1) return CUDA_ERROR_INVALID_VALUE;
  *node = &graph->nodes.emplace_back(
      CUgraphNode_st{*launch, dependencyCount ? *dependencies : nullptr});
  return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edge, size_t count) {
  return runInContext(
      count == 1 && !(*to)->previous && getEnvInteger("STAND_IN_CAPABILITY", 90) >= 90, [&] {
        (*to)->previous = *from;
        (*to)->launch.isProgrammatic = edge && edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
      });
}

/// Only of a graph in which each node depends on the one before it.
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  auto launches = std::make_shared<std::vector<Launch>>();
  for (CUgraphNode previous = nullptr; CUgraphNode_st& node : graph->nodes) {
    if (node.previous != std::exchange(previous, &node)) return CUDA_ERROR_INVALID_VALUE;
    launches->push_back(node.launch);
  }
  return runInContext(true, [&] { *executable = new CUgraphExec_st{launches}; });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return runInContext(graph, [&] { delete graph; });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return runInContext(executable, [&] { delete executable; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ++state.counts["graphs"];
  return enqueue(stream, executable, [launches = executable->launches] {
    for (const Launch& launch : *launches) runKernel(launch);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,performance-no-int-to-ptr)
