// Queries on a model's descriptor.
#pragma once

#include "runtime/portable/DataTypes.h"
#include "runtime/portable/Status.h"

namespace onnxc::runtime {

using abi::Role;

inline const abi::Tensor* findTensor(const abi::Model& model, Role role, StringView name) {
  for (const abi::Tensor& tensor : model.tensors)
    if (tensor.role == role && isEqual(tensor.name, name)) return &tensor;
  return nullptr;
}

/// Whether `tensor` belongs to the model, rather than to a training run.
inline bool isWeight(const abi::Tensor& tensor) {
  return tensor.role == Role::Parameter || tensor.role == Role::Frozen ||
         tensor.role == Role::Statistic;
}

/// The optimizer state that training yields instead of `weight`, such as its average; or null.
inline const abi::Tensor* findResultTensor(const abi::Model& model, const abi::Tensor& weight) {
  for (const abi::Tensor& tensor : model.tensors) {
    if (tensor.role != Role::OptimizerState) continue;
    const char* suffix = skipPrefix(tensor.name, abi::resultPrefix);
    if (suffix && isEqual(suffix, ".", weight.name)) return &tensor;
  }
  return nullptr;
}

inline int64_t countElements(abi::List<int64_t> shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

/// The size of the tensor's row-major value in its storage type.
inline int64_t getDenseBytes(const abi::Tensor& tensor) {
  return countElements(tensor.shape) * getStorageType(tensor).bytes;
}

/// The bytes in the arena from a tensor's first element to the end of its last.
inline int64_t getExtentBytes(const abi::Tensor& tensor) {
  int64_t extent = 1;
  for (abi::LayoutDimension dimension : tensor.layout)
    extent += (dimension.size - 1) * dimension.stride;
  return countElements(tensor.shape) == 0 ? 0 : extent * getStorageType(tensor).bytes;
}

/// A model without a batch axis counts as having one row: the whole of each input and output.
inline int64_t getBatchRowCount(const abi::Model& model) {
  return model.batch > 0 ? model.batch : 1;
}

inline int64_t getRowBytes(const abi::Model& model, const abi::Tensor& tensor) {
  return getDenseBytes(tensor) / getBatchRowCount(model);
}

/// Includes a margin, since kernels may read one vector past the end of a buffer.
inline int64_t getRequiredMemoryBytes(const abi::Model& model) {
  return model.arenaBytes + abi::arenaAlignment;
}

inline Reader getEmbeddedFile(const abi::Model& model) {
  return {model.file.items, model.file.count};
}

/// 0 if `objective` does not classify.
inline int64_t getClassCount(const abi::Objective& objective) {
  return skipPrefix(objective.loss, "bce") ? 2 : objective.classCount;
}

inline onnxc_status checkHasObjective(const abi::Model& model) {
  if (model.objectives.count > 0) return ONNXC_OK;
  return setError(ONNXC_BAD_ARGUMENT,
                  "the model was compiled with --loss none and can only predict; compile with "
                  "another --loss");
}

/// Whether the model, and `objective` if it is not null, accept `rowCount` of `batchSize` rows.
inline onnxc_status checkRowCount(const abi::Model& model, const abi::Objective* objective,
                                  int64_t rowCount, int64_t batchSize) {
  if (rowCount < 1 || rowCount > batchSize)
    return setError(ONNXC_BAD_ARGUMENT, "a batch has 1 to {} rows, not {}", batchSize, rowCount);
  const char* dependency = model.crossBatchDependency;
  if (!dependency && objective) dependency = objective->crossBatchDependency;
  if (rowCount == batchSize || !dependency) return ONNXC_OK;
  return setError(ONNXC_BAD_ARGUMENT,
                  "a batch has only {} of its {} rows, and short batches are ruled out by {}; pass "
                  "full batches (see --drop-last), or compile with a --batch that divides the rows",
                  rowCount, batchSize, dependency);
}

}  // namespace onnxc::runtime
