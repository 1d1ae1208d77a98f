// Loads a model's kernels, and launches them on a stream or as a graph.
#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/cuda/CudaDriver.h"

namespace onnxc::runtime {

struct KernelLaunch {
  std::string_view symbol;
  int64_t blockCount;
  std::vector<int64_t> parameters;
};

/// Every method needs a `CudaContext::Scope`.
class Launcher {
 public:
  Launcher(const abi::Model& model, const CudaContext& context);

  /// JIT-compiles the kernels that are not loaded yet, on all cores.
  void loadKernels(std::span<const KernelLaunch> launches);
  void launchKernel(KernelLaunch launch, CUstream stream);
  /// A graph that runs the launches in order. It is built node by node, since a stream capture
  /// fails if any thread of the process synchronizes the context meanwhile.
  std::shared_ptr<CUgraphExec_st> buildGraph(std::span<KernelLaunch> launches);

 private:
  struct Kernel {
    abi::GpuImage image;
    std::shared_ptr<CUmod_st> module;
    CUfunction function = nullptr;
  };

  void loadKernel(std::string_view symbol);

  const CudaContext& context;
  bool hasDependentLaunch;
  std::map<std::string_view, Kernel> kernels;
};

}  // namespace onnxc::runtime
