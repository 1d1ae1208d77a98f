// The compiler's uses of SentencePiece: training a tokenizer, and checking one.
#include "compiler/driver/SentencePieceModel.h"

#include <sentencepiece_trainer.h>

#include "dialects/layer/Layer.h"
#include "llvm/Support/MemoryBuffer.h"
#include "runtime/formats/Utf8.h"
#include "runtime/host/Protobuf.h"

namespace onnxc {
namespace {

using layer::require;

/// The lines that training samples from a larger corpus, to bound its memory.
constexpr uint64_t sampleLineCount = 1'000'000;

runtime::Bytes mapFile(const std::string& path) {
  auto buffer =
      llvm::MemoryBuffer::getFile(path, /*IsText=*/false, /*RequiresNullTerminator=*/false);
  require(!buffer.getError(), "cannot read \"{}\": {}", path, buffer.getError().message());
  std::string_view bytes = (*buffer)->getBuffer();
  return runtime::Bytes(bytes, std::move(*buffer));
}

/// The lines of a corpus, in pieces short enough for SentencePiece to learn from.
class Lines : public sentencepiece::SentenceIterator {
 public:
  explicit Lines(runtime::Bytes corpus) : corpus(std::move(corpus)), rest(this->corpus.view()) {
    Next();
  }

  bool done() const override { return isDone; }
  const std::string& value() const override { return line; }
  sentencepiece::util::Status status() const override { return {}; }
  void Next() override {
    constexpr size_t longest = 4000;
    isDone = rest.empty();
    line =
        runtime::takeTextChunk(rest, std::min(rest.substr(0, longest).find('\n'), longest - 1) + 1);
    if (line.ends_with('\n')) line.pop_back();
  }

 private:
  runtime::Bytes corpus;
  std::string_view rest;
  std::string line;
  bool isDone = false;
};

/// Recognizes the TrainerSpec of `trainTokenizer`, which reads no input file.
bool wasTrainedByOnnxc(const runtime::Bytes& model) {
  // Field numbers in sentencepiece_model.proto.
  constexpr int trainerSpec = 2, input = 1, inputSentenceSize = 11, whitespacePieces = 26,
                byteFallback = 35;
  using runtime::protobuf::Field;
  std::map<uint64_t, uint64_t> settings;
  runtime::protobuf::forEachField(model, [&](const Field& spec, auto) {
    if (spec.number != trainerSpec) return;
    runtime::protobuf::forEachField(
        spec.contents, [&](const Field& field, auto) { settings[field.number] = field.integer; });
  });
  return !settings.contains(input) && settings[inputSentenceSize] == sampleLineCount &&
         settings[whitespacePieces] && settings[byteFallback];
}

}  // namespace

void trainTokenizer(const std::string& corpus, const TokenizerOptions& options,
                    const std::string& output) {
  Lines lines(runtime::toUtf8(mapFile(corpus)));
  std::string model;
  sentencepiece::SetRandomGeneratorSeed(0);
  sentencepiece::util::Status status = sentencepiece::SentencePieceTrainer::Train(
      std::unordered_map<std::string, std::string>{
          {"vocab_size", std::to_string(options.vocabulary)},
          {"model_type", options.kind},
          {"input_sentence_size", std::to_string(sampleLineCount)},
          {"minloglevel", "2"},
          // Text must come back exactly, with its spaces and its rare characters.
          {"normalization_rule_name", "identity"},
          {"add_dummy_prefix", "false"},
          {"remove_extra_whitespaces", "false"},
          {"allow_whitespace_only_pieces", "true"},
          {"byte_fallback", "true"}},
      &lines, &model);
  // Its messages start with a location in its own source, and a condition in brackets.
  StringRef message = status.ok() ? "" : status.message();
  StringRef reason = message.rsplit("] ").second;
  require(status.ok(), "cannot train a vocabulary of {} tokens on this corpus: {}",
          options.vocabulary, (reason.empty() ? message : reason).str());
  llvm::Error error = llvm::writeToOutput(output, [&](llvm::raw_ostream& stream) {
    stream << model;
    return llvm::Error::success();
  });
  if (error) throw layer::Error(llvm::toString(std::move(error)));
}

std::string readTokenizer(const std::string& path) {
  std::string model(mapFile(path).view());
  require(sentencepiece::SentencePieceProcessor().LoadFromSerializedProto(model).ok(),
          "--tokenizer: \"{}\" is not a SentencePiece model; with any other tokenizer, give the "
          "trainer token ids",
          path);
  return model;
}

void requireMatchingIds(const std::string& path, int64_t vocabularySize) {
  runtime::Bytes model = mapFile(path);
  sentencepiece::SentencePieceProcessor processor;
  std::ignore = processor.LoadFromSerializedProto(model.view());
  require(
      processor.GetPieceSize() == vocabularySize || wasTrainedByOnnxc(model),
      "--tokenizer: \"{}\" has {} pieces but the model has {} tokens, so the model's ids may be "
      "offset from the file's; give the trainer token ids from the model's own tokenizer, or "
      "pass --tokenizer-ids-match if its extra tokens all follow the pieces",
      path, processor.GetPieceSize(), vocabularySize);
}

}  // namespace onnxc
