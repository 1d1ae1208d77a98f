// The compiler's command line.
#include <CLI/CLI.hpp>

#include "compiler/driver/Compilation.h"
#include "compiler/driver/EmitOutput.h"
#include "compiler/driver/InputFiles.h"
#include "compiler/driver/SentencePieceModel.h"
#include "compiler/training/LossFunctions.h"
#include "compiler/training/Optimizers.h"
#include "compiler/training/UserGraph.h"
#include "tools/onnxc/Reports.h"

namespace {

using namespace onnxc;

constexpr int failureStatus = 1;
constexpr int usageStatus = 2;

/// A flag that takes one of a few names. The first is the default.
template <typename T>
void addChoice(CLI::App& app, const char* flag, T& value, const char* help,
               std::vector<std::pair<std::string, T>> choices) {
  auto names = llvm::to_vector(llvm::make_first_range(choices));
  auto choose = [&value, choices](const std::string& name) {
    value = std::ranges::find(choices, name, &std::pair<std::string, T>::first)->second;
  };
  app.add_option_function<std::string>(flag, choose, help)
      ->check(CLI::IsMember(std::vector(names.begin(), names.end())))
      ->default_str(names[0]);
}

/// A flag that may be repeated, with one value each time.
template <typename List>
CLI::Option* addList(CLI::App& app, const char* flag, List& list, const char* form,
                     const char* help) {
  using Item = typename List::value_type;
  return app
      .add_option_function<std::vector<Item>>(
          flag,
          [&list](const std::vector<Item>& items) { list.assign(items.begin(), items.end()); },
          help)
      ->allow_extra_args(false)
      ->type_name(form);
}

/// Accepts what `isKnown` does, and otherwise lists the `forms`.
CLI::Validator createValidator(const std::string& forms, bool (*isKnown)(llvm::StringRef)) {
  return {[=](const std::string& text) {
            return isKnown(text) ? "" : text + " is not one of " + forms;
          },
          ""};
}

std::string joinNames(const auto& table) {
  std::string names;
  for (const auto& entry : table) names += entry.name.str() + ", ";
  return names;
}

bool isExclusiveLoss(llvm::StringRef loss) {
  return loss == "auto" || loss == "external" || loss == "none";
}

void addLossFlags(CLI::App& app, PipelineOptions& pipeline) {
  app.option_defaults()->group("Loss");
  std::string forms = "auto, " + joinNames(layer::getLossFunctions()) +
                      "OUTPUT=LOSS, output:NAME, FILE.onnx, external, none";
  std::string help =
      forms +
      ". Default: auto. A loss is on the first float output that depends on the input, unless one "
      "is named. With output:NAME the "
      "model computes it, and with external a library's caller does. A file's inputs are the "
      "model's outputs and inputs, by name, or further arrays of the data. Repeat the flag for a "
      "sum, whose targets are named target.OUTPUT";
  addList(app, "--loss", pipeline.loss.loss, "LOSS", help.c_str())
      ->check(createValidator(forms, [](llvm::StringRef loss) {
        return isExclusiveLoss(loss) || layer::LossChoice::parse(loss);
      }));
  auto addWeights = [&](const char* flag, auto& weights, const char* description) {
    addList(app, flag, weights, "X,...", description)
        ->delimiter(',')
        ->check(CLI::Range(0.0, 1e30).description(""));
  };
  addWeights("--loss-weights", pipeline.loss.lossWeights, "The weight of each --loss, in order");
  addList(app, "--class-axis", pipeline.loss.classAxis, "N",
          "For cross-entropy and kl. Default: the axis of a final Softmax, else a final "
          "convolution's channels, else the last");
  app.add_option("--label-smoothing", pipeline.loss.labelSmoothing, "For cross-entropy")
      ->check(CLI::Range(0.0, 1.0));
  addWeights("--class-weights", pipeline.loss.classWeights,
             "One for each class of cross-entropy; for bce, those of the positives");
  app.add_flag("--row-weights", pipeline.loss.rowWeights,
               "Weigh the rows by the data's array or column row_weight");
  app.add_flag("--input-gradients", pipeline.gradients.inputs,
               "Make grad give the gradient with respect to each float input too");
  app.add_flag("--check-nodes", pipeline.guard.checkNodes,
               "Slow steps that name the node behind a NaN in the loss or a gradient");
}

void addOptimizerFlags(CLI::App& app, PipelineOptions& pipeline) {
  app.option_defaults()->group("Optimizer");
  std::string forms = joinNames(layer::getOptimizers()) + "FILE.onnx";
  app.add_option(
         "--optimizer", pipeline.update.optimizer,
         forms +
             ". Its hyperparameters are flags of the trainer. A file takes weight, gradient, "
             "step, scalar hyperparameters and state X, and gives new_weight and each new_X")
      ->check(createValidator(forms,
                              [](llvm::StringRef name) {
                                return layer::findOptimizer(name) || layer::isGraphFile(name);
                              }))
      ->capture_default_str();
  addList(app, "--setting", pipeline.update.settings, "NAME=X",
          "The default of one of its hyperparameters");
  addList(app, "--lr-scale", pipeline.update.lrScales, "GLOB=X",
          "Multiply the learning rate of these parameters; the last match counts");
  addList(app, "--decay-scale", pipeline.update.decayScales, "GLOB=X", "The same for weight decay");
  app.add_option("--clip-norm", pipeline.update.clipNorm,
                 "Gradient clipping: the maximum global norm")
      ->check(CLI::PositiveNumber);
  app.add_option("--accumulate", pipeline.accumulation.batches,
                 "Gradient accumulation: batches per update")
      ->check(CLI::Range(1, 1 << 24));
  app.add_option("--average", pipeline.average.kind,
                 "Score and write an average of the weights: exponential, or uniform")
      ->check(CLI::IsMember({"ema", "swa"}));
}

void addDistributionFlags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Data parallelism");
  auto setDefaultRanks = [&] {
    if (options.ranks.empty()) options.ranks = {1, 2, 4, 8};
  };
  auto* distributed = app.add_flag_callback(
      "--distributed", setDefaultRanks,
      "A trainer for mpirun or Slurm, whose ranks share each --batch through MPI or NCCL");
  addList(app, "--ranks", options.ranks, "N,...",
          "The rank counts to compile for; others compute padding rows. Default: 1,2,4,8")
      ->delimiter(',')
      ->check(CLI::Range(1, 1 << 20).description(""))
      ->needs(distributed);
}

/// Refuses flags that would be ignored or cannot go together.
void checkTrainingFlags(const Options& options, bool isInspection) {
  const PipelineOptions& pipeline = options.pipeline;
  auto rejectIf = [](bool condition, const char* reason) {
    if (condition) throw CLI::ValidationError(reason);
  };
  const auto& losses = pipeline.loss.loss;
  rejectIf(losses.size() > 1 && llvm::any_of(losses, isExclusiveLoss),
           "--loss auto, external and none cannot be combined with another --loss");
  rejectIf(llvm::count_if(losses, layer::isGraphFile) > 1, "only one --loss can be a file");
  rejectIf(!options.ranks.empty() && (options.isLibrary() || options.emit == Emit::Cpp ||
                                      llvm::is_contained(losses, "none")),
           "--distributed needs --emit exe and a --loss other than none");
  bool isExternal = llvm::is_contained(losses, "external");
  rejectIf(isExternal && options.emit == Emit::Executable && !isInspection,
           "--loss external is for a library; pass --emit shared or static");
  const layer::Optimizer* optimizer = layer::findOptimizer(pipeline.update.optimizer);
  bool needsAllData = optimizer && optimizer->needsAllData;
  bool accumulates = pipeline.accumulation.batches > 1;
  rejectIf(isExternal && (needsAllData || accumulates || pipeline.loss.rowWeights ||
                          !pipeline.loss.classWeights.empty()),
           "--loss external takes no --accumulate, --row-weights, --class-weights or --optimizer "
           "hmc, since the caller weights the loss and decides when to update");
  rejectIf(needsAllData &&
               (accumulates || !pipeline.average.kind.empty() || pipeline.update.clipNorm > 0),
           "--optimizer hmc takes no --accumulate, --average or --clip-norm");
}

void addModelFlags(CLI::App& app, Options& options) {
  constexpr int64_t maxBatchSize = 1 << 24;
  PipelineOptions& pipeline = options.pipeline;
  app.add_option("model", options.model, "An ONNX file, or ONNX's text syntax in a .onnxtxt file");

  addLossFlags(app, pipeline);
  addOptimizerFlags(app, pipeline);

  app.option_defaults()->group("Shapes");
  app.add_option("--batch", pipeline.lower.batch, "Rows per step. Default: 32")
      ->check(CLI::Range(int64_t{1}, maxBatchSize));
  addList(app, "--batch-axis", pipeline.lower.batchAxes, "NAME=K",
          "The axis of an input or output that holds its rows");
  addList(app, "--dim", pipeline.lower.dims, "NAME=N", "The size of another symbolic dimension");

  app.option_defaults()->group("Parameters");
  addList(app, "--freeze", options.import.freeze, "GLOB", "Tensors that stay as they are");
  addList(app, "--train", options.import.train, "GLOB", "Tensors that train, even if frozen above");
  app.add_option("--train-from", options.import.trainFrom, "Freeze everything upstream of a node")
      ->type_name("NODE");
  app.add_flag("--train-as-exported", options.import.trainsAsExported,
               "Accept a graph whose exporter folded away something that would train");
  addList(app, "--param", options.import.param, "GLOB", "Inputs that are really parameters");
  addList(app, "--stop-gradient", options.import.stopGradient, "NAME",
          "Values that no gradient passes through");
  app.add_option("--lora", options.import.loraRank, "Train only LoRA adapters of this rank")
      ->check(CLI::Range(1, 1024));
  addList(app, "--lora-on", options.import.loraOn, "GLOB", "The weights to adapt. Default: all");
  app.get_option("--lora-on")->needs("--lora");
  app.add_option("--init", options.import.initSeed,
                 "Reinitialize every trainable tensor from this seed")
      ->type_name("SEED");
  app.add_option("--head", options.import.head, "Give the last layer N new outputs")
      ->check(CLI::PositiveNumber);

  app.option_defaults()->group("Target");
  addList(app, "--link", options.linkedFiles, "FILE",
          "An object file or library with the functions of custom operators");
  app.get_option("--link")->check(CLI::ExistingFile.description(""));
  addChoice(app, "--target", options.isCuda, "Where the trainer runs",
            {{"cpu", false}, {"cuda", true}});
  app.add_option("--cpu", options.cpus,
                 "Processors, as LLVM names them; the best that fits is chosen at run time. "
                 "Default: native, and for a library x86-64-v2, v3 and v4")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("NAME,...");
  app.add_option("--triple", options.triple,
                 "Cross-compile: aarch64-linux-gnu, or for --emit cpp any that LLVM names");
  app.add_option("--gpu", options.gpu, "The oldest GPU to run on")->type_name("sm_NN");
  app.add_option("--memory-limit", options.memoryLimit,
                 "Activation checkpointing: recompute activations so that weights, state and "
                 "scratch fit, as in 500MB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
  using enum Precision;
  addChoice(app, "--precision", options.precision,
            "Of the operands of matmuls and convolutions; bf16 is mixed precision",
            {{"fp32", Fp32}, {"tf32", Tf32}, {"bf16", Bf16}});
}

void addOutputFlags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Output");
  app.add_option("-o,--output", options.output,
                 "The file to write. Text defaults to standard output");
  addChoice(app, "--emit", options.emit,
            "A trainer; a library or its C++ source, with headers; or a stage of the compiler",
            {{"exe", Emit::Executable},
             {"shared", Emit::Shared},
             {"static", Emit::Static},
             {"cpp", Emit::Cpp},
             {"mlir", Emit::Mlir},
             {"llvm", Emit::Llvm},
             {"ptx", Emit::Ptx}});
  addChoice(app, "--stage", options.stage, "The dialect that --emit mlir stops at",
            {{"layer", Stage::Layer}, {"onnx", Stage::Onnx}, {"kernel", Stage::Kernel}});
  app.add_flag("--external-data", options.import.externalData,
               "Save trained weights in a file beside the model, as they must be over 2 GB");
  app.add_flag("--keep-16-bit", options.import.keeps16Bits,
               "Round trained float16 and bfloat16 weights to their type, losing small updates");
  app.add_option("--depfile", options.depfile, "List the files that were read, for a build system")
      ->type_name("FILE")
      ->needs("-o");
  app.add_flag("--print-passes", options.printsPasses, "Print the IR after each pass");
}

CLI::App& addTokenizerCommand(CLI::App& app, Options& options, TokenizerOptions& tokenizer) {
  CLI::App& command = *app.add_subcommand("tokenizer", "Train a SentencePiece tokenizer");
  command.add_option("corpus", options.model, "A text file")->required();
  command
      .add_option("--vocabulary", tokenizer.vocabulary,
                  "Tokens in all, of which 259 are bytes and special tokens")
      ->required()
      ->check(CLI::Range(260, 1 << 20));
  command.add_option("--kind", tokenizer.kind, "How the tokens are chosen")
      ->check(CLI::IsMember({"unigram", "bpe"}))
      ->capture_default_str();
  command.add_option("-o,--output", options.output, "The file to write, for --tokenizer")
      ->required();
  return command;
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Compiles an ONNX model into a program that trains it.", "onnxc");
  app.set_version_flag("--version", "onnxc " ONNXC_VERSION);
  CLI::App& inspection = *app.add_subcommand("inspect", "Show a model's layers, weights and cost");
  inspection.add_flag("--json", options.json, "Print JSON");
  CLI::App& operators = *app.add_subcommand("operators", "List the operators that are supported");
  TokenizerOptions tokenizer;
  CLI::App& tokenizerCommand = addTokenizerCommand(app, options, tokenizer);
  addModelFlags(inspection, options);
  addModelFlags(app, options);
  addDistributionFlags(app, options);
  addOutputFlags(app, options);
  app.add_option("--tokenizer", options.tokenizer,
                 "A SentencePiece model for the trainer's --text and generate, or bytes, which is "
                 "the default for a vocabulary of 256; it travels with the trained model")
      ->type_name("FILE|bytes");
  app.add_flag("--tokenizer-ids-match", options.tokenizerIdsMatch,
               "Accept a SentencePiece model of another size than the model's vocabulary")
      ->needs("--tokenizer");
  try {
    app.parse(argc, argv);
    if (!operators && options.model.empty()) throw CLI::RequiredError("a model");
    if (app.get_subcommands().empty() && (options.isBinary() || options.emit == Emit::Cpp) &&
        options.output.empty())
      throw CLI::RequiredError("-o");
    checkTrainingFlags(options, inspection.parsed());
    checkOutputPaths(options, listInputFiles(options, {}));
  } catch (const layer::Error& error) {
    fmt::println(stderr, "onnxc: error: {}", error.what());
    return usageStatus;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usageStatus;
  }
  if (options.isLibrary() && app.count("--cpu") == 0 &&
      (options.triple.empty() || options.triple.starts_with("x86_64")))
    options.cpus = {"x86-64-v2", "x86-64-v3", "x86-64-v4"};
  options.import.trains = options.pipeline.lower.trains =
      !llvm::is_contained(options.pipeline.loss.loss, "none");
  options.pipeline.guard.checkData = options.isCuda && options.isLibrary();
  options.pipeline.lower.allowsCustom = !options.linkedFiles.empty();
  options.pipeline.predictsOneRow = options.isLibrary() || options.emit == Emit::Cpp;
  options.import.standardizesInTrainer = options.emit == Emit::Executable;
  options.pipeline.generates = !options.pipeline.predictsOneRow;
  options.import.trainsAsExported |= inspection.parsed();
  options.pipeline.lower.listsLayers = inspection.parsed();

  // LLVM would abort.
  llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
  try {
    options.import.tokenizer =
        options.hasTokenizerFile() ? readTokenizer(options.tokenizer) : options.tokenizer;
    if (operators)
      listOperators();
    else if (tokenizerCommand)
      trainTokenizer(options.model, tokenizer, options.output);
    else if (inspection)
      inspectModel(options);
    else
      emitOutput(options);
    return 0;
  } catch (const ReportedError&) {
    return failureStatus;
  } catch (const std::bad_alloc&) {
    fmt::println(stderr, "{}: error: out of memory", options.model);
  } catch (const std::exception& error) {
    fmt::println(stderr, "{}: error: {}", options.model, error.what());
  }
  return failureStatus;
}
