// Random numbers that are the same on every machine, which the standard distributions' are not.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "runtime/host/Hash.h"

namespace onnxc::runtime {

/// SplitMix64. A generator depends only on its seed and stream, so a checkpoint needs only those.
class RandomGenerator {
 public:
  RandomGenerator(uint64_t seed, uint64_t stream) : state(mixBits(mixBits(seed) + stream)) {}

  int64_t sampleBelow(int64_t bound) {
    state += increment;
    return static_cast<int64_t>(static_cast<__uint128_t>(mixBits(state)) * bound >> 64);
  }

  /// A copy that has advanced by `sampleCount` samples.
  RandomGenerator skipSamples(int64_t sampleCount) const {
    RandomGenerator advanced = *this;
    advanced.state += increment * sampleCount;
    return advanced;
  }

  void shuffle(std::span<int64_t> items) {
    for (int64_t remaining = std::ssize(items); remaining > 1; --remaining)
      std::swap(items[remaining - 1], items[sampleBelow(remaining)]);
  }

 private:
  static constexpr uint64_t increment = 0x9E3779B97F4A7C15;

  uint64_t state;
};

}  // namespace onnxc::runtime
