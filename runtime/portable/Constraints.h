// The values that inputs, targets, weights and hyperparameters may have.
#pragma once

#include <float.h>

#include "runtime/portable/DescriptorQueries.h"

namespace onnxc::runtime {

class Constraint {
 public:
  enum class Kind : uint8_t { None, Finite, Probability, RowWeight, Boolean, Label, Index };

  /// For an input, or a target of `objective`. If `objective` is null, as in prediction, NaN and
  /// infinity are valid, as they are for any ONNX model.
  static Constraint getForTensor(const abi::Tensor& tensor, const abi::Objective* objective) {
    if (tensor.domain == abi::Domain::Probabilities) return {Kind::Probability, objective->loss};
    if (tensor.domain == abi::Domain::Weights) return {Kind::RowWeight};
    if (tensor.elementType == abi::ElementType::F32) return {objective ? Kind::Finite : Kind::None};
    if (tensor.elementType == abi::ElementType::Bool) return {Kind::Boolean};
    if (tensor.domain == abi::Domain::Labels) return {Kind::Label, nullptr, tensor.indexLimit};
    return {tensor.indexingNode ? Kind::Index : Kind::None, tensor.indexingNode, tensor.indexLimit};
  }

  /// Returns the index of the first invalid value, or `count`. `T` is `float` or `int64_t`.
  template <typename T>
  int64_t findViolation(const void* values, int64_t count) const {
    auto find = [=](auto isValid) {
      int areAllValid = 1;  // This loop has no branch, so that it vectorizes.
      for (int64_t i = 0; i < count; ++i) areAllValid &= isValid(load<T>(values, i));
      int64_t index = areAllValid ? count : 0;
      while (index < count && isValid(load<T>(values, index))) ++index;
      return index;
    };
    if constexpr (sizeof(T) == sizeof(float)) {
      float low = kind == Kind::Finite ? -FLT_MAX : 0,
            high = kind == Kind::Probability ? 1 : FLT_MAX;
      return kind == Kind::None ? count : find([=](float x) { return (x >= low) & (x <= high); });
    } else {
      int64_t low = kind == Kind::Index ? -limit : 0, end = kind == Kind::Boolean ? 2 : limit;
      bool isLabel = kind == Kind::Label;
      return kind == Kind::None ? count : find([=](int64_t x) {
        return (x >= low && x < end) || (isLabel && x == abi::ignoredLabel);
      });
    }
  }

  Kind kind;
  const char* source = nullptr;  ///< The loss or node that imposes the constraint.
  int64_t limit = 0;
};

/// Prints a clause that follows "the value is X, but".
inline void print(Writer out, const Constraint& constraint) {
  using Kind = Constraint::Kind;
  auto [kind, source, limit] = constraint;
  switch (kind) {
    case Kind::None: return;
    case Kind::Finite: return print(out, "must be a finite float32");
    case Kind::Probability: return printFormatted(out, "targets of {} must be in [0, 1]", source);
    case Kind::RowWeight: return print(out, "a row's weight must be finite, and 0 or more");
    case Kind::Boolean: return print(out, "must be 0 or 1");
    case Kind::Label:
      return printFormatted(out, "the model has {} classes, numbered from 0", limit);
    case Kind::Index: return printFormatted(out, "node \"{}\" has only {} entries", source, limit);
  }
}

/// Checks the `byteCount` bytes at `values`, which have the storage type of `tensor`.
inline onnxc_status checkValues(const abi::Tensor& tensor, const Constraint& constraint,
                                const void* values, int64_t byteCount) {
  auto checkAs = [&](auto element) {
    using T = decltype(element);
    int64_t count = byteCount / int64_t{sizeof(T)};
    int64_t index = constraint.findViolation<T>(values, count);
    if (index == count) return ONNXC_OK;
    return setError(ONNXC_BAD_VALUE, "value {} of \"{}\" is {}, but {}", index, tensor.name,
                    load<T>(values, index), constraint);
  };
  if (tensor.elementType == abi::ElementType::F32) return checkAs(float{});
  // Any byte is a valid boolean.
  return tensor.elementType == abi::ElementType::I64 ? checkAs(int64_t{}) : ONNXC_OK;
}

/// Fails if training has diverged, so that saving would replace a good file with a useless one.
/// `values` are `count` floats from `tensor`, rounded to `savedType`.
inline onnxc_status checkFiniteForSaving(const abi::Tensor& tensor, const TypeInfo& savedType,
                                         const void* values, int64_t count) {
  // A frozen tensor may be an attention mask, which holds infinities by design.
  if (tensor.elementType != abi::ElementType::F32 || tensor.role == Role::Frozen) return ONNXC_OK;
  int64_t index = Constraint{Constraint::Kind::Finite}.findViolation<float>(values, count);
  if (index == count) return ONNXC_OK;
  return setError(ONNXC_BAD_VALUE,
                  "nothing was saved, because \"{}\" holds {} as a {}; try a smaller --lr",
                  tensor.name, load<float>(values, index), savedType.name);
}

/// The valid range of a hyperparameter, such as "0 or more", if `value` is outside it; else null.
inline const char* findViolatedRange(const char* hyperparameter, float value) {
  if (skipPrefix(hyperparameter, "beta") || isEqual(hyperparameter, "average_decay"))
    return value >= 0 && value < 1 ? nullptr : "at least 0 and below 1";
  if (isEqual(hyperparameter, "prior_std") || isEqual(hyperparameter, "data_rows"))
    return value > 0 && value <= FLT_MAX ? nullptr : "above 0";
  return value >= 0 && value <= FLT_MAX ? nullptr : "0 or more";
}

}  // namespace onnxc::runtime
