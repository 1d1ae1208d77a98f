// The built-in loss functions, and the parsing of `--loss`.
#pragma once

#include "dialects/layer/Math.h"
#include "runtime/abi/Abi.h"

namespace onnxc::layer {

struct LossInputs {
  Tensor output, target;
  int64_t classAxis;
  double smoothing;
  Tensor classWeights;  ///< One for each class, or null.
};

/// The elements of a mean loss, with the batch axis first. Any but `loss` may be null.
struct LossElements {
  Tensor loss;
  Tensor weight;   ///< Each element's addend to the divisor, if not 1.
  Tensor counted;  ///< False for the ignored elements.
  Tensor correct;
};

struct LossFunction {
  StringRef name;
  LossElements (*build)(const LossInputs&);
  Domain domain = Domain::Any;  ///< Of the target.
  bool takesLogits = false;
  bool hasClasses = false;
  bool takesClassWeights = false;
};

ArrayRef<LossFunction> getLossFunctions();

/// A parsed `--loss` argument.
struct LossChoice {
  enum class Source : uint8_t { BuiltIn, Output, File };

  /// Empty if the text names no loss.
  static std::optional<LossChoice> parse(StringRef text);

  Source source;
  StringRef name;  ///< Of the file, or of the output; empty for the first output.
  const LossFunction* builtIn = nullptr;
};

/// The input of the softmax or sigmoid that a graph ends in.
struct Logits {
  Tensor values;
  bool isSoftmax = false;
  std::optional<int64_t> axis;  ///< Of the softmax, unless a reshape merged it with another.
};

std::optional<Logits> findLogits(Tensor output);

/// The axis of `value` that holds the channels of the convolution that computed it, if one did.
std::optional<int64_t> findChannelAxis(Value value);

}  // namespace onnxc::layer
