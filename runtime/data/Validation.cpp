// Applies a tensor's `Constraint` to an array of any type, and checks the conversion itself.
#include "runtime/data/Validation.h"

#include <cmath>

#include "runtime/portable/Constraints.h"

namespace onnxc::runtime {
namespace {

ValidationError describeError(const Array& values, int64_t index, const auto& rule) {
  return {index, fmt::format("is {}, but {}", values[index],
                             writeToString([&](Writer out) { print(out, rule); }))};
}

/// Converts one block at a time to the storage type `T`.
template <typename T>
std::optional<ValidationError> findViolation(const Array& values, const Constraint& constraint) {
  if (constraint.kind == Constraint::Kind::None) return {};
  Converter decode =
      getTypeInfo(values.type)
          .getDecoder(std::is_integral_v<T> ? abi::ElementType::I64 : abi::ElementType::F32);
  T block[blockSize];
  for (int64_t start = 0, count = values.getElementCount(); start < count; start += blockSize) {
    int64_t size = std::min(blockSize, count - start);
    decode(values.getAddress(start), block, size);
    if (int64_t index = constraint.findViolation<T>(block, size); index < size)
      return describeError(values, start + index, constraint);
  }
  return {};
}

std::optional<ValidationError> findNonInteger(const Array& values) {
  if (getTypeInfo(values.type).elementType != abi::ElementType::F32) return {};
  for (int64_t i = 0, count = values.getElementCount(); i < count; ++i)
    if (double value = values[i]; std::abs(value) >= 0x1p63 || value != std::trunc(value))
      return describeError(values, i, "must be an integer");
  return {};
}

std::optional<ValidationError> findFloat32Overflow(const Array& values) {
  if (values.type != DataType::F64) return {};
  for (int64_t i = 0, count = values.getElementCount(); i < count; ++i)
    if (double value = values[i]; std::isfinite(value) && std::abs(value) > FLT_MAX)
      return describeError(values, i, "the model computes in float32");
  return {};
}

}  // namespace

std::optional<ValidationError> findInvalidValue(const Array& values, const abi::Tensor& tensor,
                                                const abi::Objective* objective) {
  Constraint constraint = Constraint::getForTensor(tensor, objective);
  if (tensor.elementType != abi::ElementType::F32)
    return findNonInteger(values).or_else(
        [&] { return findViolation<int64_t>(values, constraint); });
  return constraint.kind == Constraint::Kind::None ? findFloat32Overflow(values)
                                                   : findViolation<float>(values, constraint);
}

}  // namespace onnxc::runtime
