// Imports a model, runs the passes of each stage, and prints their diagnostics.
#include "compiler/driver/Compilation.h"

#include "codegen/cpu/CpuBackend.h"
#include "codegen/cuda/CudaBackend.h"
#include "compiler/batching/BatchUtils.h"
#include "compiler/driver/MemoryBudget.h"
#include "compiler/training/UserGraph.h"

namespace onnxc {

using layer::require;

static std::vector<std::unique_ptr<Backend>> createBackends(const Options& options) {
  std::vector<std::unique_ptr<Backend>> backends;
  if (options.isCuda) {
    require(options.triple.empty(), "--target cuda supports only x86-64 hosts; omit --triple {}",
            options.triple);
    backends.push_back(std::make_unique<cuda::CudaBackend>(
        throwIfError(cuda::Target::resolve(options.gpu, options.precision))));
    return backends;
  }
  require(options.precision != Precision::Tf32, "--precision tf32 needs --target cuda");
  for (const std::string& name : options.cpus) {
    cpu::Target target = throwIfError(cpu::Target::resolve(name, options.triple));
    bool hasRuntime =
        target.triple.isOSGlibc() &&
        is_contained({llvm::Triple::x86_64, llvm::Triple::aarch64}, target.triple.getArch());
    require(hasRuntime || options.emit == Emit::Cpp,
            "there is no runtime for --triple {}; --emit cpp builds anywhere", options.triple);
    backends.push_back(
        std::make_unique<cpu::CpuBackend>(target, options.precision, options.emit == Emit::Cpp));
  }
  return backends;
}

static int64_t getGlobalBatchSize(const Options& options) {
  return options.pipeline.lower.batch > 0 ? options.pipeline.lower.batch : defaultBatch;
}

Compilation::Compilation(const Options& options, std::vector<std::string> printedMessages)
    : options(options),
      backends(createBackends(options)),
      printedMessages(std::move(printedMessages)) {
  context.loadDialect<func::FuncDialect, layer::LayerDialect, onnx::OnnxDialect>();
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler(
      [this](Diagnostic& diagnostic) { printDiagnostic(diagnostic); });
  imported = importModel(options.model, options.import, context);
  if (!options.import.trains) return;
  if (!options.ranks.empty())
    layer::setTypedAttr<layer::DistributedAttr>(getModule(), getGlobalBatchSize(options));
  auto importGraph = [&](const std::string& file, StringRef symbol) {
    if (!layer::isGraphFile(file)) return;
    try {
      ImportedModel graph = importModel(file, {.trains = false, .inlinesWeights = true}, context);
      graph.module->setName(symbol);
      getModule().push_back(graph.module.release());
    } catch (const layer::Error& error) {
      layer::fail("{}: {}", file, error.what());
    }
  };
  for (const std::string& loss : options.pipeline.loss.loss)
    importGraph(loss, layer::lossGraphSymbol);
  importGraph(options.pipeline.update.optimizer, layer::updateRuleSymbol);
}

void Compilation::printDiagnostic(Diagnostic& diagnostic) {
  constexpr std::array severities = {"note", "warning", "error", "note"};
  hasErrors |= diagnostic.getSeverity() == DiagnosticSeverity::Error;
  std::string location = onnx::describeLocation(diagnostic.getLocation());
  std::string line = fmt::format("{}: {}: {}{}{}\n", options.model,
                                 severities[llvm::to_underlying(diagnostic.getSeverity())],
                                 location, location.empty() ? "" : ": ", diagnostic.str());
  if (!is_contained(printedMessages, line)) llvm::errs() << printedMessages.emplace_back(line);
}

void Compilation::runPasses(ModuleOp module, function_ref<void(OpPassManager&)> addPasses) {
  PassManager passes(&context);
  if (options.printsPasses) {
    context.disableMultithreading();
    passes.enableIRPrinting(nullptr, [](Pass*, Operation*) { return true; });
  }
  addPasses(passes);
  if (failed(passes.run(module)) || hasErrors) throw ReportedError();
}

PipelineOptions Compilation::getPipelineOptions() const {
  PipelineOptions pipeline = options.pipeline;
  TargetInfo target = backends[0]->getTargetInfo();
  pipeline.attention.minQueries = target.minAttentionBlockQueries;
  pipeline.attention.maxFusedHeadSize = target.maxFusedHeadSize;
  pipeline.logits.minRows = target.minLogitChunkRows;
  pipeline.recomputation.includesCheap = target.recomputesCheapActivations;
  pipeline.packsSequences = target.boundsLoops;
  pipeline.isDistributed = !options.ranks.empty();
  if (pipeline.isDistributed)
    pipeline.lower.batch = divideCeilSigned(getGlobalBatchSize(options), options.ranks[0]);
  return pipeline;
}

void Compilation::summarizeWeights() {
  using layer::Role;
  SymbolTable globals(getModule());
  std::map<Role, int64_t> counts;
  for (Weight& weight : imported.weights) {
    auto global = globals.lookup<layer::GlobalOp>("weight." + weight.name);
    if (weight.role == Role::Parameter && (!global || global.getRole() != Role::Parameter)) {
      weight.role = Role::Frozen;
      weight.reason = "the loss has no gradient for it";
    }
    ++counts[weight.isAdapted ? Role::Parameter : weight.role];
  }
  emitRemark(getModule().getLoc()) << fmt::format(
      "tensors: {} trainable, {} frozen, {} constant{}", counts[Role::Parameter],
      counts[Role::Frozen], counts[Role::Constant],
      counts[Role::Statistic] ? fmt::format(", {} running statistics", counts[Role::Statistic])
                              : "");
}

void Compilation::advanceTo(Stage stage) {
  if (currentStage == Stage::Onnx && stage >= Stage::Layer) {
    runPasses(getModule(),
              [&](OpPassManager& passes) { addModelPasses(passes, getPipelineOptions()); });
    if (options.import.trains) summarizeWeights();
    if (options.memoryLimit > 0) fitMemoryLimit(*this);
    currentStage = Stage::Layer;
  }
  if (currentStage == Stage::Layer && stage == Stage::Kernel) {
    runPasses(getModule(), [&](OpPassManager& passes) { backends[0]->addPasses(passes); });
    currentStage = Stage::Kernel;
  }
  if (hasErrors) throw ReportedError();
}

}  // namespace onnxc
