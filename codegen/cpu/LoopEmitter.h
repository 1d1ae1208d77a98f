// Emits the loops of a scheduled nest.
#pragma once

#include "codegen/cpu/CpuSchedule.h"

#include "dialects/Support.h"

namespace onnxc::cpu {

/// Runs tasks [begin, end) of the nest. `buffers` has a pointer for each argument of its function.
void emitTasks(ImplicitLocOpBuilder& builder, const kernel::NestInfo& info,
               const Schedule& schedule, ValueRange buffers, Value begin, Value end);

}  // namespace onnxc::cpu
