// Threads, barriers, warps and memory checks. Two threads that touch one word of shared memory
// between the same two barriers, one of them writing, are a race in whatever order they ran.
#include "test/cuda_emulator/Block.h"

#include <fmt/format.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace onnxc::emulator {
namespace {

constexpr size_t maxSharedBytes = 227 << 10;
constexpr size_t stackBytes = 256 << 10;
constexpr int lanes = 32;
constexpr int noThread = -1;
constexpr int multipleThreads = -2;

enum class State : uint8_t { Ready, AtBarrier, InWarpOp, Done };

struct AsyncCopy {
  std::byte* to;
  const std::byte* from;
  size_t bytes, sourceBytes;
};

struct Thread {
  /// The committed groups, oldest first, and then the open one.
  std::deque<std::vector<AsyncCopy>> copyGroups;
  bool hasWaited = false;  ///< For the previous kernel.
  std::jmp_buf context;    // Unlike swapcontext, _longjmp makes no system call.
  std::unique_ptr<std::byte[]> stack;
  State state = State::Ready;
  uint32_t* words = nullptr;
  void (*warpOp)(Thread* warp) = nullptr;
};

/// The last use of a word of shared memory.
struct Shadow {
  int writer = noThread, reader = noThread;
  int64_t written = -1, read = -1;  // Between which barriers.
};

struct Block {
  const Launch* launch;
  const Allocations* allocations;
  unsigned index;
  int current;
  int64_t phase = 0, firstPhase = 0;
  std::string fault;
  std::jmp_buf scheduler;
  std::array<Thread, 1024> threads;
  std::vector<Shadow> shadows = std::vector<Shadow>(maxSharedBytes / 2);
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are to be repeatable.
} block;

// NOLINTBEGIN(cert-err52-cpp): a fiber holds nothing that needs unwinding when it is left.
void suspendThread(State state) {
  Thread& thread = block.threads[block.current];
  thread.state = state;
  if (!_setjmp(thread.context)) _longjmp(block.scheduler, 1);
}

void runThreadLoop() {
  while (true) {
    block.launch->kernel->entry(block.launch->parameters.data());
    suspendThread(State::Done);
  }
}

void resumeThread(int threadIndex) {
  block.current = threadIndex;
  Thread& thread = block.threads[threadIndex];
  if (_setjmp(block.scheduler)) return;
  if (thread.stack) _longjmp(thread.context, 1);
  thread.stack = std::make_unique_for_overwrite<std::byte[]>(stackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {thread.stack.get(), 0, stackBytes};
  makecontext(&start, runThreadLoop, 0);
  setcontext(&start);
}
// NOLINTEND(cert-err52-cpp)

/// The thread never runs again: a fault invalidates the context, as it does on a GPU.
void raiseFault(std::string_view reason) {
  block.fault = fmt::format("block {}, thread {}: {}", block.index, block.current, reason);
  suspendThread(State::Done);
}

/// Wakes the threads whose barrier or warp instruction is complete. False if there are none.
bool wakeThreads(int count) {
  auto areAllIn = [](Thread* first, int size, State state) {
    return std::all_of(first, first + size,
                       [&](const Thread& thread) { return thread.state == state; });
  };
  auto wake = [](Thread* first, int size) {
    std::for_each(first, first + size, [](Thread& thread) { thread.state = State::Ready; });
  };
  Thread* threads = block.threads.data();
  bool any = false;
  for (Thread* warp = threads; warp + lanes <= threads + count; warp += lanes) {
    if (!areAllIn(warp, lanes, State::InWarpOp)) continue;
    warp->warpOp(warp);
    wake(warp, lanes);
    any = true;
  }
  if (any) return true;
  if (areAllIn(threads, count, State::AtBarrier)) {
    ++block.phase;
    wake(threads, count);
    return true;
  }
  if (!areAllIn(threads, count, State::Done))
    block.fault = fmt::format("block {}: only some threads reach a barrier or a warp's instruction",
                              block.index);
  return false;
}

template <void (*op)(Thread*)>
void runWarpOp(uint32_t* words) {
  block.threads[block.current].words = words;
  block.threads[block.current].warpOp = op;
  suspendThread(State::InWarpOp);
}

/// Operands: the lanes that take part, the value, the mask, and the last lane.
void shuffleButterfly(Thread* warp) {
  for (int lane = 0; lane < lanes; ++lane)
    warp[lane].words[0] = warp[lane ^ warp[lane].words[2]].words[1];
}

/// The fragments are as the PTX manual gives them for m16n8k8 (tf32) and m16n8k16 (bf16). Operands:
/// four registers of A, two of B, and four sums. `packed` is how many numbers a register holds.
template <int packed>
void multiplyFragments(Thread* warp) {
  auto getElement = [&](int line, int k, int word) {
    uint32_t bits = warp[4 * line + k / packed % 4].words[word];
    return std::bit_cast<float>(packed == 1 ? bits & ~0x1FFFU
                                : k % 2     ? bits & ~0xFFFFU
                                            : bits << 16);
  };
  std::array<std::array<float, 4>, lanes> sums{};
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int row = lane / 4 + (i < 2 ? 0 : 8);
      int column = lane % 4 * 2 + i % 2;
      sums[lane][i] = std::bit_cast<float>(warp[lane].words[6 + i]);
      for (int k = 0; k < 8 * packed; ++k) {
        int half = k / (4 * packed);
        sums[lane][i] +=
            getElement(row % 8, k, row / 8 + 2 * half) * getElement(column, k, 4 + half);
      }
    }
  }
  for (int lane = 0; lane < lanes; ++lane)
    std::ranges::transform(sums[lane], warp[lane].words, std::bit_cast<uint32_t, float>);
}

/// Operands: the lanes that take part, and a condition.
void collectBallot(Thread* warp) {
  uint32_t bits = 0;
  for (int lane = 0; lane < lanes; ++lane) bits |= (warp[lane].words[1] & 1) << lane;
  for (int lane = 0; lane < lanes; ++lane) warp[lane].words[0] = bits;
}

template <typename T>
T readOperand(const uint32_t* words) {
  T value;
  std::memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

/// Lanes 8m to 8m + 7 give the rows of matrix m. Lane 4g + t gets elements 2t and 2t + 1 of row g
/// of each matrix, or of its transpose.
template <bool transposes>
void distributeMatrices(Thread* warp) {
  std::array<const uint16_t*, lanes> rows{};
  for (int lane = 0; lane < lanes; ++lane)
    rows[lane] = readOperand<const uint16_t*>(warp[lane].words);
  for (int lane = 0; lane < lanes; ++lane)
    for (int matrix = 0; matrix < 4; ++matrix) {
      auto getElement = [&](int column) -> uint32_t {
        return transposes ? rows[8 * matrix + column][lane / 4]
                          : rows[8 * matrix + lane / 4][column];
      };
      warp[lane].words[matrix] = getElement(lane % 4 * 2) | getElement(lane % 4 * 2 + 1) << 16;
    }
}

template <bool transposes>
void loadMatrices(uint32_t* words) {
  checkShared(readOperand<uintptr_t>(words), 16, 16, false);
  runWarpOp<distributeMatrices<transposes>>(words);
}

/// The destination holds NaN until the thread waits for the copy.
template <size_t bytes>
void startCopy(uint32_t* words) {
  AsyncCopy copy{readOperand<std::byte*>(words), readOperand<const std::byte*>(words + 2), bytes,
                 words[4]};
  checkGlobal(reinterpret_cast<uintptr_t>(copy.from), bytes, bytes, false);
  checkShared(reinterpret_cast<uintptr_t>(copy.to), bytes, bytes, true);
  std::memset(copy.to, 0xFF, bytes);
  block.threads[block.current].copyGroups.back().push_back(copy);
}

void waitForCopies(uint32_t* words) {
  auto& groups = block.threads[block.current].copyGroups;
  for (; groups.size() > words[0] + 1; groups.pop_front())
    for (const AsyncCopy& copy : groups.front()) {
      checkShared(reinterpret_cast<uintptr_t>(copy.to), copy.bytes, copy.bytes, true);
      std::memcpy(std::memset(copy.to, 0, copy.bytes), copy.from, copy.sourceBytes);
    }
}

/// The 16 numbers along K of one row or column of a wgmma operand with the 128-byte swizzle, by the
/// canonical layouts of the PTX manual.
std::array<float, 16> readOperandLine(uint64_t descriptor, bool isTransposed, size_t line) {
  auto getField = [&](int firstBit) { return (descriptor >> firstBit & 0x3FFF) << 4; };
  if (descriptor >> 62 != 1)
    raiseFault("a matrix descriptor has a swizzle other than that of 128 bytes");
  size_t start = getField(0), leadingBytes = getField(16), strideBytes = getField(32);
  std::array<float, 16> numbers{};
  for (size_t k = 0; k < numbers.size(); ++k) {
    size_t offset = start + (isTransposed ? line / 64 * leadingBytes + line % 64 * 2 +
                                                k / 8 * strideBytes + k % 8 * 128
                                          : line / 8 * strideBytes + line % 8 * 128 + k * 2);
    std::byte* address = getSharedMemory() + (offset ^ (offset >> 7 & 7) << 4);
    if (k % 8 == 0) checkShared(reinterpret_cast<uintptr_t>(address) & ~uintptr_t{3}, 2, 2, false);
    numbers[k] = std::bit_cast<float>(uint32_t{*reinterpret_cast<uint16_t*>(address)} << 16);
  }
  return numbers;
}

bool isNan(uint32_t bits) { return (bits << 1) > 0xFF000000; }

}  // namespace

uint32_t roundToBf16(uint32_t bits) {
  return isNan(bits) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

bool isAllocated(const Allocations& allocations, uintptr_t address, size_t bytes) {
  auto next = allocations.upper_bound(address);
  return next != allocations.begin() &&
         address + bytes <= std::prev(next)->first + std::prev(next)->second;
}

std::string runBlock(const Launch& launch, unsigned index, const Allocations& allocations) {
  if (launch.sharedBytes > maxSharedBytes)
    return fmt::format("{} bytes of shared memory exceed the limit of {}", launch.sharedBytes,
                       maxSharedBytes);
  unsigned threads = launch.threadCount;
  block.launch = &launch;
  block.allocations = &allocations;
  block.index = index;
  block.firstPhase = ++block.phase;
  std::vector<int> order(threads);
  std::iota(order.begin(), order.end(), 0);
  for (int threadIndex : order) {
    Thread& thread = block.threads[threadIndex];
    thread.state = State::Ready;
    thread.hasWaited = !launch.isProgrammatic;
    thread.copyGroups.assign(1, {});
  }
  do {
    std::ranges::shuffle(order, block.random);
    for (int thread : order)
      if (block.fault.empty() && block.threads[thread].state == State::Ready) resumeThread(thread);
  } while (block.fault.empty() && wakeThreads(static_cast<int>(threads)));
  return block.fault;
}

std::byte* getSharedMemory() {
  constexpr size_t window = 256 << 10;  // A matrix descriptor keeps the low 18 bits of an address.
  static auto* memory = static_cast<std::byte*>(std::aligned_alloc(window, window));
  return memory;
}

void multiplyInWarpgroup(uint32_t* words, uint64_t accumulatorCount, uint64_t transposesA,
                         uint64_t transposesB) {
  auto a = readOperand<uint64_t>(words + accumulatorCount);
  auto b = readOperand<uint64_t>(words + accumulatorCount + 2);
  size_t lane = block.current % lanes, firstRow = block.current / lanes % 4 * 16 + lane / 4;
  std::array rows{readOperandLine(a, transposesA, firstRow),
                  readOperandLine(a, transposesA, firstRow + 8)};
  for (size_t index = 0; index < accumulatorCount; ++index) {
    const auto& row = rows[index % 4 / 2];
    auto column = readOperandLine(b, transposesB, index / 4 * 8 + lane % 4 * 2 + index % 2);
    words[index] = std::bit_cast<uint32_t>(std::inner_product(
        row.begin(), row.end(), column.begin(), std::bit_cast<float>(words[index])));
  }
}

void checkGlobal(uintptr_t address, uint64_t bytes, uint64_t alignment, uint64_t isStore) {
  if (!isAllocated(*block.allocations, address, bytes))
    raiseFault(isStore ? "a store is out of bounds" : "a load is out of bounds");
  if (address % alignment) raiseFault("an access is misaligned");
  if (isStore && !block.threads[block.current].hasWaited)
    raiseFault("a store precedes the wait for the previous kernel");
}

void checkShared(uintptr_t address, uint64_t bytes, uint64_t alignment, uint64_t isStore) {
  uintptr_t offset = address - reinterpret_cast<uintptr_t>(getSharedMemory());
  if (offset > maxSharedBytes || offset + bytes > block.launch->sharedBytes)
    raiseFault("an access to shared memory is out of bounds");
  if (address % alignment) raiseFault("an access to shared memory is misaligned");
  for (uintptr_t byte = offset; byte < offset + bytes; byte += 4) {
    Shadow& shadow = block.shadows[byte / 2];
    bool isRead = shadow.read == block.phase && shadow.reader != block.current;
    if ((shadow.written == block.phase && shadow.writer != block.current) || (isStore && isRead))
      raiseFault("a race on shared memory: a barrier is missing");
    if (isStore) {
      shadow.writer = block.current;
      shadow.written = block.phase;
    } else {
      if (shadow.written < block.firstPhase)
        raiseFault("a race on shared memory: a word is read before its first write");
      shadow.reader = isRead ? multipleThreads : block.current;
      shadow.read = block.phase;
    }
  }
}

Intrinsic findIntrinsic(std::string_view name) {
  static const std::map<std::string_view, Intrinsic> intrinsics{
      {"read.ptx.sreg.tid.x", [](uint32_t* words) { *words = block.current; }},
      {"read.ptx.sreg.ctaid.x", [](uint32_t* words) { *words = block.index; }},
      {"barrier.cta.sync.aligned.all", [](uint32_t*) { suspendThread(State::AtBarrier); }},
      {"shfl.sync.bfly.i32", runWarpOp<shuffleButterfly>},
      {"vote.ballot.sync", runWarpOp<collectBallot>},
      {"griddepcontrol.wait", [](uint32_t*) { block.threads[block.current].hasWaited = true; }},
      {"griddepcontrol.launch.dependents", [](uint32_t*) {}},
      {"cp.async.ca.shared.global.4.s", startCopy<4>},
      {"cp.async.ca.shared.global.8.s", startCopy<8>},
      {"cp.async.ca.shared.global.16.s", startCopy<16>},
      {"cp.async.cg.shared.global.16.s", startCopy<16>},
      {"cp.async.commit.group",
       [](uint32_t*) { block.threads[block.current].copyGroups.emplace_back(); }},
      {"cp.async.wait.group", waitForCopies},
      {"ldmatrix.sync.aligned.m8n8.x4.b16.p3", loadMatrices<false>},
      {"ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3", loadMatrices<true>},
      // wgmma completes at once here, so its fences and its wait have nothing to order.
      {"fence.proxy.async.shared::cta;", [](uint32_t*) {}},
      {"wgmma.fence.sync.aligned", [](uint32_t*) {}},
      {"wgmma.commit_group.sync.aligned", [](uint32_t*) {}},
      {"wgmma.wait_group.sync.aligned 0;", [](uint32_t*) {}},
      {"ex2.approx.ftz.f",
       [](uint32_t* words) {
         auto x = std::bit_cast<float>(*words);
         *words = x < -126 ? 0 : std::bit_cast<uint32_t>(std::exp2(x));
       }},
      {"mma.m16n8k8.row.col.tf32", runWarpOp<multiplyFragments<1>>},
      {"mma.m16n8k16.row.col.bf16", runWarpOp<multiplyFragments<2>>},
      {"f2tf32.rna",
       [](uint32_t* words) { *words = (isNan(*words) ? 0x7FFFFFFF : *words + 0x1000) & ~0x1FFFU; }},
      {"ff2bf16x2.rn",
       [](uint32_t* words) { *words = roundToBf16(words[0]) << 16 | roundToBf16(words[1]); }},
  };
  auto found = intrinsics.find(name);
  return found == intrinsics.end() ? nullptr : found->second;
}

}  // namespace onnxc::emulator
