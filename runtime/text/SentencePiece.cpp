// libonnxc_sentencepiece.so: the SentencePiece library as a `Tokenizer`.
#include <sentencepiece_processor.h>

#include <memory>

#include "runtime/text/TextTokenizer.h"

namespace {

struct SentencePiece : onnxc::runtime::Tokenizer {
  std::span<const int32_t> encode(std::string_view text) override {
    return encoded = processor.EncodeAsIds(text);
  }
  std::string_view decode(std::span<const int32_t> ids) override {
    return decoded = processor.DecodeIds({ids.begin(), ids.end()});
  }

  sentencepiece::SentencePieceProcessor processor;
  std::vector<int32_t> encoded;
  std::string decoded;
};

}  // namespace

onnxc::runtime::Tokenizer* onnxc_sentencepiece(const char* model, size_t size) {
  auto tokenizer = std::make_unique<SentencePiece>();
  if (!tokenizer->processor.LoadFromSerializedProto({model, size}).ok()) return nullptr;
  tokenizer->size = tokenizer->processor.GetPieceSize();
  tokenizer->endOfText = tokenizer->processor.eos_id();
  return tokenizer.release();
}
