// Prints the bytes a second at which THREADS threads read a buffer: read_bandwidth BYTES THREADS.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace {

using CacheLine [[gnu::vector_size(64)]] = uint64_t;
std::atomic<uint64_t> checksum;  // Keeps the loads from being optimized away.

/// Reads `streamCount` interleaved streams, since the best number depends on the prefetcher.
void readLines(std::span<const CacheLine> lines, size_t streamCount) {
  CacheLine sum = {};
  size_t streamLength = lines.size() / streamCount;
  for (size_t i = 0; i < streamLength; ++i)
    for (size_t stream = 0; stream < streamCount; ++stream) sum ^= lines[stream * streamLength + i];
  for (int lane = 0; lane < 8; ++lane) checksum ^= sum[lane];
}

double measureSeconds(std::span<const CacheLine> lines, size_t threadCount, size_t streamCount) {
  constexpr int passCount = 10;
  auto start = std::chrono::steady_clock::now();
  std::vector<std::jthread> threads;
  for (size_t i = 0, size = lines.size() / threadCount; i < threadCount; ++i)
    threads.emplace_back([=] {
      for (int pass = 0; pass < passCount; ++pass)
        readLines(lines.subspan(i * size, size), streamCount);
    });
  threads.clear();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
         passCount;
}

}  // namespace

int main(int argumentCount, char** arguments) {
  if (argumentCount != 3) return std::fputs("usage: read_bandwidth BYTES THREADS\n", stderr), 2;
  size_t bytes = std::stoul(arguments[1]), threadCount = std::stoul(arguments[2]);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  std::span lines(static_cast<const CacheLine*>(memory), bytes / sizeof(CacheLine));
  double maxRate = 0;
  for (size_t streamCount : {1, 2, 4, 8})
    maxRate = std::max(maxRate, bytes / measureSeconds(lines, threadCount, streamCount));
  std::printf("%.0f\n", maxRate);
}
