// The trainer's command line.
#include <CLI/CLI.hpp>
#include <cfloat>
#include <csignal>

#include "runtime/data/DataSource.h"
#include "runtime/distributed/ProcessGroup.h"
#include "runtime/formats/NumberParser.h"
#include "runtime/host/Console.h"
#include "runtime/portable/Constraints.h"
#include "runtime/trainer/Commands.h"

extern "C" const onnxc::abi::Model onnxc_model;

namespace onnxc::runtime {
namespace {

/// Accepts a number x if `isValid(x)`. `rule` describes the valid values.
CLI::Validator makeNumberValidator(const std::string& rule, bool (*isValid)(double)) {
  return {[=](const std::string& text) {
            std::optional<double> value = parseNumber(text, '.');
            return value && isValid(*value) ? "" : fmt::format("{} is not {}", text, rule);
          },
          ""};
}

const CLI::Validator isCount =
    makeNumberValidator("a count", [](double x) { return x >= 0 && x < 1e12; });
const CLI::Validator isPositive =
    makeNumberValidator("1 or more", [](double x) { return x >= 1 && x < 1e12; });
const CLI::Validator isNonNegative =
    makeNumberValidator("0 or more", [](double x) { return x >= 0 && x <= FLT_MAX; });
const CLI::Validator isFraction =
    makeNumberValidator("at least 0 and below 1", [](double x) { return x >= 0 && x < 1; });
const CLI::Validator isPath(
    [](const std::string& text) { return text.empty() ? "the path is empty" : ""; }, "");

CLI::Option* addNumberOption(CLI::App& command, const char* flag, auto& value,
                             const CLI::Validator& validator, const char* help) {
  return command.add_option(flag, value, help)->check(validator);
}

CLI::Option* addFileOption(CLI::App& command, const std::string& flag, auto& value,
                           const std::string& help) {
  return command.add_option(flag, value, help)->type_name("FILE")->check(isPath);
}

template <typename T>
void addChoiceOption(CLI::App& command, const std::string& flag, T& value,
                     std::map<std::string, T> choices, const std::string& help) {
  auto choose = [&value, choices](const std::string& name) { value = choices.at(name); };
  command.add_option_function<std::string>(flag, choose, help)
      ->type_name("")
      ->check(CLI::IsMember(choices));
}

/// `NAME=1,2,3`.
std::pair<std::string, std::vector<double>> parseAssignment(const char* flag,
                                                            const std::string& assignment) {
  size_t equals = assignment.rfind('=');
  std::vector<double> numbers;
  for (const std::string& text : CLI::detail::split(assignment.substr(equals + 1), ',')) {
    std::optional<double> number = parseNumber(text, '.');
    if (equals == std::string::npos || !number)
      throw CLI::ValidationError(flag, assignment + " is not of the form NAME=NUMBER,...");
    numbers.push_back(*number);
  }
  return {assignment.substr(0, equals), numbers};
}

void addDataOptions(CLI::App& command, Options& options) {
  command.option_defaults()->group("Data");
  command
      .add_option("--data", options.data,
                  "An .npz or .safetensors file with an array for each input and one named target; "
                  "NAME=FILE, repeated, for .npy and IDX files; or a CSV file. Any may be gzipped. "
                  "Or a directory of PNG and JPEG files, with a subdirectory for each class")
      ->type_name("[NAME=]FILE");
  auto setText = [&](const std::string& file) { options.data = {file}, options.isText = true; };
  command
      .add_option_function<std::string>(
          "--text", setText,
          "Or a corpus for next-token prediction: a text file, or token ids in a .npy file")
      ->type_name("FILE")
      ->excludes("--data");
  auto addScales = [&](const StringList& assignments) {
    for (const std::string& assignment : assignments) {
      auto [name, numbers] = parseAssignment("--scale", assignment);
      if (numbers.size() != 1)
        throw CLI::ValidationError("--scale", "give one number, as in NAME=0.5");
      if (name == targetName && numbers[0] == 0)
        throw CLI::ValidationError("--scale", "the scale of target cannot be 0");
      options.scales[name] = numbers[0];
    }
  };
  command
      .add_option_function<StringList>("--scale", addScales,
                                       "Multiply an input; saved with the model")
      ->type_name("NAME=X");
  command
      .add_option("--channels-last", options.channelsLast,
                  "Transpose this input's data from channels-last to channels-first")
      ->type_name("NAME");
  command.add_flag(
      "--standardize", options.table.standardize,
      "Give each column, feature or channel mean 0 and deviation 1; saved with the model");
  auto addMoments = [&](const StringList& assignments) {
    for (const std::string& assignment : assignments) {
      auto [name, numbers] = parseAssignment("--normalize", assignment);
      for (size_t i = 0, channels = (numbers.size() + 1) / 2; i < channels; ++i) {
        if (numbers.size() % 2 != 0 || numbers[channels + i] <= 0 || name == targetName)
          throw CLI::ValidationError("--normalize",
                                     "give an input's means, then as many deviations above 0");
        options.channels[name].push_back({numbers[i], numbers[channels + i]});
      }
    }
  };
  command
      .add_option_function<StringList>(
          "--normalize", addMoments,
          "Or give each channel's mean, then each one's deviation, as after --scale")
      ->type_name("NAME=M,...,D,...");
  command
      .add_option("--resize", options.resize,
                  "Resize each image's shorter side to this before the center crop; saved with the "
                  "model. Default: the smallest size that covers the input")
      ->check(CLI::Range(1, 1 << 16).description(""));
  command.add_flag("--reset-preparation", options.resetPreprocessing,
                   "Discard the scales, columns and classes that were saved with the model");
  command.add_flag("--drop-last", options.dropLast, "Drop a short last batch, except in predict");
  command.add_flag("--shift-labels", options.shiftLabels,
                   "Predict each next label, ignoring padding; saved with the model");

  command.option_defaults()->group("CSV data (the choice of columns is saved with the model)");
  TableOptions& table = options.table;
  auto addColumns = [&](const char* flag, StringList& names, const char* help) {
    return command.add_option(flag, names, help)->type_name("COLUMN,...");
  };
  addColumns("--label", table.labels,
             "The target columns: class indices, class names or continuous values");
  auto* columns =
      addColumns("--columns", table.columns, "The inputs, in order (default: all the others)");
  addColumns("--ignore", table.ignore, "Columns to exclude from the inputs")->excludes(columns);
  addColumns("--categorical", table.categorical, "Categorical columns, which are encoded one-hot");

  command.add_flag("--no-header", table.csv.noHeader,
                   "The first row is data; columns are named 1, 2, 3...");
  addChoiceOption(command, "--decimal", table.csv.decimalMark, {{"point", '.'}, {"comma", ','}},
                  "The decimal mark, if the cells are ambiguous");
}

const char* describeHyperparameter(std::string_view name) {
  constexpr std::pair<std::string_view, const char*> descriptions[] = {
      {"lr", "The learning rate"},
      {"average_decay", "The decay rate of the weights' moving average"},
      {"average_start", "Steps before the averaging starts"},
      {"data_rows", "The dataset size for the posterior. Default: the number of training rows"},
      {"loss_scale",
       "Makes the loss a row's negative log-likelihood: for mse, outputs / (2 noise^2)"},
      {"prior_std", "The deviation of the normal prior on each weight"},
      {"leapfrog_steps", "Steps in each trajectory"}};
  for (auto [knownName, description] : descriptions)
    if (knownName == name) return description;
  return "As in PyTorch, or the update rule's file";
}

void addOptimizerOptions(CLI::App& train, const abi::Model& model, TrainingOptions& options) {
  train.option_defaults()->group(
      fmt::format("Optimizer ({})", model.objectives.count ? model.optimizer : "none"));
  using enum LearningRateSchedule::Kind;
  LearningRateSchedule& schedule = options.schedule;
  addChoiceOption(train, "--schedule", schedule.kind,
                  {{"constant", Constant},
                   {"cosine", Cosine},
                   {"linear", Linear},
                   {"step", Step},
                   {"one-cycle", OneCycle}},
                  "The learning rate schedule, which starts from --lr (default: constant)");
  addNumberOption(train, "--warmup", schedule.warmup, isCount, "Steps of linear warmup to --lr");
  addNumberOption(train, "--min-lr", schedule.minRate, isNonNegative,
                  "The final learning rate of the cosine and linear schedules")
      ->capture_default_str();
  addNumberOption(train, "--step-size", schedule.stepSize, isPositive,
                  "Epochs between the decays of the step schedule")
      ->capture_default_str();
  addNumberOption(train, "--gamma", schedule.gamma, isNonNegative,
                  "The decay factor of the step schedule")
      ->capture_default_str();

  // These come last, since a custom optimizer's hyperparameter may have the name of a flag above.
  for (const abi::Tensor* tensor : getTensors(model, Role::Hyperparameter)) {
    std::string name = tensor->name, flag = name;
    std::ranges::replace(flag, '_', '-');
    if (train.get_option_no_throw("--" + flag)) flag = "optimizer-" + flag;
    auto checkRange = [name](const std::string& text) {
      std::optional<double> value = parseNumber(text, '.');
      const char* range = findViolatedRange(name.c_str(), value ? static_cast<float>(*value) : NAN);
      return range ? fmt::format("{} is not {}", text, range) : "";
    };
    CLI::Option* option =
        train.add_option("--" + flag, options.hyperparameters[name], describeHyperparameter(name))
            ->check(checkRange);
    if (name != "data_rows")
      option->default_str(fmt::to_string(tensor->initial ? load<float>(tensor->initial) : 0));
  }
}

void addTrainingOptions(CLI::App& train, Options& common) {
  TrainingOptions& options = common.training;
  train.option_defaults()->group("The run");
  auto* epochs = addNumberOption(train, "--epochs", options.epochs, isCount, "Passes over the data")
                     ->capture_default_str();
  addNumberOption(train, "--steps", options.steps, isCount,
                  "The total number of updates, repeating the data as needed")
      ->excludes(epochs);
  train.add_flag("--no-shuffle", common.noShuffle, "Do not shuffle the rows");
  train.add_flag("--flip", options.augmentation.flip,
                 "Flip each image horizontally with probability 0.5");
  addNumberOption(train, "--crop", options.augmentation.crop, isCount,
                  "Shift each image by up to this many pixels, filling with 0");
  auto* valid =
      train
          .add_option("--valid", options.valid,
                      "Validation data to evaluate after each epoch, in the same form as --data")
          ->type_name("[NAME=]FILE");
  addNumberOption(train, "--valid-split", common.validSplit, isFraction,
                  "Or hold out about this fraction of the rows, by their contents")
      ->excludes(valid);
  addNumberOption(
      train, "--patience", options.patience, isPositive,
      "Stop after this many epochs with no better validation loss, and keep the best model");
  train.callback([&] {
    common.trains = true;
    if (options.patience > 0 && options.valid.empty() && common.validSplit == 0)
      throw CLI::RequiresError("--patience", "--valid or --valid-split");
  });

  train.option_defaults()->group("Checkpoints and logs");
  auto* checkpoint =
      addFileOption(train, "--checkpoint", options.checkpoint,
                    "Save the run here every five minutes, at a signal or failure, and at the end");
  addNumberOption(train, "--checkpoint-every", options.checkpointEvery, isPositive,
                  "Save after this many steps instead")
      ->needs(checkpoint);
  train
      .add_flag("--resume", options.resume,
                "Continue from the checkpoint; --epochs and --steps are totals")
      ->needs(checkpoint);
  auto* samples = addFileOption(
      train, "--samples", common.samples,
      "Keep the weights of many steps in this safetensors file, for predict --samples");
  addNumberOption(train, "--burn-in", options.burnIn, isCount,
                  "Steps before the first sample. Default: a fifth of all")
      ->needs(samples);
  addNumberOption(train, "--thin", options.thin, isPositive,
                  "Steps between samples. Default: the interval that gives 100 samples")
      ->needs(samples);
  addFileOption(train, "--log", options.log,
                "Write JSON Lines, after each epoch and every --log-every steps");
  addFileOption(train, "--tensorboard", options.tensorBoard, "Write the same as TensorBoard events")
      ->type_name("DIRECTORY");
  addNumberOption(train, "--log-every", options.logEvery, isPositive, "Steps between log records")
      ->capture_default_str();
  addFileOption(train, "--report", options.report,
                "Write an HTML page of curves, confusion and time per layer");
}

void addGenerationOptions(CLI::App& command, GenerationOptions& options) {
  command.option_defaults()->group("Text");
  auto* prompt =
      command.add_option("--prompt", options.prompt, "The text to continue. Default: a new line");
  command
      .add_option("--prompt-ids", options.promptIds, "Or its token ids; then ids are printed too")
      ->delimiter(',')
      ->type_name("ID,...")
      ->excludes(prompt);
  addNumberOption(command, "--tokens", options.tokens, isCount,
                  "The maximum number of tokens to generate")
      ->capture_default_str();
  command.add_option("--stop", options.stopTokens, "Stop at any of these tokens")
      ->delimiter(',')
      ->type_name("ID,...");
  TokenSampler& sampling = options.sampling;
  addNumberOption(command, "--temperature", sampling.temperature, isNonNegative,
                  "Divides the logits; 0 is greedy decoding")
      ->capture_default_str();
  addNumberOption(command, "--top-k", sampling.topK, isPositive,
                  "Sample from only this many of the most probable tokens");
  command
      .add_option("--top-p", sampling.topP,
                  "Sample from the fewest tokens whose probabilities sum to this")
      ->check(
          makeNumberValidator("above 0 and at most 1", [](double x) { return x > 0 && x <= 1; }));
}

int runCommandLine(const abi::Model& model, int argc, char** argv) {
  Options options;
  CLI::App app("Trains and runs the model that onnxc compiled into this program.");
  app.require_subcommand(1);
  app.footer("Each command has a --help of its own.");
  std::map<const CLI::App*, void (*)(Session&)> actions;
  auto addCommand = [&](const char* name, void (*action)(Session&), const char* help,
                        const char* outputHelp = nullptr) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help);
    actions[&command] = action;
    command.footer("");
    if (outputHelp) {
      addFileOption(command, "-o,--output", options.output, outputHelp)->required();
    } else if (action != runGenerateCommand) {
      command.add_flag("--json", options.json, "Print JSON");
    }
    addFileOption(command, "--weights", options.weights,
                  "Start from a checkpoint, or a model that this trainer wrote");
    command.add_option("--threads", options.threads, "Default: the cores that the process may use")
        ->check(CLI::Range(1, maxThreads).description(""));
    command.add_option("--seed", options.seed, "For shuffling, sampling and random ops")
        ->capture_default_str();
    if (action != runInfoCommand && action != runGenerateCommand) addDataOptions(command, options);
    return command;
  };
  CLI::App& train = addCommand("train", runTrainCommand, "Train, and write the model back as ONNX",
                               "The trained model; or, as a .safetensors file, only what has "
                               "changed in it, such as its --lora adapters");
  addTrainingOptions(train, options);
  addOptimizerOptions(train, model, options.training);
  addCommand("eval", runEvalCommand, "Print the loss and accuracy on some data");
  CLI::App& predict = addCommand("predict", runPredictCommand, "Write the model's outputs",
                                 "An .npz, .npy, .safetensors, .csv or .tsv file");
  addFileOption(
      predict, "--samples", options.samples,
      "Write each output's mean over these samples from train, and its deviation as NAME_std")
      ->group("OPTIONS");
  addCommand("grad", runGradCommand, "Write the loss and its gradient for each parameter",
             "An .npz or .safetensors file");
  addGenerationOptions(
      addCommand("generate", runGenerateCommand, "Continue a text with a language model"),
      options.generation);
  addCommand("info", runInfoCommand, "Describe the model and how it was compiled");
  addCommand("profile", runProfileCommand, "Time each kernel of a step, on zeros or on --data");

  try {
    if (argc == 1) return std::fputs(app.help().c_str(), stderr), 2;
    app.parse(argc, argv);
    if (options.data.empty() && !getTensors(model, Role::Input).empty() &&
        !app.got_subcommand("info") && !app.got_subcommand("generate") &&
        !app.got_subcommand("profile"))
      throw CLI::RequiredError("--data");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  getProcessGroup().requireSame("command",
                                std::array{std::string_view(app.get_subcommands()[0]->get_name())});
  if (!getProcessGroup().isLeader()) {
    if (!options.trains) return 0;
    options.training.log = options.training.tensorBoard = options.training.report = "";
  }
  Session session(model, options);
  actions[app.get_subcommands()[0]](session);
  if (std::fflush(stdout) != 0) fail("cannot write to standard output: {}", std::strerror(errno));
  return 0;
}

}  // namespace
}  // namespace onnxc::runtime

int main(int argc, char** argv) {
  using namespace onnxc::runtime;
  auto reportError = [](const std::string& location, const char* message) {
    setMuted(false);
    logMessage("{}{}: error: {}",
               getProcessGroup().getRankCount() > 1
                   ? fmt::format("rank {}: ", getProcessGroup().getRank())
                   : "",
               location.empty() ? program_invocation_short_name : location, message);
  };
  std::signal(SIGXFSZ, SIG_IGN);  // A write past a limit on file size is then an error to report.
  try {
    getProcessGroup().joinJob(onnxc_model);
    setMuted(!getProcessGroup().isLeader());
    return getProcessGroup().finalize(runCommandLine(onnxc_model, argc, argv));
  } catch (const Error& error) {
    reportError(error.location, error.what());
  } catch (const std::bad_alloc&) {
    reportError("", "there is not enough memory");
  } catch (const std::exception& error) {
    reportError("", error.what());
  }
  return getProcessGroup().finalize(1);
}
