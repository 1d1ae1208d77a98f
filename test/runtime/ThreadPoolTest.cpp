// The thread pool runs every task once, and orders one launch before the next.
#include <gtest/gtest.h>

#include <cfloat>
#include <numeric>

#include "runtime/cpu/ThreadPool.h"
#include "runtime/portable/FloatMode.h"

namespace onnxc::runtime {
namespace {

template <typename T>
uint8_t* asArena(T* values) {
  return reinterpret_cast<uint8_t*>(values);
}

/// to[i] = from[size - 1 - i] + 1, so each thread reads what another one wrote.
void addReversed(uint8_t* arena, const int64_t* offsets, int64_t begin, int64_t end, uint8_t*) {
  auto* values = reinterpret_cast<int64_t*>(arena);
  int64_t from = offsets[0], to = offsets[1], size = offsets[2];
  for (int64_t i = begin; i < end; ++i) values[to + i] += values[from + size - 1 - i] % 7 + 1;
}

std::vector<int64_t> addReversedRepeatedly(int threads, int64_t size) {
  std::vector<int64_t> values(2 * size);
  std::iota(values.begin(), values.end(), 0);
  const int64_t forward[] = {0, size, size}, backward[] = {size, 0, size};
  const abi::Launch launches[] = {{addReversed, {forward, 3}, size},
                                  {addReversed, {backward, 3}, size}};
  ThreadPool pool(threads, asArena(values.data()));
  for (int round = 0; round < 2000; ++round) pool.runLaunch(launches[round % 2]);
  return values;
}

TEST(ThreadPool, MatchesSingleThreadedResult) {
  for (int threads : {2, 3, 8})
    for (int64_t size : {0, 1, 2, 5, 64, 1001, 5000})
      EXPECT_EQ(addReversedRepeatedly(threads, size), addReversedRepeatedly(1, size))
          << threads << " threads, " << size << " tasks";
}

TEST(ThreadPool, LaunchesOfDifferentSizesRunEachTaskOnce) {
  auto increment = [](uint8_t* arena, const int64_t*, int64_t begin, int64_t end, uint8_t*) {
    for (int64_t i = begin; i < end; ++i) ++reinterpret_cast<int64_t*>(arena)[i];
  };
  std::vector<int64_t> actual(40), expected(40);
  ThreadPool pool(16, asArena(actual.data()));
  for (int64_t round = 0; round < 20000; ++round) {
    int64_t taskCount = round * 7 % 41;
    pool.runLaunch({increment, {}, taskCount});
    increment(asArena(expected.data()), nullptr, 0, taskCount, nullptr);
    ASSERT_EQ(actual, expected);
  }
}

/// No task ends until all have begun, which takes a thread for each.
void waitAtBarrier(uint8_t* arena, const int64_t* offsets, int64_t begin, int64_t end, uint8_t*) {
  auto& arrived = *reinterpret_cast<std::atomic<int64_t>*>(arena);
  for (++arrived; arrived < offsets[0];) std::this_thread::yield();
  volatile float tiny = FLT_MIN;
  if (tiny / 2 == 0) ++*(&arrived + 1);
}

TEST(ThreadPool, EveryThreadRunsATaskAndFlushesDenormals) {
  const int64_t threads = 4;
  std::atomic<int64_t> counts[2] = {};
  ThreadPool pool(threads, asArena(counts));
  {
    FloatModeScope floatMode;
    pool.runLaunch({waitAtBarrier, {&threads, 1}, threads});
  }
  EXPECT_EQ(counts[1], threads);
  volatile float tiny = FLT_MIN;
  EXPECT_GT(tiny / 2, 0) << "the caller's mode was not restored";
}

TEST(ThreadPool, AdjacentBatchTilesRunOnDifferentThreads) {
  auto waitInFirstTiles = [](uint8_t* arena, const int64_t* offsets, int64_t begin, int64_t end,
                             uint8_t* privateMemory) {
    if (begin < offsets[0]) waitAtBarrier(arena, offsets, begin, end, privateMemory);
  };
  const int64_t threads = 4, tileCount = 64;
  std::atomic<int64_t> counts[2] = {};
  const abi::Launch subLaunch{waitInFirstTiles, {&threads, 1}, tileCount};
  ThreadPool pool(threads, asArena(counts));
  pool.runLaunch({.taskCount = tileCount, .subLaunches = {&subLaunch, 1}});
  EXPECT_EQ(counts[0], threads);
}

}  // namespace
}  // namespace onnxc::runtime
