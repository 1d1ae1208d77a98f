// Queries on a model's descriptor that allocate or throw.
#pragma once

#include <algorithm>

#include "runtime/host/HostArray.h"
#include "runtime/portable/DescriptorQueries.h"

namespace onnxc::runtime {

inline std::vector<const abi::Tensor*> getTensors(const abi::Model& model, Role role) {
  std::vector<const abi::Tensor*> tensors;
  for (const abi::Tensor& tensor : model.tensors)
    if (tensor.role == role) tensors.push_back(&tensor);
  return tensors;
}

inline Shape getShape(const abi::Tensor& tensor) {
  return {tensor.shape.begin(), tensor.shape.end()};
}

inline Shape getRowShape(const abi::Model& model, const abi::Tensor& tensor) {
  return {tensor.shape.begin() + (model.batch > 0), tensor.shape.end()};
}

/// The shape of a row whose sequences have `length` positions.
inline Shape getRowShape(const abi::Model& model, const abi::Tensor& tensor, int64_t length) {
  Shape shape = getRowShape(model, tensor);
  if (tensor.lengthAxis > 0) shape[tensor.lengthAxis - 1] = length;
  return shape;
}

inline Bytes getEmbeddedBytes(const abi::Model& model) {
  return Bytes(viewAsBytes(std::span(model.file)));
}

inline int64_t getMaxClassCount(const abi::Model& model) {
  int64_t count = 0;
  for (const abi::Objective& objective : model.objectives)
    count = std::max(count, getClassCount(objective));
  return count;
}

/// The tensors that `objective` needs besides the inputs. Its own `target` comes last.
inline std::vector<const abi::Tensor*> getTargets(const abi::Model& model,
                                                  const abi::Objective& objective) {
  std::vector<const abi::Tensor*> targets = getTensors(model, Role::Target);
  for (const abi::Objective& other : model.objectives) std::erase(targets, other.target);
  if (objective.target) targets.push_back(objective.target);
  return targets;
}

}  // namespace onnxc::runtime
