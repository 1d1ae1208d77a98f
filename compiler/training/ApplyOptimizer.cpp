// `layer-apply-optimizer`: replaces each write of a gradient by the optimizer's update.
#include "compiler/Passes.h"
#include "compiler/training/GlobalTable.h"
#include "compiler/training/Optimizers.h"
#include "compiler/training/UserGraph.h"
#include "llvm/Support/Path.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERAPPLYOPTIMIZER
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

// The random streams of the model and of a loss graph come before these.
constexpr int64_t firstUpdateStream = 1 << 21, streamsPerParameter = 1 << 10;

/// The values of a flag that takes `PATTERN=X`. The last pattern that matches a name applies.
class PatternValues {
 public:
  PatternValues(const char* flag, ArrayRef<std::string> texts) : flag(flag) {
    for (StringRef text : texts) {
      auto [pattern, number] = text.rsplit('=');
      Entry& entry = entries.emplace_back(Entry{pattern.str()});
      require(!number.getAsDouble(entry.value) && entry.value >= 0 && std::isfinite(entry.value),
              "{} {}: expected a name, = and a number of 0 or more", flag, text.str());
    }
  }

  double findValue(ArrayRef<std::string> names, double fallback) {
    for (Entry& entry : entries)
      if (any_of(names, std::bind_front(matchesPattern, entry.pattern)))
        fallback = entry.value, entry.isUsed = true;
    return fallback;
  }

  void requireAllUsed(const char* description) const {
    for (const Entry& entry : entries)
      require(entry.isUsed, "{} \"{}\" matches no {}", flag, entry.pattern, description);
  }

 private:
  struct Entry {
    std::string pattern;
    double value = 0;
    bool isUsed = false;
  };

  const char* flag;
  std::vector<Entry> entries;
};

/// The multipliers of the hyperparameters that differ between parameters.
using Scales = std::map<StringRef, double>;

class UpdateBuilder {
 public:
  UpdateBuilder(ModuleOp module, const LayerApplyOptimizerOptions& options)
      : module(module),
        options(options),
        optimizer(findOptimizer(options.optimizer)),
        globals(module),
        settings("--setting", options.settings),
        lrScales("--lr-scale", options.lrScales),
        decayScales("--decay-scale", options.decayScales) {
    if (isGraphFile(options.optimizer)) graph.emplace(module, updateRuleSymbol, options.optimizer);
    require(optimizer || graph,
            "--optimizer: unknown optimizer \"{}\"; `onnxc --help` lists the choices",
            options.optimizer);
  }

  void run() {
    setTypedAttr<OptimizerAttr>(
        module, StringAttr::get(module.getContext(), llvm::sys::path::filename(options.optimizer)));
    for (Block* program : getUpdatingPrograms(module)) addUpdates(*program);
    settings.requireAllUsed("setting of the optimizer");
    for (const PatternValues* scales : {&lrScales, &decayScales})
      scales->requireAllUsed("parameter that trains; `onnxc inspect` lists their names");
  }

 private:
  void addUpdates(Block& program) {
    Appender appender(program, getUpdateLocation(module));
    Builder& builder = appender.builder;
    SmallVector<WriteOp> gradients = globals.getWrites(program, Role::Gradient);
    if (options.clipNorm > 0) clipGradients(builder, gradients);
    // Gradients that the program reads are accumulators, which it resets.
    for (ReadOp read : to_vector(program.getOps<ReadOp>()))
      if (GlobalOp global = globals.getAccessed(read); global.getRole() == Role::Gradient)
        builder.write(global, builder.full(0, getShape(global)));

    WriteOp loss = findWrite(program, "loss");
    if (optimizer && optimizer->needsAllData && !gradients.empty())
      appender.ops.setInsertionPoint(gradients.front());
    else
      appender.ops.setInsertionPointAfter(loss);
    Tensor step = builder.read(globals.getRuntimeScalar("step")) + 1;
    builder.write(globals.getRuntimeScalar("step"), step);
    std::vector<ParameterState> parameters;
    for (WriteOp write : gradients)
      parameters.push_back(getParameterState(
          builder, write, firstUpdateStream + streamsPerParameter * (1 + std::ssize(parameters))));

    std::map<Scales, UpdateRule> rules;
    for (WriteOp write : gradients)
      if (Scales scales = getScales(write); !rules.contains(scales))
        rules[scales] = createRule(scales, {{&builder, getScalarStateAccessor(""), rules.empty()},
                                            toFloat(step),
                                            {},
                                            firstUpdateStream,
                                            builder.wrap(loss.getValue()),
                                            parameters});
    for (auto [write, parameter] : zip(gradients, parameters)) {
      appender.ops.setInsertionPoint(write);
      builder.write(getParameter(write), rules[getScales(write)](parameter));
      if (optimizer && optimizer->isAdaptive && parameter.weight.size() > 0)
        cast<WriteOp>(write->getPrevNode()).setFiniteWithState(true);
      write.erase();
    }
  }

  GlobalOp getParameter(WriteOp gradient) {
    return globals.getLikeTarget(globals.getAccessed(gradient));
  }

  Scales getScales(WriteOp gradient) {
    GlobalOp parameter = getParameter(gradient);
    std::vector<std::string> names = {getDisplayName(parameter).str()};
    if (auto aliases = parameter.getAliasesAttr())
      for (StringRef alias : aliases.getAsValueRange<StringAttr>()) names.push_back(alias.str());
    return {{"lr", lrScales.findValue(names, 1)},
            {"weight_decay", decayScales.findValue(names, 1)}};
  }

  std::function<GlobalOp(StringRef)> getScalarStateAccessor(std::string suffix) {
    return [this, suffix](StringRef name) {
      std::string label = name.str() + suffix;
      return globals.declare("state." + label, label, Role::OptimizerState);
    };
  }

  ParameterState getParameterState(Builder& builder, WriteOp gradient, int64_t firstStream) {
    GlobalOp parameter = getParameter(gradient);
    auto declareState = [this, parameter](StringRef name) {
      return globals.declareLike(name, parameter, Role::OptimizerState);
    };
    return {{&builder, declareState},
            builder.read(parameter),
            builder.wrap(gradient.getValue()),
            {&builder, getScalarStateAccessor(("." + getDisplayName(parameter)).str())},
            firstStream};
  }

  UpdateRule createRule(Scales scales, SharedState shared) {
    auto readHyperparameter = [&](StringRef name, double initial) {
      initial = settings.findValue(name.str(), initial);
      require(!std::isnan(initial),
              "{0}: the setting \"{1}\" needs a default; pass --setting {1}=X", options.optimizer,
              name.str());
      Tensor value = shared.builder->read(globals.declareHyperparameter(name, initial));
      auto scale = scales.extract(name);
      return scale && scale.mapped() != 1 ? value * scale.mapped() : value;
    };
    shared.readHyperparameter = readHyperparameter;
    require(shared.isWritable || !optimizer || !optimizer->needsAllData,
            "{} uses one rate for all parameters, so --lr-scale and --decay-scale cannot differ "
            "between them",
            options.optimizer);
    UpdateRule rule = optimizer ? optimizer->createRule(shared) : createUserRule(shared, *graph);
    for (auto [name, scale] : scales)
      require(scale == 1, "{} has no hyperparameter \"{}\" to scale", options.optimizer,
              name.str());
    return rule;
  }

  /// Clipping needs every gradient before it can apply any.
  void clipGradients(Builder& builder, ArrayRef<WriteOp> gradients) {
    Tensor squares = builder.full(0);
    for (WriteOp write : gradients) squares = squares + sum(square(builder.wrap(write.getValue())));
    constexpr double epsilon = 1e-6;  // As in PyTorch's clip_grad_norm_.
    Tensor scale = minimum(options.clipNorm / (sqrt(squares) + epsilon), 1);
    for (WriteOp write : gradients)
      write.getValueMutable().assign(builder.wrap(write.getValue()) * scale);
    for (WriteOp write : gradients) write->moveBefore(write->getBlock()->getTerminator());
  }

  ModuleOp module;
  const LayerApplyOptimizerOptions& options;
  const Optimizer* optimizer;
  GlobalTable globals;
  std::optional<UserGraph> graph;
  PatternValues settings, lrScales, decayScales;
};

struct ApplyOptimizerPass : impl::LayerApplyOptimizerBase<ApplyOptimizerPass> {
  using LayerApplyOptimizerBase::LayerApplyOptimizerBase;

  void runOnOperation() override {
    LayerApplyOptimizerOptions options{optimizer, clipNorm, to_vector(settings),
                                       to_vector(lrScales), to_vector(decayScales)};
    if (failed(onnx::runWithDiagnostics(getOperation().getLoc(),
                                        [&] { UpdateBuilder(getOperation(), options).run(); })))
      signalPassFailure();
  }
};

}  // namespace
}  // namespace onnxc
