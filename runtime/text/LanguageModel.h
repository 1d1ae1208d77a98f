// The interface of a causal language model: a window of tokens in, next-token logits out.
#pragma once

#include <optional>

#include "runtime/host/ModelQueries.h"
#include "runtime/text/TextTokenizer.h"

namespace onnxc::runtime {

struct LanguageModel {
  /// Fails if `model` does not have this interface.
  explicit LanguageModel(const abi::Model& model);

  /// The model's own SentencePiece tokenizer, or else one whose tokens are bytes.
  std::unique_ptr<Tokenizer> openTokenizer() const;
  bool hasSentencePiece() const;

  /// The value of one of `auxiliaryInputs` for `rows` rows of unpadded text.
  Array makeAuxiliaryInput(const abi::Tensor& input, int64_t rows) const;

  const abi::Model& model;
  const abi::Tensor* tokens = nullptr;
  std::vector<const abi::Tensor*>
      auxiliaryInputs;  ///< The attention mask, the position ids and the like.
  int64_t contextLength = 0, vocabularySize = 0;
};

}  // namespace onnxc::runtime
