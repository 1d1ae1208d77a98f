// The interface of a causal language model: a window of tokens in, next-token logits out.
#include "runtime/text/LanguageModel.h"

#include <charconv>

#include "runtime/portable/OnnxPatch.h"

namespace onnxc::runtime {
namespace {

/// An extra input of Hugging Face's exports, whose value at position i is first + i * step.
struct AuxiliaryInput {
  std::string_view name;
  int64_t first, step;
};

constexpr AuxiliaryInput knownAuxiliaryInputs[] = {
    {"attention_mask", 1, 0}, {"position_ids", 0, 1}, {"token_type_ids", 0, 0}};

const AuxiliaryInput* findAuxiliaryInput(const abi::Tensor& input) {
  const AuxiliaryInput* found =
      std::ranges::find(knownAuxiliaryInputs, input.name, &AuxiliaryInput::name);
  return found == std::end(knownAuxiliaryInputs) ? nullptr : found;
}

struct ByteTokenizer : Tokenizer {
  ByteTokenizer() { size = 256; }

  std::span<const int32_t> encode(std::string_view text) override {
    encoded.clear();
    for (char byte : text) encoded.push_back(static_cast<uint8_t>(byte));
    return encoded;
  }
  std::string_view decode(std::span<const int32_t> ids) override {
    return decoded.assign(ids.begin(), ids.end());
  }

  std::vector<int32_t> encoded;
  std::string decoded;
};

}  // namespace

LanguageModel::LanguageModel(const abi::Model& model) : model(model) {
  for (const abi::Tensor* input : getTensors(model, Role::Input)) {
    if (findAuxiliaryInput(*input))
      auxiliaryInputs.push_back(input);
    else if (const abi::Tensor* first = std::exchange(tokens, input))
      fail("text can fill only one of the inputs \"{}\" and \"{}\"", first->name, input->name);
  }
  std::vector<const abi::Tensor*> outputs = getTensors(model, Role::Output);
  Shape row = tokens ? getRowShape(model, *tokens) : Shape();
  Shape scores = outputs.empty() ? Shape() : getRowShape(model, *outputs[0]);
  if (model.batch == 0 || row.size() != 1 || tokens->elementType != abi::ElementType::I64 ||
      scores.size() != 2 || scores[0] != row[0])
    fail(
        "text needs a model from integers [rows, positions] to logits [rows, positions, "
        "vocabulary]");
  contextLength = scores[0];
  vocabularySize = scores[1];
}

bool LanguageModel::hasSentencePiece() const { return onnxc_sentencepiece != nullptr; }

std::unique_ptr<Tokenizer> LanguageModel::openTokenizer() const {
  Bytes file = getEmbeddedBytes(model);
  std::string_view digits = file.slice(findOnnxMetadata(file, abi::tokenizerKey).value).view();
  if (!hasSentencePiece()) {
    auto bytes = std::make_unique<ByteTokenizer>();
    if (vocabularySize > bytes->size && digits != abi::byteTokenizer)
      fail(
          "the model has {} tokens but no tokenizer; give token ids, or compile with --tokenizer "
          "FILE, or with --tokenizer bytes to use each byte as a token id",
          vocabularySize);
    return bytes;
  }
  std::vector<uint8_t> bytes(digits.size() / 2);
  for (const char* next = digits.data(); uint8_t& byte : bytes)
    std::from_chars(next, next + 2, byte, 16), next += 2;
  std::unique_ptr<Tokenizer> tokenizer(
      onnxc_sentencepiece(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  if (!tokenizer)
    fail("the tokenizer in the model's metadata is corrupt; compile with --tokenizer FILE");
  if (tokenizer->size > vocabularySize)
    fail("the tokenizer has {} tokens, but the model has only {}", tokenizer->size, vocabularySize);
  return tokenizer;
}

Array LanguageModel::makeAuxiliaryInput(const abi::Tensor& input, int64_t rows) const {
  auto [name, first, step] = *findAuxiliaryInput(input);
  if (getRowShape(model, input) != Shape{contextLength})
    fail("the input \"{}\" is {}, but text has {} positions", name, formatShape(input.shape),
         contextLength);
  std::string values;
  for (int64_t index = 0; index < rows * contextLength; ++index)
    appendBytes(values, first + step * (index % contextLength));
  return {DataType::I64, {rows, contextLength}, Bytes(std::move(values))};
}

}  // namespace onnxc::runtime
