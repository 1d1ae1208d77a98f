// The train command: the loop over epochs and batches, and what happens between steps.
#include <fmt/ranges.h>

#include <filesystem>
#include <thread>

#include "runtime/data/DataFile.h"
#include "runtime/data/ValidationSplit.h"
#include "runtime/distributed/GradientBuckets.h"
#include "runtime/distributed/ProcessGroup.h"
#include "runtime/host/Console.h"
#include "runtime/host/ExternalData.h"
#include "runtime/host/FileSystem.h"
#include "runtime/text/Causality.h"
#include "runtime/trainer/Commands.h"
#include "runtime/trainer/DataLoader.h"
#include "runtime/trainer/OnnxGraph.h"
#include "runtime/trainer/RankConsistencyCheck.h"
#include "runtime/trainer/Recovery.h"
#include "runtime/trainer/Report.h"
#include "runtime/trainer/RunState.h"
#include "runtime/trainer/TrainedModel.h"
#include "runtime/trainer/WeightFiles.h"

namespace onnxc::runtime {
namespace {

constexpr double secondsPerStepGroup = 0.01, secondsPerCheckpoint = 300;
constexpr std::chrono::minutes leaderSaveTimeout{2};

int64_t divideCeil(int64_t a, int64_t b) { return (a + b - 1) / b; }
double getFraction(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

std::string formatScore(const Score& score) {
  std::string text = fmt::format("valid loss {:.4g}", score.loss);
  return score.accuracy ? text + fmt::format(", accuracy {:.2f}%", 100 * *score.accuracy) : text;
}

class TrainingLoop {
 public:
  explicit TrainingLoop(Session& session)
      : common(session.options),
        options(common.training),
        instance(session.instance),
        batchSize(instance.getBatchSize()),
        learningRateTensor(findTensor(instance.model, Role::Hyperparameter, "lr")),
        logger(options) {
    if (const abi::Model& model = instance.model;
        model.batch * instance.rankCount < model.globalBatch)
      fail("a batch of {} needs {} ranks or more here; compile with --ranks {}", model.globalBatch,
           divideCeil(model.globalBatch, model.batch), instance.rankCount);
    if (!options.checkpoint.empty() && group.isLeader() &&
        checkpointLock.emplace(options.checkpoint).isContended)
      failAt(options.checkpoint, "another run is using this checkpoint; name another");
    state = options.resume ? RunState::readCheckpoint(options.checkpoint, instance)
                           : RunState{.splitsByContent = true,
                                      .seed = common.seed,
                                      .preprocessing = session.preprocessing};
    if (!options.resume && std::filesystem::exists(options.checkpoint))
      failAt(options.checkpoint,
             "the checkpoint exists; pass --resume to continue from it, or name another");
    for (const auto& [name, value] : options.hyperparameters)
      if (value) instance.setScalar(findTensor(instance.model, Role::Hyperparameter, name), *value);
    learningRate = peakLearningRate = instance.getScalar<float>(learningRateTensor);
    loadData();
    const abi::Tensor* dataRows = findTensor(instance.model, Role::Hyperparameter, "data_rows");
    if (dataRows && !options.resume && !options.hyperparameters.at(dataRows->name))
      instance.setScalar(dataRows, static_cast<float>(epochRows));
  }

  void runTraining() {
    catchStopSignals();
    int64_t epochsLeft = options.epochs - state.epoch - 1;
    firstStep = state.step;
    lastStep = options.steps.value_or(
        state.step + (epochsLeft < 0
                          ? 0
                          : countEpochStepsLeft() + epochsLeft * divideCeil(epochRows, stepRows)));
    runDescription = fmt::format("{} rows, batch {}, {} steps", state.rows, stepRows, lastStep);
    if (!common.samples.empty() && group.isLeader()) sampleSchedule.emplace(options, lastStep);
    if (sampleSchedule && state.samples.size() == 0 &&
        state.step + sampleSchedule->countStepsUntilSample(state.step) > lastStep)
      fail("--samples: the run ends after {} steps, before the first sample", lastStep);
    if (instance.rankCount > 1) joinRanks();
    logMessage("{}{}", runDescription,
               options.resume ? fmt::format("; resuming after step {}", state.step) : "");

    orderEpochRows();
    try {
      runSteps();
    } catch (const std::exception& error) {
      saveAfterFailure(error);
      if (failedRow) diagnoseFailedStep(error);
      throw;
    }
    finishTraining();
  }

 private:
  void loadData() {
    DataLoader loader(instance.model, common, state.preprocessing);
    training = loader.loadDataset(common.data, Purpose::Train);
    if (options.augmentation.isEnabled()) requireImages();
    Split split = splitRows(training, common.validSplit,
                            common.noShuffle        ? SplitMethod::LastRows
                            : state.splitsByContent ? SplitMethod::ByContent
                                                    : SplitMethod::ByIndex);
    training.rows = std::move(split.training);
    loader.fitStandardization(training);
    if (!options.valid.empty()) validation = loader.loadDataset(options.valid, Purpose::Evaluate);
    state.preprocessing = loader.preprocessing.serialize();
    classNames = loader.preprocessing.classes;
    withErrorLocation(options.checkpoint, [&] {
      state.requireSameRun(
          {.modelHash = hashBytes(training.objective->loss, hashGraph(instance.model)),
           .dataHash = training.hashContents(),
           .splitHash = hashValues(split.validation),
           .validationHash = validation ? validation->hashContents() : 0,
           .rows = std::ssize(training.rows)});
    });
    if (common.isText || training.hasShiftedLabels())
      requireCausal(instance, training, /*trains=*/true);

    for (Feed& feed : training.feeds) feed.uploadToDevice(instance);
    if (!split.validation.empty())
      validation = {training.feeds, training.objective, split.validation};
    requireLossTerms(training, "training");
    if (validation) requireLossTerms(*validation, "validation");
    epochRows = common.dropLast ? training.countFullBatchRows(instance) : std::ssize(training.rows);
    stepRows = batchSize * std::clamp<int64_t>(instance.model.accumulation, 1,
                                               divideCeil(epochRows, batchSize));
    if (!common.dropLast) training.requireLastBatch(instance);
    if (validation && common.dropLast)
      validation->rows.resize(validation->countFullBatchRows(instance));
    if (validation) validation->requireLastBatch(instance);
    if (common.dropLast && state.row % batchSize != 0)
      failAt(options.checkpoint,
             "--drop-last cannot resume from the middle of a batch; resume without --drop-last");
  }

  static void requireLossTerms(const Dataset& data, const char* purpose) {
    if (!data.hasLossTerms())
      failAt(data.feeds.back().source->path,
             "every target of the {} rows is -100 or has weight 0, so they have no loss", purpose);
  }

  void joinRanks() {
    const abi::Model& model = instance.model;
    requireConsistentRanks(instance, common, state, lastStep, training,
                           validation ? &*validation : nullptr);
    group.connectRanks(model);
    allReduceStep.emplace(model, training.objective->step);
    runDescription += fmt::format(", on {} ranks", instance.rankCount);
    if (model.batch > divideCeil(batchSize, instance.rankCount))
      logMessage(
          "note: each rank computes {} rows for its share of {}; compile with --ranks {} to avoid "
          "the padding",
          model.batch, divideCeil(batchSize, instance.rankCount), instance.rankCount);
  }

  /// The remaining work runs on the leader alone.
  void leaveRanks() {
    group.disconnect();
    instance.rank = 0, instance.rankCount = 1;
  }

  void requireImages() const {
    auto found = std::ranges::find_if(training.feeds, &Feed::isImage);
    if (found == training.feeds.end())
      fail("--flip and --crop need an input whose rows are images, with three axes");
    if (training.objective->target &&
        training.feeds.back().rowSize % (found->image.height * found->image.width) == 0)
      fail("--flip and --crop move only the input, but the target has a value for each pixel");
  }

  void orderEpochRows() {
    order = training.rows;
    if (!common.noShuffle) RandomGenerator(state.seed, state.epoch).shuffle(order);
  }

  void stageBatchAt(int64_t row) {
    training.stageRows(
        instance, std::span(order).subspan(row, std::min(batchSize, epochRows - row)),
        options.augmentation, RandomGenerator(~state.seed, state.epoch * state.rows + row));
    std::span nextRows = std::span(order).subspan(std::min(row + batchSize, epochRows));
    for (const Feed& feed : training.feeds)
      feed.prefetchRows(nextRows.first(std::min<size_t>(batchSize, nextRows.size())));
  }

  int64_t countEpochStepsLeft() const { return divideCeil(epochRows - state.row, stepRows); }
  int64_t countStepsUntilMultiple(int64_t period) const { return period - state.step % period; }
  bool shouldStopEarly() const {
    return options.patience > 0 && state.epoch - state.bestEpoch >= options.patience;
  }

  void runSteps() {
    for (stopwatch = {}; state.step < lastStep && !shouldStopEarly();) {
      isStateUnverified = true;
      runStepGroup();
      bool isStopping = group.isTrueOnAnyRank(isStopRequested());
      finishStepGroup();
      if (isStopping && state.step < lastStep) failOnSignal();
    }
    if (!options.checkpoint.empty()) saveCheckpoint(options.checkpoint);
  }

  /// The hot loop. It reads no clock and no result, so a step costs little more than its kernels.
  void runStepGroup() {
    int64_t steps = std::min({stepsPerGroup, lastStep - state.step, countEpochStepsLeft()});
    if (logger.isEnabled()) steps = std::min(steps, countStepsUntilMultiple(options.logEvery));
    if (options.checkpointEvery)
      steps = std::min(steps, countStepsUntilMultiple(options.checkpointEvery));
    if (sampleSchedule) steps = std::min(steps, sampleSchedule->countStepsUntilSample(state.step));
    steps = group.allReduceMin(steps);

    std::exception_ptr failure;
    try {
      for (int64_t i = 0; i < steps; ++i) queueStep(i);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    // After a failure, too, the state counts exactly the steps that were completed.
    StepMetrics metrics = instance.collectMetrics();
    int64_t runsPerStep = stepRows / batchSize + (instance.model.update.count > 0);
    int64_t completedSteps = metrics.errorCode || failure ? metrics.runCount / runsPerStep : steps;
    bool takesSample =
        sampleSchedule && completedSteps == sampleSchedule->countStepsUntilSample(state.step);
    int64_t rows = std::min(completedSteps * stepRows, epochRows - state.row);
    state.step += completedSteps, state.row += rows, processedRowCount += rows;
    if (failure) std::rethrow_exception(failure);
    requireDataUnchanged();
    if (metrics.errorCode) {
      failedRow = std::min(state.row + metrics.runCount % runsPerStep * batchSize, epochRows - 1);
      fail("{}", instance.getErrorMessage(metrics));
    }
    if (takesSample) instance.withResults([&] { return state.samples.addSample(instance); });

    for (StepMetrics* sum : {&metricsSinceDraw, &metricsSinceLog, &epochMetrics}) *sum += metrics;
    double previousSeconds = std::exchange(elapsedSeconds, stopwatch.getSeconds());
    if (steps == stepsPerGroup && elapsedSeconds - previousSeconds < secondsPerStepGroup)
      stepsPerGroup *= 2;
  }

  /// `index` counts from the start of the step group.
  void queueStep(int64_t index) {
    learningRate = options.schedule.getLearningRate(peakLearningRate, state.step + index, lastStep,
                                                    state.epoch);
    instance.setScalar(learningRateTensor, static_cast<float>(learningRate));
    int64_t first = state.row + index * stepRows, end = std::min(first + stepRows, epochRows);
    for (int64_t row = first; row < end; row += batchSize) {
      stageBatchAt(row);
      instance.runProgram(allReduceStep && row + batchSize >= end ? allReduceStep->getProgram()
                                                                  : training.objective->step);
    }
    if (instance.model.update.count > 0) instance.runProgram(instance.model.update);
  }

  [[noreturn]] void diagnoseFailedStep(const std::exception& error) {
    stageBatchAt(*failedRow);
    std::string message = error.what();
    group.disconnect();
    fail("step {}: {}{}{}", state.step + 1, message,
         message == abi::nonFiniteLossError     ? traceNonFinite(instance, training.objective->step)
         : message == abi::nonFiniteUpdateError ? checkNodesAdvice
                                                : "",
         state.step > 0 ? "; a smaller --lr may help" : "");
  }

  void finishStepGroup() {
    bool endsEpoch = state.row == epochRows, isReportDue = endsEpoch || state.step == lastStep;
    if (isReportDue) epochLoss = std::exchange(epochMetrics, {}).getLoss();
    if (endsEpoch) {
      ++state.epoch, state.row = 0;
      orderEpochRows();
    }
    if (isReportDue && validation)
      latestScore = instance.withResults([&] { return runValidation(endsEpoch); });
    isStateUnverified = false;
    if (logger.isEnabled() && (isReportDue || state.step % options.logEvery == 0))
      logger.addRecord({state.step, getCompletedEpochs(), elapsedSeconds,
                        std::exchange(metricsSinceLog, {}).getLoss(), learningRate,
                        isReportDue ? latestScore : std::nullopt});
    if (!options.checkpoint.empty() &&
        (options.checkpointEvery ? state.step % options.checkpointEvery == 0
                                 : elapsedSeconds - lastCheckpoint >= secondsPerCheckpoint))
      saveCheckpoint(options.checkpoint);
    if (progress.isDue(elapsedSeconds)) drawProgress();
  }

  Score runValidation(bool endsEpoch) {
    Score score =
        withErrorLocation("validation", [&] { return evaluateDataset(instance, *validation); });
    if (options.patience == 0 || !endsEpoch) return score;
    if (!state.bestModel.empty() && score.loss >= state.bestLoss) return score;
    state.bestLoss = score.loss;
    state.bestEpoch = state.epoch;
    state.bestModel = saveTrainedModel(instance, state.preprocessing);
    return score;
  }

  double getCompletedEpochs() const {
    return static_cast<double>(state.epoch) + getFraction(state.row, epochRows);
  }
  double getRowsPerSecond() const {
    return static_cast<double>(processedRowCount) / elapsedSeconds;
  }

  void drawProgress() {
    double secondsLeft =
        elapsedSeconds * getFraction(lastStep - state.step, state.step - firstStep);
    StringList details{fmt::format("loss {:<#7.4g}", std::exchange(metricsSinceDraw, {}).getLoss()),
                       fmt::format("{} left", formatSeconds(std::max(secondsLeft, 1.0))),
                       fmt::format("{:.0f} rows/s", getRowsPerSecond()),
                       fmt::format("epoch {}", state.epoch + 1)};
    if (latestScore) details.push_back(formatScore(*latestScore));
    progress.draw(elapsedSeconds, getFraction(state.step, lastStep), details);
  }

  void saveCheckpoint(const std::string& path) {
    if (!group.isLeader()) return;
    instance.setScalar(learningRateTensor, peakLearningRate);
    state.writeCheckpoint(path, instance);
    lastCheckpoint = stopwatch.getSeconds();
  }

  [[noreturn]] void failOnSignal() {
    if (!group.isLeader())
      group.isTrueOnAnyRank(true);  // The leader ends the job, once it has saved.
    isStopped = true;
    fail("stopped after step {} of {} by a signal", state.step, lastStep);
  }

  /// Saves the state after `error`, and prints the path.
  void saveAfterFailure(const std::exception& error) {
    if (!group.isLeader()) {
      // A sum that is not finite fails on every rank. The leader ends the job once it has saved.
      if (std::strstr(error.what(), "not finite")) std::this_thread::sleep_for(leaderSaveTimeout);
      return;
    }
    if (state.step == firstStep && !isStopped) return;
    if (state.row == epochRows) ++state.epoch, state.row = 0;
    // Drops a partly accumulated step.
    instance.setScalar<int64_t>(instance.scalars.accumulatedCount, 0);
    if (std::optional<std::string> path = saveLastState())
      logMessage(
          "saved the run after step {}; to continue, repeat the command with --checkpoint {} "
          "--resume",
          state.step, *path);
    else
      logMessage("the run after step {} could not be saved", state.step);
    if (state.bestModel.empty() || isStopped) return;
    auto write = [&](const std::string& path) { writeOnnxFile(path, state.bestModel); };
    if (std::optional<std::string> path = writeRecoveryFile(common.output, ".onnx", write))
      logMessage("wrote the best model, from epoch {}, to {}", state.bestEpoch, *path);
  }

  /// A state that may have diverged, or trained on changed data, replaces no earlier checkpoint.
  std::optional<std::string> saveLastState() try {
    std::error_code ignored;
    if (options.checkpoint.empty() ||
        (isStateUnverified && std::filesystem::exists(options.checkpoint, ignored)))
      return saveRecoveryCheckpoint();
    saveCheckpoint(options.checkpoint);
    return options.checkpoint;
  } catch (const std::exception&) {
    return saveRecoveryCheckpoint();
  }

  std::optional<std::string> saveRecoveryCheckpoint() {
    return writeRecoveryFile(common.output, ".safetensors",
                             [&](const std::string& path) { saveCheckpoint(path); });
  }

  /// If `path` cannot be written, writes a recovery file and defers the error.
  void writeResult(const std::string& path,
                   const std::function<void(const std::string&)>& write) try {
    write(path);
  } catch (const std::exception&) {
    writeFailure = std::current_exception();
    bool isSafetensors = path.ends_with(".safetensors") || path == common.samples;
    writeRecoveryFile(path, isSafetensors ? ".safetensors" : ".onnx", write);
  }

  void finishTraining() {
    instance.swapResults();
    StringList summary;
    if (state.step > firstStep) {
      logMessage("{} steps in {}, {:.0f} rows/s", state.step - firstStep,
                 formatSeconds(elapsedSeconds), getRowsPerSecond());
      summary.push_back(fmt::format("loss {:.4g}", epochLoss));
    }
    if (options.patience > 0 && !state.bestModel.empty()) {
      logMessage("keeping the best model, from epoch {} of {}", state.bestEpoch, state.epoch);
      loadTrainedModel(instance, Bytes(std::string_view(state.bestModel)));
      if (validation) latestScore = evaluateDataset(instance, *validation);
    }
    if (latestScore) summary.push_back(formatScore(*latestScore));
    leaveRanks();
    if (!group.isLeader()) return;
    writeResult(common.output, [&](const std::string& path) {
      writeWeights(path, instance, state.preprocessing);
      logMessage("wrote {}", path);
    });
    if (sampleSchedule)
      writeResult(common.samples, [&](const std::string& path) {
        state.samples.writeToFile(path, instance, state.preprocessing);
      });
    if (writeFailure) std::rethrow_exception(writeFailure);
    if (!summary.empty()) fmt::println("{}", fmt::join(summary, ", "));
    if (!options.report.empty()) writeReport(summary);
  }

  void writeReport(const StringList& summary) {
    Report report{.title = common.output,
                  .details = {runDescription, training.objective->loss, instance.model.optimizer,
                              formatSeconds(elapsedSeconds)},
                  .history = logger.history,
                  .confusionTitle = validation ? "Confusion on the validation rows"
                                               : "Confusion on the training rows"};
    report.details.append_range(summary);
    if (common.dropLast) training.rows.resize(epochRows);
    report.countConfusion(instance, validation ? *validation : training, classNames);
    training.stageRows(instance,
                       std::span(order).first(std::min(epochRows, instance.getBatchSize())));
    instance.setScalar(learningRateTensor, 0.0F);
    report.kernels = timeKernels(instance, training.objective->step, 0.2);
    writeBytesToFile(options.report, report.renderHtml());
  }

  ProcessGroup& group = getProcessGroup();
  const Options& common;
  const TrainingOptions& options;
  Instance& instance;
  const int64_t batchSize;
  const abi::Tensor* learningRateTensor;

  Dataset training;
  std::optional<Dataset> validation;
  std::optional<AllReduceStep> allReduceStep;
  StringList classNames;
  RunState state;
  RowIndices order;  ///< Of this epoch.
  int64_t epochRows = 0, stepRows = 0;
  std::optional<SampleSchedule> sampleSchedule;
  int64_t firstStep = 0, lastStep = 0, stepsPerGroup = 1;
  float peakLearningRate;
  double learningRate;

  // Failure handling.
  std::optional<FileLock> checkpointLock;
  std::optional<int64_t> failedRow;  ///< The failed batch's start in `order`.
  bool isStateUnverified = false, isStopped = false;
  std::exception_ptr writeFailure;

  // Progress and logging.
  MetricsLogger logger;
  ProgressBar progress;
  Stopwatch stopwatch;
  std::string runDescription;
  StepMetrics metricsSinceDraw, metricsSinceLog, epochMetrics;
  std::optional<Score> latestScore;
  double elapsedSeconds = 0, lastCheckpoint = 0, epochLoss = 0;
  int64_t processedRowCount = 0;
};

}  // namespace

void runTrainCommand(Session& session) { TrainingLoop(session).runTraining(); }

}  // namespace onnxc::runtime
