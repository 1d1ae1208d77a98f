// The driver compiles PTX on first use and caches the result on disk.
#include "runtime/cuda/Launcher.h"

#include <atomic>
#include <set>
#include <thread>

#include "runtime/abi/CudaAbi.h"
#include "runtime/cpu/CoreCount.h"

namespace onnxc::runtime {
namespace {

constexpr int minDriverVersionForEdgeData = 12030;

std::vector<void*> getParameterAddresses(KernelLaunch& launch) {
  std::vector<void*> addresses;
  for (int64_t& parameter : launch.parameters) addresses.push_back(&parameter);
  return addresses;
}

}  // namespace

Launcher::Launcher(const abi::Model& model, const CudaContext& context) : context(context) {
  bool isHopper = context.capability == abi::cuda::hopperCapability;
  const abi::GpuKernel& first = *model.gpuKernels.begin();
  hasDependentLaunch = (model.gpuCapability >= abi::cuda::hopperCapability ||
                        (isHopper && first.hopper.ptx != first.portable.ptx)) &&
                       context.driverVersion >= minDriverVersionForEdgeData;
  for (const abi::GpuKernel& kernel : model.gpuKernels)
    kernels[kernel.symbol].image = isHopper ? kernel.hopper : kernel.portable;
}

void Launcher::loadKernel(std::string_view symbol) {
  Kernel& kernel = kernels.at(symbol);
  if (kernel.function) return;
  CUmodule module = nullptr;
  ONNXC_CUDA(cuModuleLoadData, &module, kernel.image.ptx);
  kernel.module = context.wrapHandle(module, ONNXC_DRIVER(cuModuleUnload));
  CUfunction function = nullptr;
  ONNXC_CUDA(cuModuleGetFunction, &function, module, std::string(symbol).c_str());
  ONNXC_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
             static_cast<int>(kernel.image.sharedBytes));
  kernel.function = function;
}

void Launcher::loadKernels(std::span<const KernelLaunch> launches) {
  std::set<std::string_view> unique;
  for (const KernelLaunch& launch : launches)
    if (!kernels.at(launch.symbol).function) unique.insert(launch.symbol);
  if (unique.empty()) return;
  std::vector missing(unique.begin(), unique.end());
  std::atomic<size_t> nextIndex = 0;
  std::vector<std::jthread> workers(std::min<size_t>(countAvailableCores(), missing.size()));
  for (std::jthread& worker : workers)
    worker = std::jthread([&] {
      CudaContext::Scope scope(context);
      try {
        for (size_t index = nextIndex++; index < missing.size(); index = nextIndex++)
          loadKernel(missing[index]);
      } catch (const std::exception&) {
        nextIndex = missing.size();  // The caller's thread tries again, and reports the error.
      }
    });
  workers.clear();
  for (std::string_view symbol : missing) loadKernel(symbol);
}

void Launcher::launchKernel(KernelLaunch launch, CUstream stream) {
  loadKernel(launch.symbol);
  const Kernel& kernel = kernels.at(launch.symbol);
  ONNXC_CUDA(cuLaunchKernel, kernel.function, launch.blockCount, 1, 1, abi::cuda::blockThreads, 1,
             1, kernel.image.sharedBytes, stream, getParameterAddresses(launch).data(), nullptr);
}

std::shared_ptr<CUgraphExec_st> Launcher::buildGraph(std::span<KernelLaunch> launches) {
  loadKernels(launches);
  CUgraph graph = nullptr;
  ONNXC_CUDA(cuGraphCreate, &graph, 0);
  auto owner = context.wrapHandle(graph, ONNXC_DRIVER(cuGraphDestroy));
  CUgraphNode previous = nullptr;
  for (KernelLaunch& launch : launches) {
    const Kernel& kernel = kernels.at(launch.symbol);
    std::vector<void*> addresses = getParameterAddresses(launch);
    CUDA_KERNEL_NODE_PARAMS parameters{
        .func = kernel.function,
        .gridDimX = static_cast<unsigned>(launch.blockCount),
        .gridDimY = 1,
        .gridDimZ = 1,
        .blockDimX = abi::cuda::blockThreads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = static_cast<unsigned>(kernel.image.sharedBytes),
        .kernelParams = addresses.data()};
    CUgraphNode node = nullptr;
    ONNXC_CUDA(cuGraphAddKernelNode, &node, graph, &previous, previous && !hasDependentLaunch,
               &parameters);
    CUgraphEdgeData edge{.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                         .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    if (previous && hasDependentLaunch)
      ONNXC_CUDA(cuGraphAddDependencies, graph, &previous, &node, &edge, 1);
    previous = node;
  }
  CUgraphExec executable = nullptr;
  ONNXC_CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0);
  return context.wrapHandle(executable, ONNXC_DRIVER(cuGraphExecDestroy));
}

}  // namespace onnxc::runtime
