// The `kernel` dialect's ops and attributes.
#pragma once

#include "dialects/layer/Layer.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"

namespace onnxc::kernel {

/// The type of the values that are loaded from and stored in a buffer of this type.
Type getValueType(Type buffer);

}  // namespace onnxc::kernel

#include "dialects/kernel/KernelDialect.h.inc"
#include "dialects/kernel/KernelEnums.h.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/kernel/KernelAttrs.h.inc"
#define GET_OP_CLASSES
#include "dialects/kernel/KernelOps.h.inc"
