// Chooses the loop of a nest that is mapped to a vector's lanes or a warp's threads.
#pragma once

#include "dialects/kernel/Nest.h"

namespace onnxc::kernel {

/// What the cost model needs to know about buffers, whose layouts may be unassigned.
struct MemoryModel {
  /// Whether some permitted layout gives the access a stride of 1 in `loop`.
  function_ref<bool(const Access&, int64_t loop)> isContiguous;
  /// The cycles to copy a load's data into contiguous order, if that is permitted.
  function_ref<std::optional<double>(const Access&, int64_t loop)> estimateRepackCycles = nullptr;
  bool decidesResultLayout = false;  ///< The choice determines the layout of a result.
};

struct VectorChoice {
  std::optional<int64_t> loop;
  SmallVector<const Access*> repacked;  ///< The loads that are worth copying first.
};

VectorChoice chooseVectorLoop(const NestInfo& info, int64_t lanes, const MemoryModel& memory);

/// The choice for a nest whose buffers are flat.
std::optional<int64_t> chooseVectorLoop(const NestInfo& info, int64_t lanes);

}  // namespace onnxc::kernel
