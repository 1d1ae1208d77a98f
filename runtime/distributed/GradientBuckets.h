// A training step that overlaps the gradients' all-reduce with the backward pass.
#pragma once

#include <deque>
#include <vector>

#include "runtime/abi/Abi.h"

namespace onnxc::runtime {

/// The gradients are allocated in the order that they are computed, so a bucket is one contiguous
/// range of the arena. Its all-reduce starts after the last launch that accesses it.
class AllReduceStep {
 public:
  AllReduceStep(const abi::Model& model, const abi::Program& step);
  AllReduceStep(const AllReduceStep&) = delete;

  abi::Program getProgram() const { return {launches.data(), std::ssize(launches)}; }

 private:
  struct Bucket {
    int64_t begin, end;
    abi::CustomArgument floats{};
    abi::CustomCall start{};
  };

  void findBuckets(const abi::Model& model);

  std::deque<Bucket> buckets;
  std::vector<abi::Launch> launches;
};

}  // namespace onnxc::runtime
