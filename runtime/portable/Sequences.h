// Pads sequences that are shorter than the compiled length, and crops per-token results.
#pragma once

#include "runtime/portable/DescriptorQueries.h"

namespace onnxc::runtime {

/// The way out for data whose length a model does not accept.
inline constexpr const char* fixedLengthAdvice =
    "compile with a --dim of that length; shorter sequences are padded only if the model has an "
    "attention_mask, and its outputs and loss allow it";

/// The size of every tensor's `lengthAxis`; 0 if the model takes no shorter sequences.
inline int64_t getMaxLength(const abi::Model& model) {
  for (const abi::Tensor& tensor : model.tensors)
    if (tensor.lengthAxis > 0) return tensor.shape.items[tensor.lengthAxis];
  return 0;
}

/// A tensor's rows as sequences of `length` positions, which is at most the compiled length.
/// A tensor without a length axis has one sequence of one position in each row.
class SequenceLayout {
 public:
  SequenceLayout(const abi::Model& model, const abi::Tensor& described, int64_t length)
      : tensor(&described), bytes(runtime::getRowBytes(model, described)), paddedBytes(bytes) {
    int64_t axis = tensor->lengthAxis;
    if (axis == 0 || bytes == 0) return;
    sequencesPerRow = countElements({tensor->shape.items + 1, axis - 1});
    paddedBytes /= sequencesPerRow;
    bytes = paddedBytes / tensor->shape.items[axis] * length;
  }

  bool hasPadding() const { return bytes < paddedBytes; }
  int64_t getRowBytes() const { return sequencesPerRow * bytes; }
  int64_t getPaddedRowBytes() const { return sequencesPerRow * paddedBytes; }

  /// Expands dense rows in place. The padding is `ignoredLabel` in labels, and otherwise zero.
  void padRows(uint8_t* rows, int64_t rowCount) const {
    if (!hasPadding()) return;
    for (int64_t i = rowCount * sequencesPerRow; i-- > 0;) {
      uint8_t* sequence = rows + i * paddedBytes;
      const uint8_t* source = rows + i * bytes;
      // A freestanding build has no `memmove`.
      for (int64_t offset = bytes; offset-- > 0;) sequence[offset] = source[offset];
      ONNXC_C(memset)(sequence + bytes, 0, static_cast<size_t>(paddedBytes - bytes));
      if (tensor->domain != abi::Domain::Labels) continue;
      for (int64_t offset = bytes; offset < paddedBytes; offset += sizeof abi::ignoredLabel)
        copyBytes(sequence + offset, &abi::ignoredLabel, sizeof abi::ignoredLabel);
    }
  }

  /// Writes the rows without their padding.
  void cropRows(const uint8_t* rows, int64_t rowCount, Writer out) const {
    for (int64_t i = 0; i < rowCount * sequencesPerRow; ++i) out(rows + i * paddedBytes, bytes);
  }

 private:
  const abi::Tensor* tensor;
  int64_t bytes, paddedBytes;  ///< Of one sequence.
  int64_t sequencesPerRow = 1;
};

}  // namespace onnxc::runtime
