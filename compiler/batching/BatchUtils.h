// Builds what a reduction over the batch needs: a mask of the valid rows, and an all-reduce.
#pragma once

#include "compiler/batching/BatchAxisAnalysis.h"
#include "dialects/layer/Math.h"
#include "dialects/layer/Module.h"

namespace onnxc::layer {

inline bool isDistributed(ModuleOp module) {
  return getTypedAttr<DistributedAttr>(module) != nullptr;
}

/// The sum over the ranks, in a distributed model. After `layer-resolve-batch`, that is the only
/// meaning of `layer.batch_sum`.
///
/// Each rank's gradient of a replicated value covers only its own rows. So the gradient of an
/// all-reduce is an all-reduce, and a parameter's gradient is all-reduced last.
inline Tensor allReduce(ModuleOp module, Tensor x) {
  return isDistributed(module) ? batchSum(x) : x;
}

/// True for the elements of `shape` that belong to valid rows, rather than to padding.
inline Tensor isValidRow(Builder& builder, ModuleOp module, ShapeRef shape, int64_t batch,
                         SubAxis rows = {0}) {
  int64_t size = shape[rows.axis];
  Tensor isValid = prefixMask(builder.read(getRuntimeScalar(module, "rows")), batch);
  isValid = broadcastInDim(isValid, {size / batch / rows.inner, batch, rows.inner}, 1);
  return broadcastInDim(reshape(isValid, size), shape, rows.axis);
}

}  // namespace onnxc::layer
