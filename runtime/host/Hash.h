// A 64-bit hash that is the same on every machine and in every release, since files store it.
#pragma once

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

/// SplitMix64's finalizer: every input bit affects every output bit.
inline uint64_t mixBits(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

/// Detects accidental differences; it is not cryptographic. `seed` chains several calls.
inline uint64_t hashBytes(std::string_view bytes, uint64_t seed = 0) {
  uint64_t hash = mixBits(seed + bytes.size() + 1), tail = 0;
  for (; bytes.size() >= sizeof hash; bytes.remove_prefix(sizeof hash)) {
    hash = (hash ^ load<uint64_t>(bytes.data())) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  }
  for (unsigned char byte : bytes) tail = tail << 8 | byte;
  return mixBits(hash ^ tail);
}

uint64_t hashValues(const auto& values, uint64_t seed = 0) {
  return hashBytes(viewAsBytes(values), seed);
}

}  // namespace onnxc::runtime
