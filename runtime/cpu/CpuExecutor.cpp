// Runs programs on the CPU, in an arena that the host reads and writes directly.
#include <sys/mman.h>

#include <chrono>

#include "runtime/cpu/CoreCount.h"
#include "runtime/cpu/ThreadPool.h"
#include "runtime/host/CustomCall.h"
#include "runtime/host/Executor.h"
#include "runtime/host/ModelQueries.h"
#include "runtime/portable/FloatMode.h"

namespace onnxc::runtime {
namespace {

constexpr size_t hugePageBytes = 2 << 20;

/// Maps zero pages, which use physical memory only once they are touched.
std::shared_ptr<uint8_t> mapArena(size_t bytes) {
  // Huge pages reduce TLB misses, and their contiguity avoids conflict misses in L2.
  bool usesHugePages = bytes >= hugePageBytes / 8;
  size_t mappedBytes = usesHugePages ? bytes + 2 * hugePageBytes : bytes;
  void* start =
      mmap(nullptr, mappedBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    fail("there is not enough memory for the model's {} MB; try a smaller --batch", bytes >> 20);
  void* aligned = start;
  if (size_t space = mappedBytes; usesHugePages)
    madvise(std::align(hugePageBytes, bytes, aligned, space), space, MADV_HUGEPAGE);
  return {static_cast<uint8_t*>(aligned),
          [start, mappedBytes](uint8_t*) { munmap(start, mappedBytes); }};
}

std::shared_ptr<uint8_t> borrowArena(void* memory, size_t bytes) {
  return {static_cast<uint8_t*>(std::memset(memory, 0, bytes)), [](uint8_t*) {}};
}

class CpuExecutor : public Executor {
 public:
  CpuExecutor(const abi::Model& model, const ExecutorOptions& options)
      : model(model),
        scalars(model),
        poison(options.poison),
        arena(options.memory ? borrowArena(options.memory, getRequiredMemoryBytes(model))
                             : mapArena(getRequiredMemoryBytes(model))),
        threadCount(options.threads > 0 ? options.threads : countAvailableCores()),
        pool(threadCount, arena.get()) {
    pool.setPrivateMemory(0, arena.get() + model.privateOffset);
    constexpr int64_t pageBytes = 4096;
    int64_t workerBytes =
        (getRequiredMemoryBytes(model) - model.privateOffset) / pageBytes * pageBytes + pageBytes;
    if (threadCount > 1) workersMemory = mapArena((threadCount - 1) * workerBytes);
    for (int i = 1; i < threadCount; ++i)
      pool.setPrivateMemory(i, workersMemory.get() + (i - 1) * workerBytes);
  }

  uint8_t* stageTensor(const abi::Tensor& tensor) override {
    isPrepacked &= !isWeight(tensor);
    return arena.get() + tensor.offset;
  }
  const uint8_t* fetchTensor(const abi::Tensor& tensor) override {
    return arena.get() + tensor.offset;
  }
  void copyTensorOut(const abi::Tensor& tensor, void* to, size_t bytes) override {
    std::copy_n(fetchTensor(tensor), bytes, static_cast<uint8_t*>(to));
  }

  void runProgram(const abi::Program& program) override {
    if (metrics.errorCode) return;
    if (poison)
      std::memset(arena.get() + model.scratchOffset, 0xFF, model.arenaBytes - model.scratchOffset);
    {
      FloatModeScope floatMode;
      prepackWeights();
      for (const abi::Launch& launch : program) runLaunch(launch);
    }
    metrics += scalars.readMetrics(arena.get());
  }

  void releaseScratch() override {
    void* start = arena.get() + model.scratchOffset;
    size_t bytes = model.arenaBytes - model.scratchOffset;
    if (std::align(hugePageBytes, hugePageBytes, start, bytes))
      madvise(start, bytes / hugePageBytes * hugePageBytes, MADV_DONTNEED);
  }

  StepMetrics collectMetrics() override { return std::exchange(metrics, {}); }

  std::vector<double> timeLaunches(const abi::Program& program) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> seconds;
    seconds.reserve(program.count);
    FloatModeScope floatMode;
    prepackWeights();
    Clock::time_point last = Clock::now();
    for (const abi::Launch& launch : program) {
      runLaunch(launch);
      Clock::time_point previous = std::exchange(last, Clock::now());
      seconds.push_back(std::chrono::duration<double>(last - previous).count());
    }
    return seconds;
  }

  const abi::Launch* findFirstNonFinite(const abi::Program& program) override {
    const abi::Launch* first = findFirstNonFinite(program, nullptr);
    return first && first->subLaunches.count > 0 ? findFirstNonFinite(program, first) : first;
  }

 private:
  /// Scanning memory is slow, so only `searchedLaunch` is scanned after each of its sub-launches.
  const abi::Launch* findFirstNonFinite(const abi::Program& program,
                                        const abi::Launch* searchedLaunch) {
    std::span scratch(reinterpret_cast<uint32_t*>(arena.get() + model.scratchOffset),
                      (model.arenaBytes - model.scratchOffset) / sizeof(uint32_t));
    std::ranges::fill(scratch, 0);
    FloatModeScope floatMode;
    for (const abi::Launch& launch : program) {
      for (int64_t tile = 0; &launch == searchedLaunch && tile < launch.taskCount; ++tile)
        for (const abi::Launch& subLaunch : launch.subLaunches) {
          pool.runBatchTile(launch, subLaunch, tile, arena.get() + model.privateOffset);
          if (std::ranges::any_of(scratch, isNonFinite)) return &subLaunch;
        }
      runLaunch(launch);
      if (std::ranges::any_of(scratch, isNonFinite)) return &launch;
    }
    return nullptr;
  }

  void runLaunch(const abi::Launch& launch) {
    if (launch.customCall)
      return callCustomOperator(launch, reinterpret_cast<uint64_t>(arena.get()), nullptr);
    pool.runLaunch(launch);
  }

  void prepackWeights() {
    if (std::exchange(isPrepacked, true)) return;
    for (const abi::Launch& launch : model.prepack) runLaunch(launch);
  }

  const abi::Model& model;
  RuntimeScalars scalars;
  bool poison;
  bool isPrepacked = false;
  std::shared_ptr<uint8_t> arena;
  std::shared_ptr<uint8_t> workersMemory;
  int threadCount;
  ThreadPool pool;
  StepMetrics metrics;
};

}  // namespace

std::unique_ptr<Executor> createCpuExecutor(const abi::Model& model,
                                            const ExecutorOptions& options) {
  return std::make_unique<CpuExecutor>(model, options);
}

}  // namespace onnxc::runtime
