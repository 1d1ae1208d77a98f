// Calls a custom operator's function on buffers in the arena.
#pragma once

#include <array>

#include "runtime/abi/Abi.h"
#include "runtime/api/onnxc_op.h"

namespace onnxc::runtime {

static_assert(sizeof(onnxc_op_attribute) == sizeof(abi::CustomAttribute));

inline void callCustomOperator(const abi::Launch& launch, uint64_t arena, void* stream) {
  const abi::CustomCall& custom = *launch.customCall;
  std::array<onnxc_op_tensor, abi::maxCustomArguments> tensors{};
  onnxc_op_tensor* tensor = tensors.data();
  const int64_t* offset = launch.offsets.items;
  for (const auto& [shape, size, type] : custom.arguments) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the arena may be on a device.
    auto* data = size > 0 ? reinterpret_cast<void*>(arena + *offset++) : nullptr;
    *tensor++ = {data, shape.items, shape.count, size, static_cast<int64_t>(type)};
  }
  onnxc_op_call call{tensors.data(),
                     custom.inputCount,
                     tensors.data() + custom.inputCount,
                     custom.arguments.count - custom.inputCount,
                     reinterpret_cast<const onnxc_op_attribute*>(custom.attributes.items),
                     custom.attributes.count,
                     stream};
  custom.function(&call);
}

}  // namespace onnxc::runtime
