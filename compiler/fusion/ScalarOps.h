// Each kind of `layer.map` as `arith` and `math` ops on scalars.
#pragma once

#include "dialects/layer/Layer.h"

namespace onnxc {

Value applyMap(ImplicitLocOpBuilder& builder, layer::Map kind, ValueRange inputs, Type result);

}  // namespace onnxc
