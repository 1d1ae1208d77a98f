// A work-stealing thread pool whose overhead suits launches of a microsecond.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "runtime/abi/Abi.h"

namespace onnxc::runtime {

/// Each thread gets the same range of every launch, so its weights stay in its own cache, and then
/// steals from the others. A launch ends when its tasks have run, so a sleeping or descheduled
/// worker delays it only if that worker has claimed a task.
///
/// The caller publishes a launch with a few stores, whatever the thread count. A thread probes the
/// other queues only until the launch ends, in time that it would otherwise spend waiting.
class ThreadPool {
 public:
  /// `threadCount` includes the caller. The workers start at the first parallel launch.
  ThreadPool(int threadCount, uint8_t* arena) : arena(arena), queues(threadCount) {}
  /// Sets the memory for a thread's private buffers. The caller is thread 0.
  void setPrivateMemory(int thread, uint8_t* memory) { queues[thread].privateMemory = memory; }
  ~ThreadPool();

  void runLaunch(const abi::Launch& launch) {
    if (!launch.kernel && std::ssize(queues) >= 2 * launch.taskCount)
      return runTilesByStage(launch);
    if (launch.taskCount > 1 && queues.size() > 1) return runInParallel(launch);
    runTasks(launch, 0, launch.taskCount, queues[0].privateMemory);
  }

  /// Runs one batch tile of one of `launch.subLaunches` on the calling thread.
  void runBatchTile(const abi::Launch& launch, const abi::Launch& subLaunch, int64_t tile,
                    uint8_t* privateMemory) const {
    int64_t tasksPerTile = subLaunch.taskCount / launch.taskCount;
    subLaunch.kernel(arena, subLaunch.offsets.items, tile * tasksPerTile, (tile + 1) * tasksPerTile,
                     privateMemory);
  }

 private:
  /// Tasks are claimed in chunks, so that a range and its launch's epoch fit in one atomic word.
  /// A chunk is one task, unless a launch has more tasks than this.
  static constexpr int64_t maxChunkCount = (1 << 12) - 1;
  /// All that a thread needs to claim tasks. The epoch counts the parallel launches.
  struct Dispatch {
    uint64_t epoch : 40, chunkCount : 12, maxClaimSize : 12;
  };
  /// With an earlier launch's epoch, it stands for a worker's whole share of the current one.
  struct ChunkRange {
    uint64_t epoch : 40, begin : 12, end : 12;
  };
  struct alignas(64) TaskQueue {
    std::atomic<ChunkRange> unclaimed;
    uint8_t* privateMemory;
  };
  enum class WorkerState : int { AllAwake, SomeAsleep, Stopping };

  void runTasks(const abi::Launch& launch, int64_t begin, int64_t end,
                uint8_t* privateMemory) const {
    if (launch.kernel) return launch.kernel(arena, launch.offsets.items, begin, end, privateMemory);
    for (int64_t tile = begin; tile < end; ++tile)
      for (const abi::Launch& subLaunch : launch.subLaunches)
        runBatchTile(launch, subLaunch, tile, privateMemory);
  }
  void dropInheritedWorkers();
  void runTilesByStage(const abi::Launch& launch);
  void runInParallel(const abi::Launch& launch, int64_t tasksPerTile = 0);
  void runClaimedTasks(int64_t begin, int64_t end, size_t self) const;
  size_t countQueues(Dispatch dispatch) const {
    return std::min<size_t>(queues.size(), dispatch.chunkCount);
  }
  bool isCurrent(Dispatch dispatch) const {
    return published.load(std::memory_order::relaxed).epoch == dispatch.epoch;
  }
  ChunkRange getShare(Dispatch dispatch, size_t owner) const;
  void drainQueues(Dispatch dispatch, size_t self);
  int64_t drainQueue(Dispatch dispatch, size_t owner, size_t self);
  void runWorker(size_t self);
  bool waitForTasks(Dispatch& dispatch, size_t self);

  uint8_t* arena;
  std::vector<TaskQueue> queues;
  std::vector<std::thread> workers;
  int forkDepth = 0;                     ///< Of the process that started `workers`.
  alignas(64) uint64_t launchCount = 0;  ///< Only the caller accesses it.
  alignas(64) std::atomic<Dispatch> published;
  const abi::Launch* currentLaunch = nullptr;        ///< Valid while the reader holds a claim.
  int64_t currentTasksPerTile = 0;                   ///< Not 0 if `currentLaunch` is a sub-launch.
  alignas(64) std::atomic<int64_t> unfinishedCount;  ///< Of chunks.
  alignas(64) std::atomic<WorkerState> workerState;
};

}  // namespace onnxc::runtime
