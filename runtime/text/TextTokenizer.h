// Turns text into token ids and back.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace onnxc::runtime {

/// One implementation is in a shared library with its own copy of the C++ runtime. So no memory
/// ownership crosses this interface, and each result is valid until the next call.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  virtual std::span<const int32_t> encode(std::string_view text) = 0;
  virtual std::string_view decode(std::span<const int32_t> ids) = 0;

  int32_t size = 0;
  int32_t endOfText = -1;
};

}  // namespace onnxc::runtime

/// Creates a tokenizer from a serialized SentencePiece model, or returns null if that is corrupt.
/// Only a trainer whose model has such a tokenizer is linked with this function.
extern "C" [[gnu::weak]] onnxc::runtime::Tokenizer* onnxc_sentencepiece(const char* model,
                                                                        size_t size);
