// Computes, at run time, which tokens the masks of a model's attention let others depend on.
#pragma once

#include "compiler/packing/TokenAnalysis.h"

namespace onnxc::layer {

/// Whether data enters the mask of `attention`, as padding does.
bool hasDataMask(const TokenAnalysis& analysis, Attention attention);

/// Whether any element of `mask` along `axes` is true.
Tensor reduceAny(Tensor mask, AxesRef axes);

/// `isRead`, which is [rows, positions], and every token that those depend on through attention.
Tensor addAttendedTokens(const TokenAnalysis& analysis, Tensor isRead);

}  // namespace onnxc::layer
