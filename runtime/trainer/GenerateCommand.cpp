// The command `generate`: continues a prompt, a token at a time.
#include <unistd.h>

#include "runtime/host/Console.h"
#include "runtime/text/LanguageModel.h"
#include "runtime/trainer/Commands.h"

namespace onnxc::runtime {
namespace {

using Tokens = std::vector<int32_t>;

/// Runs the model's `decode` program, which keeps earlier positions in a KV cache.
class KvCacheDecoder {
 public:
  KvCacheDecoder(Instance& instance, const LanguageModel& language)
      : instance(instance),
        language(language),
        position(findTensor(instance.model, Role::Runtime, "position")),
        logits(findTensor(instance.model, Role::Runtime, "next_logits")),
        input(getElementCount(language.tokens->shape)) {
    if (!logits)
      fail(
          "cannot generate: the model's logits are not over the tokens that its embedding looks "
          "up");
    for (const abi::Tensor* other : language.auxiliaryInputs)
      instance.setTensor(*other, language.makeAuxiliaryInput(*other, instance.model.batch));
    instance.setScalar<int64_t>(instance.scalars.rowCount, 1);
  }

  /// `tokens` must start with those of the last call.
  Array computeNextLogits(const Tokens& tokens) {
    // Cache entries depend on their positions, so a full window restarts half full.
    if (std::ssize(tokens) - start > language.contextLength)
      cachedEnd = start = std::ssize(tokens) - (cachedEnd == 0 ? language.contextLength
                                                               : (language.contextLength + 1) / 2);
    for (; cachedEnd < std::ssize(tokens); ++cachedEnd) {
      input[cachedEnd - start] = tokens[cachedEnd];
      std::memcpy(instance.stageTensor(*language.tokens), input.data(),
                  std::span(input).size_bytes());
      instance.setScalar(position, cachedEnd - start);
      instance.runProgram(instance.model.decode);
    }
    instance.finishPrograms();
    return instance.getTensor(*logits);
  }

 private:
  Instance& instance;
  const LanguageModel& language;
  const abi::Tensor *position, *logits;
  std::vector<int64_t> input;
  int64_t start = 0, cachedEnd = 0;  ///< The window's first token, and the first uncached token.
};

/// Prints the text so far as it grows, or the ids if there is no tokenizer.
class TokenPrinter {
 public:
  explicit TokenPrinter(Tokenizer* tokenizer) : tokenizer(tokenizer) {}

  void printTokens(const Tokens& tokens, bool isFinal = false) {
    if (!tokenizer) {
      for (; printedCount < tokens.size(); ++printedCount)
        fmt::print("{}{}", printedCount > 0 ? "," : "", tokens[printedCount]);
    } else {
      // An incomplete UTF-8 sequence decodes as U+FFFD.
      std::string_view text = tokenizer->decode(tokens), unknown = "\uFFFD";
      while (!isFinal && text.ends_with(unknown)) text.remove_suffix(unknown.size());
      for (; printedCount < text.size(); ++printedCount)
        if (!isOnTerminal || text[printedCount] != '\x1B') std::putchar(text[printedCount]);
    }
    if (isFinal) std::putchar('\n');
    if (std::fflush(stdout) != 0) fail("cannot write to standard output: {}", std::strerror(errno));
  }

 private:
  Tokenizer* tokenizer;
  size_t printedCount = 0;
  bool isOnTerminal = isatty(STDOUT_FILENO);  ///< A terminal would interpret escape characters.
};

}  // namespace

void runGenerateCommand(Session& session) {
  const GenerationOptions& options = session.options.generation;
  LanguageModel language(session.instance.model);
  Tokens tokens = options.promptIds, stopTokens = options.stopTokens;
  std::unique_ptr<Tokenizer> tokenizer = tokens.empty() ? language.openTokenizer() : nullptr;
  int64_t tokenCount = language.vocabularySize;
  if (tokenizer) {
    std::span<const int32_t> encoded = tokenizer->encode(options.prompt);
    tokens.assign(encoded.begin(), encoded.end());
    stopTokens.push_back(tokenizer->endOfText);
    tokenCount = std::min<int64_t>(tokenCount, tokenizer->size);
  }
  if (tokens.empty()) fail("the prompt has no tokens");
  for (int32_t token : tokens)
    if (token < 0 || token >= tokenCount)
      fail("the prompt has the token {}, but the model has {}, numbered from 0", token, tokenCount);

  KvCacheDecoder decoder(session.instance, language);
  TokenPrinter printer(tokenizer.get());
  RandomGenerator random(session.options.seed, 0);
  Stopwatch stopwatch;
  int64_t generatedCount = 0;
  for (; generatedCount < options.tokens; ++generatedCount) {
    printer.printTokens(tokens);
    Array scores = decoder.computeNextLogits(tokens);
    std::span logits(reinterpret_cast<const float*>(scores.bytes.data()), tokenCount);
    if (std::ranges::any_of(logits, [](float x) { return std::isnan(x); }) ||
        std::isinf(std::ranges::max(logits)))
      fail("the model's logits are not finite");
    int32_t token = options.sampling.sampleToken(logits, random);
    if (std::ranges::contains(stopTokens, token)) break;
    tokens.push_back(token);
  }
  printer.printTokens(tokens, /*isFinal=*/true);
  logMessage("{} tokens in {}", generatedCount, formatSeconds(stopwatch.getSeconds()));
}

}  // namespace onnxc::runtime
