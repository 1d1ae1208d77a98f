// The arithmetic behind each `Combiner`, on scalars or vectors.
#pragma once

#include "dialects/kernel/Kernel.h"

namespace onnxc::kernel {

/// Max and Min propagate NaN.
Value combineValues(ImplicitLocOpBuilder& builder, Combiner combiner, Value a, Value b);

/// The identity element of `combiner`.
TypedAttr getIdentity(Combiner combiner, Type type);

}  // namespace onnxc::kernel
