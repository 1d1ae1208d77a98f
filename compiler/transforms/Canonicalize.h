// The driver for passes that rewrite one op at a time.
#pragma once

#include "dialects/layer/Module.h"
#include "dialects/layer/Tensor.h"

namespace onnxc::layer {

/// Replaces the result of each op by that of `rewrite`, unless that is null. Operands come first.
void rewriteOps(ModuleOp module, function_ref<Tensor(Builder&, Operation*)> rewrite);

}  // namespace onnxc::layer
