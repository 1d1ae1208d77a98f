// Splits a corpus into windows of tokens, each token labeled with the next one.
#include "runtime/text/Corpus.h"

#include "runtime/formats/ArrayFiles.h"
#include "runtime/formats/TemporaryFileBuffer.h"
#include "runtime/formats/Utf8.h"
#include "runtime/text/LanguageModel.h"

namespace onnxc::runtime {
namespace {

Array tokenizeCorpus(const Bytes& file, const LanguageModel& language) {
  constexpr size_t maxChunkBytes = 1 << 16;
  Bytes text = toUtf8(file);
  std::string_view rest = text.view();
  if (rest.substr(0, maxChunkBytes).find('\0') != rest.npos)
    fail("the file is neither text nor a .npy file of token ids");
  std::unique_ptr<Tokenizer> tokenizer = language.openTokenizer();
  bool isBytes = !language.hasSentencePiece();
  if (isBytes && rest.find('\r') == rest.npos) return {DataType::U8, {std::ssize(text)}, text};

  TemporaryFileBuffer buffer;
  while (!rest.empty()) {
    std::string chunk = takeTextChunk(rest, maxChunkBytes);
    std::span<const int32_t> ids = tokenizer->encode(chunk);
    buffer.append(isBytes ? chunk : viewAsBytes(ids));
  }
  Bytes tokens = buffer.mapContents();
  DataType type = isBytes ? DataType::U8 : DataType::I32;
  return {type, {std::ssize(tokens) / getTypeInfo(type).bytes}, tokens};
}

/// Joining padded rows into one corpus would make labels of the padding.
void rejectPaddedRows(const Array& tokens) {
  if (tokens.shape.size() < 2 || tokens.shape.back() < 4) return;
  int64_t length = tokens.shape.back(), rowCount = tokens.getElementCount() / length;
  std::map<double, int64_t> paddedRowCounts;
  for (int64_t row = 0; row < rowCount; ++row)
    for (int64_t first : {row * length, (row + 1) * length - 3})
      if (double id = tokens[first]; id == tokens[first + 1] && id == tokens[first + 2] &&
                                     ++paddedRowCounts[id] > std::max<int64_t>(rowCount / 4, 2))
        fail(
            "the rows are padded with token {}; pass them with --data, --shift-labels and an "
            "attention_mask, or save the ids as one sequence",
            id);
}

}  // namespace

DataSources readCorpus(const std::string& path, const Bytes& file, const abi::Model& model) {
  LanguageModel language(model);
  Array tokens = isNpy(file) ? readNpy(file) : tokenizeCorpus(file, language);
  rejectPaddedRows(tokens);
  int64_t contextLength = language.contextLength,
          rows = (tokens.getElementCount() - 1) / contextLength;
  if (rows < 1)
    fail("the corpus has {} tokens, but one window of {} needs {}", tokens.getElementCount(),
         contextLength, contextLength + 1);

  auto sliceWindows = [&](int64_t first) {
    int64_t width = getTypeInfo(tokens.type).bytes;
    return DataSource{path,
                      {tokens.type,
                       {rows, contextLength},
                       tokens.bytes.slice(first * width, rows * contextLength * width)},
                      [=](int64_t row, int64_t index) {
                        return Origin{path,
                                      fmt::format("token {}", first + row * contextLength + index)};
                      }};
  };
  DataSources sources{{language.tokens->name, sliceWindows(0)}, {targetName, sliceWindows(1)}};
  for (const abi::Tensor* input : language.auxiliaryInputs)
    sources[input->name] = {
        .path = path, .array = language.makeAuxiliaryInput(*input, 1), .isBroadcast = true};
  return sources;
}

}  // namespace onnxc::runtime
