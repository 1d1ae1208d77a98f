// The compiler's uses of SentencePiece: training a tokenizer, and checking one.
#pragma once

#include <cstdint>
#include <string>

namespace onnxc {

struct TokenizerOptions {
  int64_t vocabulary = 0;
  std::string kind = "unigram";
};

/// Writes a SentencePiece model that loses nothing of any text. Throws if there can be none.
void trainTokenizer(const std::string& corpus, const TokenizerOptions& options,
                    const std::string& output);

/// The contents of a SentencePiece model. Throws if the file is not one.
std::string readTokenizer(const std::string& path);

/// Throws unless onnxc trained the SentencePiece model, or it has `vocabularySize` pieces. Models
/// such as XLM-R insert tokens before the pieces, and only the sizes show it.
void requireMatchingIds(const std::string& path, int64_t vocabularySize);

}  // namespace onnxc
