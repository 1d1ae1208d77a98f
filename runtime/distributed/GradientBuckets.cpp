// Inserts each bucket's all-reduce into a step's launches.
#include "runtime/distributed/GradientBuckets.h"

#include <map>

#include "runtime/api/onnxc_op.h"
#include "runtime/distributed/ProcessGroup.h"
#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {
namespace {

/// Large enough that network latency is small compared with the transfer time.
constexpr int64_t bucketBytes = 1 << 20;

void startBucket(const onnxc_op_call* call) {
  const onnxc_op_tensor& bucket = call->outputs[0];
  getProcessGroup().allReducer->startAllReduce(
      {static_cast<float*>(bucket.data), static_cast<size_t>(bucket.size)}, call->stream);
}

bool accessesRange(const abi::Launch& launch, int64_t begin, int64_t end) {
  return std::ranges::any_of(launch.offsets,
                             [&](int64_t offset) { return offset >= begin && offset < end; }) ||
         std::ranges::any_of(launch.subLaunches,
                             [&](auto& subLaunch) { return accessesRange(subLaunch, begin, end); });
}

constexpr abi::CustomCall pollCall{
    [](const onnxc_op_call*) { getProcessGroup().allReducer->pollRequests(); }};
constexpr abi::CustomCall waitCall{
    [](const onnxc_op_call* call) { getProcessGroup().allReducer->waitForRequests(call->stream); }};

}  // namespace

void AllReduceStep::findBuckets(const abi::Model& model) {
  std::map<int64_t, const abi::Tensor*> byOffset;
  for (const abi::Tensor& tensor : model.tensors) byOffset[tensor.offset] = &tensor;
  std::string prefix = std::string(abi::accumulatorPrefix) + ".";
  bool isOpen = false;
  for (auto [offset, tensor] : byOffset) {
    bool isAccumulator =
        tensor->role == Role::Runtime && std::string_view(tensor->name).starts_with(prefix);
    if (isAccumulator && !isOpen) buckets.push_back({offset, offset});
    if (isAccumulator) buckets.back().end = offset + getExtentBytes(*tensor);
    isOpen = isAccumulator && buckets.back().end - buckets.back().begin < bucketBytes;
  }
}

AllReduceStep::AllReduceStep(const abi::Model& model, const abi::Program& step) {
  findBuckets(model);
  std::multimap<int64_t, Bucket*> byLastLaunch;
  for (Bucket& bucket : buckets) {
    bucket.floats.elementCount = (bucket.end - bucket.begin) / int64_t{sizeof(float)};
    bucket.start = {startBucket, {&bucket.floats, 1}};
    int64_t last = step.count - 1;
    while (last > 0 && !accessesRange(step.items[last], bucket.begin, bucket.end)) --last;
    byLastLaunch.emplace(last, &bucket);
  }

  auto next = byLastLaunch.begin();
  for (int64_t i = 0; i < step.count; ++i) {
    launches.push_back(step.items[i]);
    for (; next != byLastLaunch.end() && next->first == i; ++next)
      launches.push_back(
          {.offsets = {&next->second->begin, 1}, .customCall = &next->second->start});
    if (next != byLastLaunch.begin()) launches.push_back({.customCall = &pollCall});
  }
  if (!buckets.empty()) launches.push_back({.customCall = &waitCall});
}

}  // namespace onnxc::runtime
