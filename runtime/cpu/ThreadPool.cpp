// A work-stealing thread pool whose overhead suits launches of a microsecond.
#include "runtime/cpu/ThreadPool.h"

#include <pthread.h>

#include <utility>

#include "runtime/portable/FloatMode.h"

namespace onnxc::runtime {
namespace {

using enum std::memory_order;

// A waiting thread spins for tens of microseconds, then yields for about a millisecond. After that
// a worker sleeps.
constexpr int spinCount = 1000;
constexpr int yieldCount = 2000;

// Run-time loop bounds leave the work in a few adjacent tasks, which no claim may take all of.
constexpr int minClaimsPerThread = 8;

void backOff(int64_t attempt) {
  if (attempt >= spinCount) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("isb");  // Most AArch64 cores do not pause for `yield`.
#endif
}

/// The number of forks between the process of the first call and this one.
int getForkDepth() {
  static int depth = 0;
  [[maybe_unused]] static int status = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace

// A child of fork has only the forking thread. Joining or detaching the others' handles is
// undefined, so they are leaked.
void ThreadPool::dropInheritedWorkers() {
  if (std::exchange(forkDepth, getForkDepth()) == getForkDepth()) return;
  for (std::thread& worker : workers) std::construct_at(&worker);
  workers.clear();
}

ThreadPool::~ThreadPool() {
  dropInheritedWorkers();
  workerState = WorkerState::Stopping;
  workerState.notify_all();
  for (std::thread& worker : workers) worker.join();
}

ThreadPool::ChunkRange ThreadPool::getShare(Dispatch dispatch, size_t owner) const {
  size_t queueCount = countQueues(dispatch);
  return {dispatch.epoch, owner * dispatch.chunkCount / queueCount,
          (owner + 1) * dispatch.chunkCount / queueCount};
}

// With more threads than batch tiles, they share each sub-launch. Tile i then keeps its private
// buffers in the memory of thread i.
void ThreadPool::runTilesByStage(const abi::Launch& launch) {
  for (const abi::Launch& subLaunch : launch.subLaunches)
    runInParallel(subLaunch, subLaunch.taskCount / launch.taskCount);
}

void ThreadPool::runClaimedTasks(int64_t begin, int64_t end, size_t self) const {
  if (currentTasksPerTile == 0)
    return runTasks(*currentLaunch, begin, end, queues[self].privateMemory);
  for (int64_t task = begin; task < end; ++task)
    runTasks(*currentLaunch, task, task + 1, queues[task / currentTasksPerTile].privateMemory);
}

void ThreadPool::runInParallel(const abi::Launch& launch, int64_t tasksPerTile) {
  size_t threadCount = queues.size();
  dropInheritedWorkers();
  while (workers.size() + 1 < threadCount)
    workers.emplace_back(&ThreadPool::runWorker, this, workers.size() + 1);

  Dispatch dispatch{++launchCount};
  dispatch.chunkCount = std::min(launch.taskCount, maxChunkCount);
  dispatch.maxClaimSize =
      launch.kernel ? (dispatch.chunkCount - 1) / (threadCount * minClaimsPerThread) + 1 : 1;
  unfinishedCount.store(dispatch.chunkCount, relaxed);
  // A plain store overlaps its cache miss with the others, which the first claim could not.
  queues[0].unclaimed.store(getShare(dispatch, 0), relaxed);
  currentLaunch = &launch;
  currentTasksPerTile = tasksPerTile;
  published.store(dispatch, release);
  // A worker that goes to sleep just now misses this launch, and the next launch wakes it.
  if (workerState.load(relaxed) == WorkerState::SomeAsleep) {
    workerState = WorkerState::AllAwake;
    workerState.notify_all();
  }
  drainQueues(dispatch, 0);
  for (int64_t attempt = 0; unfinishedCount.load(acquire) > 0; ++attempt) backOff(attempt);
}

void ThreadPool::drainQueues(Dispatch dispatch, size_t self) {
  for (size_t i = 0, queueCount = countQueues(dispatch); i < queueCount; ++i) {
    if (int64_t chunkCount = drainQueue(dispatch, (self + i) % queueCount, self)) {
      if (unfinishedCount.fetch_sub(chunkCount, release) == chunkCount) return;
    } else if (self == 0 ? unfinishedCount.load(relaxed) == 0 : !isCurrent(dispatch)) {
      return;  // Workers leave the counter's cache line to those that decrement it.
    }
  }
}

// A claim takes at most half of the remaining chunks, so the last ones are small. The owner takes
// from the front and thieves from the back, which keeps adjacent tasks together.
int64_t ThreadPool::drainQueue(Dispatch dispatch, size_t owner, size_t self) {
  std::atomic<ChunkRange>& unclaimed = queues[owner].unclaimed;
  int64_t claimedCount = 0;
  for (;;) {
    ChunkRange observed = unclaimed.load(acquire), rest = observed;
    if (observed.epoch != dispatch.epoch) {
      if (owner == 0 || !isCurrent(dispatch)) return claimedCount;  // A later launch has begun.
      rest = getShare(dispatch, owner);
    }
    int64_t size = std::min<int64_t>((rest.end - rest.begin + 1) / 2, dispatch.maxClaimSize);
    if (size == 0) return claimedCount;
    int64_t first = owner == self ? rest.begin : rest.end - size;
    if (owner == self)
      rest.begin += size;
    else
      rest.end -= size;
    if (!unclaimed.compare_exchange_weak(observed, rest, release, relaxed)) continue;
    auto getTask = [&](int64_t chunk) {
      return dispatch.chunkCount < maxChunkCount ? chunk
                                                 : chunk * currentLaunch->taskCount / maxChunkCount;
    };
    runClaimedTasks(getTask(first), getTask(first + size), self);
    claimedCount += size;
  }
}

void ThreadPool::runWorker(size_t self) {
  FloatModeScope floatMode;
  for (Dispatch dispatch{}; waitForTasks(dispatch, self);) drainQueues(dispatch, self);
}

/// Replaces `dispatch` with a later one in which the thread has a share. False if the pool stops.
bool ThreadPool::waitForTasks(Dispatch& dispatch, size_t self) {
  uint64_t finishedEpoch = dispatch.epoch;
  for (int attempt = 0;; ++attempt) {
    dispatch = published.load(acquire);
    if (dispatch.epoch != finishedEpoch && self < dispatch.chunkCount) return true;
    if (workerState.load(relaxed) == WorkerState::Stopping) return false;
    backOff(attempt);
    if (attempt < spinCount + yieldCount) continue;
    WorkerState expected = WorkerState::AllAwake;
    workerState.compare_exchange_strong(expected, WorkerState::SomeAsleep);
    workerState.wait(WorkerState::SomeAsleep);
    attempt = 0;
  }
}

}  // namespace onnxc::runtime
