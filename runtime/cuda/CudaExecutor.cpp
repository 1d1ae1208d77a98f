// Runs programs on a GPU. Up to 16 queued runs cost the host two asynchronous calls: one uploads
// their inputs, and one launches a graph of all their kernels.
#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/cuda/Launcher.h"
#include "runtime/cuda/Staging.h"
#include "runtime/host/CustomCall.h"
#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {
namespace {

using abi::cuda::Header;

class CudaExecutor : public Executor {
 public:
  CudaExecutor(const abi::Model& model, const ExecutorOptions& options)
      : model(model),
        scalars(model),
        context(model, options.gpu),
        launcher(model, context),
        staging(model, options.poison) {
    CudaContext::Scope scope(context);
    int64_t bytes = model.arenaBytes + staging.getBufferBytes();
    if (bytes > getFreeBytes())
      fail("the model needs {} MB of the GPU's memory, but {} MB are free; try a smaller --batch",
           (bytes >> 20) + 1, getFreeBytes() >> 20);
    arena = allocateDeviceMemory(bytes);
    staging.attachBuffers(context, arena, arena + model.arenaBytes);
    pinnedHeader = context.allocatePinned(sizeof(Header));
    stream = context.createStream();
    ONNXC_CUDA(cuMemsetD8Async, arena, 0, bytes, stream.get());
  }

  ~CudaExecutor() override {
    CudaContext::Scope scope(context);
    ONNXC_DRIVER(cuStreamSynchronize)(stream.get());
  }

  uint8_t* stageTensor(const abi::Tensor& tensor) override {
    if (changesEachRun(tensor)) {
      if (staging.isStaged(tensor)) flushQueue();
      return staging.stageValue(tensor);
    }
    uploadWeight();
    if (!queuedRuns.empty()) flushQueue();
    stagedWeight = &tensor;
    isPrepacked = false;
    hostBuffer.assign(getExtentBytes(tensor), {});
    return hostBuffer.data();
  }

  std::optional<DeviceRows> uploadRows(int64_t rows, int64_t rowBytes, RowWriter write) override {
    CudaContext::Scope scope(context);
    if (rows * rowBytes == 0 || rows * rowBytes > getFreeBytes() / 2) return std::nullopt;
    uploadWeight();
    DeviceRows deviceRows{allocateDeviceMemory(rows * rowBytes), rowBytes};
    int64_t chunk = std::max<int64_t>(1, (16 << 20) / rowBytes);
    for (int64_t first = 0; first < rows; first += chunk) {
      int64_t count = std::min(chunk, rows - first);
      hostBuffer.resize(count * rowBytes);
      for (int64_t row = 0; row < count; ++row) write(first + row, &hostBuffer[row * rowBytes]);
      uploadHostBuffer(deviceRows.address + first * rowBytes);
    }
    return deviceRows;
  }

  void stageDeviceRows(const abi::Tensor& tensor, DeviceRows deviceRows,
                       std::span<const int64_t> rows) override {
    if (staging.isStaged(tensor)) flushQueue();
    staging.stageRows(tensor, deviceRows, rows);
  }

  const uint8_t* fetchTensor(const abi::Tensor& tensor) override {
    CudaContext::Scope scope(context);
    flushQueue();
    hostBuffer.resize(getExtentBytes(tensor));
    if (!hostBuffer.empty()) downloadFromArena(hostBuffer.data(), tensor.offset, hostBuffer.size());
    return hostBuffer.data();
  }

  void copyTensorOut(const abi::Tensor& tensor, void* to, size_t bytes) override {
    flushQueue();
    copyMemory(reinterpret_cast<const void*>(arena + tensor.offset), to, bytes);
  }

  bool isOnDevice(const void* data, size_t bytes) override {
    CudaContext::Scope scope(context);
    auto address = reinterpret_cast<CUdeviceptr>(data);
    CUmemorytype type{};
    CUdeviceptr start = 0;
    size_t size = 0;
    int ordinal = 0;
    unsigned isManaged = 0;
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_IS_MANAGED};
    void* values[] = {&type, &start, &size, &ordinal, &isManaged};
    if (bytes > 0)
      ONNXC_CUDA(cuPointerGetAttributes, std::size(values), attributes, values, address);
    if (type != CU_MEMORYTYPE_DEVICE) return false;
    if (ordinal != context.device && !isManaged)
      fail("a buffer is in the memory of GPU {}, but the instance was created on GPU {}", ordinal,
           context.device);
    if (address + bytes > start + size)
      fail("a buffer of {} bytes runs past the end of its device memory", bytes);
    checkDriverCall(ONNXC_DRIVER(cuCtxSynchronize)(), "cuCtxSynchronize");
    return true;
  }

  void copyMemory(const void* from, void* to, size_t bytes) override {
    if (bytes == 0) return;
    CudaContext::Scope scope(context);
    ONNXC_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to),
               reinterpret_cast<CUdeviceptr>(from), bytes, stream.get());
    ONNXC_CUDA(cuStreamSynchronize, stream.get());
  }

  void runProgram(const abi::Program& program) override {
    queuedRuns.push_back(program);
    queuedLaunchCount += program.count;
    if (!staging.finishRun() || queuedLaunchCount >= maxGraphLaunches) flushQueue();
  }

  StepMetrics collectMetrics() override {
    CudaContext::Scope scope(context);
    flushQueue();
    downloadFromArena(pinnedHeader.get(), 0, sizeof(Header));
    auto header = load<Header>(pinnedHeader.get());
    ONNXC_CUDA(cuMemsetD8Async, arena, 0, sizeof header, stream.get());
    isPrepacked &= !header.errorCode;  // Kernels store nothing after an error.
    return {header.runCount,     header.weightedLoss, header.weight,
            header.correctCount, header.labelCount,   header.errorCode};
  }

  std::vector<double> timeLaunches(const abi::Program& program) override {
    CudaContext::Scope scope(context);
    flushQueue();
    prepackWeights();
    loadKernels(program);
    std::vector<std::shared_ptr<CUevent_st>> events(program.count + 1);
    for (auto& event : events) event = context.createEvent(CU_EVENT_DEFAULT);
    for (int64_t i = 0; i <= program.count; ++i) {
      ONNXC_CUDA(cuEventRecord, events[i].get(), stream.get());
      if (i < program.count) enqueueLaunch(program.items[i]);
    }
    ONNXC_CUDA(cuStreamSynchronize, stream.get());
    std::vector<double> seconds;
    for (int64_t i = 0; i < program.count; ++i) {
      float milliseconds = 0;
      ONNXC_CUDA(cuEventElapsedTime, &milliseconds, events[i].get(), events[i + 1].get());
      seconds.push_back(milliseconds / 1e3);
    }
    return seconds;
  }

  const abi::Launch* findFirstNonFinite(const abi::Program& program) override {
    CudaContext::Scope scope(context);
    flushQueue();
    std::vector<uint32_t> scratch((model.arenaBytes - model.scratchOffset) / sizeof(uint32_t));
    size_t bytes = std::span(scratch).size_bytes();
    ONNXC_CUDA(cuMemsetD8Async, arena + model.scratchOffset, 0, bytes, stream.get());
    for (const abi::Launch& step : program) {
      enqueueLaunch(step);
      downloadFromArena(scratch.data(), model.scratchOffset, bytes);
      // Of several nests in one launch, the first that touches a buffer is the one that wrote it.
      for (const abi::Launch& nest : step.subLaunches)
        for (int64_t offset : nest.offsets) {
          if (offset < model.scratchOffset) continue;
          int64_t end = model.arenaBytes;
          for (int64_t other : step.offsets) end = other > offset ? std::min(end, other) : end;
          auto getWord = [&](int64_t position) {
            return scratch.begin() + (position - model.scratchOffset) / 4;
          };
          if (std::any_of(getWord(offset), getWord(end), isNonFinite)) return &nest;
        }
      if (std::ranges::any_of(scratch, isNonFinite)) return &step;
    }
    return nullptr;
  }

 private:
  /// Eight bytes after the header that stay zero: the value of an absent runtime scalar.
  static constexpr int64_t zeroOffset = 64;
  /// Enough kernels to amortize the gap between two graphs, and still quick to instantiate.
  static constexpr int64_t maxGraphLaunches = 400;

  //===- Memory ------------------------------------------------------------------------------===//

  static int64_t getFreeBytes() {
    size_t free = 0;
    size_t total = 0;
    ONNXC_CUDA(cuMemGetInfo, &free, &total);
    return static_cast<int64_t>(free);
  }

  CUdeviceptr allocateDeviceMemory(int64_t bytes) {
    CUdeviceptr address = 0;
    ONNXC_CUDA(cuMemAlloc, &address, bytes);
    allocations.push_back(
        context.wrapHandle(this, [address](void*) { ONNXC_DRIVER(cuMemFree)(address); }));
    return address;
  }

  /// Synchronous, since the driver may read pageable memory after an asynchronous copy returns.
  void uploadHostBuffer(CUdeviceptr to) {
    copyMemory(hostBuffer.data(), reinterpret_cast<void*>(to), hostBuffer.size());
  }

  void uploadWeight() {
    if (const abi::Tensor* tensor = std::exchange(stagedWeight, nullptr))
      uploadHostBuffer(arena + tensor->offset);
  }

  void downloadFromArena(void* to, int64_t offset, size_t bytes) {
    copyMemory(reinterpret_cast<const void*>(arena + offset), to, bytes);
  }

  //===- Launches ----------------------------------------------------------------------------===//

  KernelLaunch describeLaunch(const abi::Launch& step) const {
    KernelLaunch launch{step.symbol, step.taskCount, {static_cast<int64_t>(arena)}};
    launch.parameters.insert(launch.parameters.end(), step.offsets.begin(), step.offsets.end());
    return launch;
  }

  /// The service launch before queued run `runIndex`, or after the last run.
  KernelLaunch describeService(int64_t runIndex) const {
    auto getOffset = [](const abi::Tensor* scalar) { return scalar ? scalar->offset : zeroOffset; };
    abi::cuda::ServiceParameters service = staging.getServiceParameters(runIndex);
    service.hasMetrics = runIndex > 0;
    service.errorCode = getOffset(scalars.errorCode);
    service.loss = getOffset(scalars.loss);
    service.lossWeight = getOffset(scalars.lossWeight);
    service.correctCount = getOffset(scalars.correctCount);
    service.labelCount = getOffset(scalars.labelCount);
    auto words = std::bit_cast<std::array<int64_t, sizeof service / sizeof(int64_t)>>(service);
    return {abi::cuda::serviceKernel,
            service.arrayCount * service.blocksPerArray + 1,
            {words.begin(), words.end()}};
  }

  void loadKernels(const abi::Program& program) {
    std::vector<KernelLaunch> launches;
    for (const abi::Launch& step : program)
      if (!step.customCall) launches.push_back({step.symbol});
    launcher.loadKernels(launches);
  }

  void enqueueLaunch(const abi::Launch& step) {
    if (step.customCall) return callCustomOperator(step, arena, stream.get());
    launcher.launchKernel(describeLaunch(step), stream.get());
  }

  void prepackWeights() {
    if (std::exchange(isPrepacked, true)) return;
    loadKernels(model.prepack);
    for (const abi::Launch& step : model.prepack) enqueueLaunch(step);
  }

  /// Visits each launch of `runs` in order, and the service launches before, between and after.
  void forEachLaunch(std::span<const abi::Program> runs, auto visitKernel,
                     auto visitCustomCall) const {
    visitKernel(describeService(0));
    for (int64_t runCount = 0; const abi::Program& program : runs) {
      for (const abi::Launch& step : program)
        step.customCall ? visitCustomCall(step) : visitKernel(describeLaunch(step));
      visitKernel(describeService(++runCount));
    }
  }

  /// Null if a program calls a function on the host, which no graph can do.
  CUgraphExec getGraph(std::span<const abi::Program> runs) {
    std::vector<const abi::Launch*> key;
    for (const abi::Program& program : runs) key.push_back(program.items);
    auto [entry, isNew] = graphs.try_emplace(key);
    if (!isNew) return entry->second.get();
    std::vector<KernelLaunch> launches;
    bool hasCustomCalls = false;
    forEachLaunch(
        runs, [&](KernelLaunch kernel) { launches.push_back(std::move(kernel)); },
        [&](const abi::Launch&) { hasCustomCalls = true; });
    launcher.loadKernels(launches);
    if (!hasCustomCalls) entry->second = launcher.buildGraph(launches);
    return entry->second.get();
  }

  /// Launches the queued runs, and uploads all values that were staged after them.
  void flushQueue() {
    uploadWeight();
    if (queuedRuns.empty() && staging.isEmpty()) return;
    CudaContext::Scope scope(context);
    std::vector<abi::Program> runs = std::exchange(queuedRuns, {});
    queuedLaunchCount = 0;
    staging.uploadBuffer(stream.get());
    if (!runs.empty()) prepackWeights();
    if (CUgraphExec graph = getGraph(runs)) return ONNXC_CUDA(cuGraphLaunch, graph, stream.get());
    forEachLaunch(
        runs, [&](KernelLaunch kernel) { launcher.launchKernel(std::move(kernel), stream.get()); },
        [&](const abi::Launch& step) { enqueueLaunch(step); });
  }

  const abi::Model& model;
  RuntimeScalars scalars;
  CudaContext context;
  Launcher launcher;
  std::vector<std::shared_ptr<void>> allocations;
  Staging staging;
  std::shared_ptr<uint8_t> pinnedHeader;
  std::shared_ptr<CUstream_st> stream;
  std::map<std::vector<const abi::Launch*>, std::shared_ptr<CUgraphExec_st>> graphs;
  CUdeviceptr arena = 0;

  bool isPrepacked = false;
  std::vector<abi::Program> queuedRuns;
  int64_t queuedLaunchCount = 0;
  std::vector<uint8_t> hostBuffer;  ///< The result of `fetchTensor`, or the staged weight.
  const abi::Tensor* stagedWeight = nullptr;  ///< Not yet uploaded.
};

}  // namespace

Executor* onnxc_cuda_executor(const abi::Model& model, const ExecutorOptions& options) {
  return new CudaExecutor(model, options);
}

}  // namespace onnxc::runtime
