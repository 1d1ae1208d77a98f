// `layer-add-loss`: creates the programs that compute the loss from the model's outputs.
#include "compiler/Passes.h"
#include "compiler/batching/BatchUtils.h"
#include "compiler/training/GlobalTable.h"
#include "compiler/training/LossFunctions.h"
#include "compiler/training/UserGraph.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERADDLOSS
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;
using Source = LossChoice::Source;

constexpr int64_t firstLossStream = 1 << 20;

/// A sum of losses, and the fields of its `ObjectiveAttr`.
struct Objective {
  SmallVector<LossChoice> components;
  std::string name;
  FlatSymbolRefAttr target;
  int64_t classCount = 0, outputIndex = 0;
  StringAttr crossBatchNode;
};

/// A mean over the valid rows, and its divisor.
struct Mean {
  Tensor value, weight;
};

struct AddLossPass : impl::LayerAddLossBase<AddLossPass> {
  using LayerAddLossBase::LayerAddLossBase;

  /// Whether padding would change a loss, so that data must have the compiled length.
  bool lossReadsPadding = false;

  void runOnOperation() override {
    if (failed(onnx::runWithDiagnostics(getOperation().getLoc(), [&] { addObjectives(); })))
      signalPassFailure();
  }

  void addObjectives() {
    ModuleOp module = getOperation();
    auto predict = findProgram(module, ProgramKind::Predict);
    auto train = findProgram(module, ProgramKind::Train);
    require(predict && train, "the module needs the programs @predict and @train");
    require(getBatchSize(module) > 0, "the model has no input to train on; see --loss none");
    require(lossWeights.empty() || lossWeights.size() == std::max<size_t>(loss.size(), 1),
            "--loss-weights needs one number for each --loss, but has {} for {}",
            lossWeights.size(), std::max<size_t>(loss.size(), 1));
    auto isWeight = [](double x) { return x >= 0 && std::isfinite(x); };
    require(all_of(lossWeights, isWeight) && all_of(classWeights, isWeight),
            "--loss-weights and --class-weights take numbers of 0 or more");
    SmallVector<ObjectiveAttr> descriptions;
    auto addDescription = [&](const Objective& objective) {
      descriptions.push_back(ObjectiveAttr::get(
          &getContext(), StringAttr::get(&getContext(), objective.name), objective.target,
          objective.classCount, objective.outputIndex, objective.crossBatchNode));
    };
    if (is_contained(loss, "external")) {
      addExternalLoss(train);
      addDescription({.name = "external"});
    } else {
      for (Objective& objective : chooseObjectives(predict)) {
        OwningOpRef<ModuleOp> graph = lowerLossGraph(objective);
        addLossProgram(ProgramKind::Evaluate, predict, objective, *graph);
        addLossProgram(ProgramKind::Gradients, train, objective, *graph);
        addLossProgram(ProgramKind::Step, train, objective, *graph);
        addDescription(objective);
      }
      train.erase();
    }
    if (lossReadsPadding)
      for (GlobalOp global : module.getOps<GlobalOp>()) global.removeLengthAxisAttr();
    setTypedAttr<ObjectivesAttr>(module, descriptions);
    eraseDeadOps(module);
  }

  //===- Choosing the objectives --------------------------------------------------------------===//

  SmallVector<Objective> chooseObjectives(func::FuncOp predict) {
    if (!loss.empty() && loss[0] != "auto")
      return {parseObjective(llvm::to_vector_of<StringRef>(*loss))};
    return map_to_vector(inferLosses(predict),
                         [&](StringRef name) { return parseObjective(name); });
  }

  Objective parseObjective(ArrayRef<StringRef> texts) {
    Objective objective;
    SmallVector<StringRef> names;
    bool usesClassWeights = false;
    for (StringRef text : texts) {
      std::optional<LossChoice> component = LossChoice::parse(text);
      if (!component)
        fail("--loss: unknown loss \"{}\"; `onnxc --help` lists the choices", text.str());
      objective.components.push_back(*component);
      names.push_back(component->builtIn                    ? component->builtIn->name
                      : component->source == Source::Output ? text
                                                            : "graph");
      usesClassWeights |= component->builtIn && component->builtIn->takesClassWeights;
    }
    objective.name = llvm::join(names, "+");
    require(classWeights.empty() || usesClassWeights,
            "--class-weights needs --loss cross-entropy, soft-cross-entropy or bce");
    return objective;
  }

  SmallVector<StringRef> inferLosses(func::FuncOp predict) {
    Appender end(predict.front(), "loss");
    Tensor output = getValue(end.builder, getOutput(""));
    std::optional<Logits> logits = findLogits(output);
    auto reportChoice = [&](SmallVector<StringRef> names, const char* reason) {
      emitRemark(getOperation().getLoc())
          << "loss: " << llvm::join(names, " or ") << ", " << reason;
      return names;
    };
    if (logits && logits->isSoftmax)
      return reportChoice({"cross-entropy"}, "since the graph ends in a softmax");
    if (logits) return reportChoice({"bce"}, "since the graph ends in a sigmoid");
    if (output.rank() < 2 || output.dim(findClassAxis(output, logits)) == 1)
      return reportChoice({"mse", "bce"},
                          "since the output has size 1; targets of only 0 and 1 need --loss");
    return reportChoice({"cross-entropy", "mse"},
                        "depending on whether the target holds labels or floats");
  }

  int64_t findClassAxis(Tensor output, const std::optional<Logits>& logits) {
    int64_t axis = findChannelAxis(output).value_or(output.rank() - 1);
    if (!classAxis.empty()) {
      axis = classAxis[0] < 0 ? classAxis[0] + output.rank() : classAxis[0];
    } else if (logits && logits->isSoftmax) {
      require(logits->axis.has_value(),
              "the output {} merges the axis of its softmax with another; pass --class-axis",
              output.shape());
      axis = logits->axis.value_or(0);
    }
    require(axis > 0 && axis < output.rank(),
            "axis {} of the output {} cannot hold classes; see --class-axis", axis, output.shape());
    return axis;
  }

  //===- The model's tensors ------------------------------------------------------------------===//

  SmallVector<GlobalOp> getGlobals(Role role) {
    return filter_to_vector(getOperation().getOps<GlobalOp>(),
                            [&](GlobalOp global) { return global.getRole() == role; });
  }

  std::vector<std::string> getOutputNames() {
    std::vector<std::string> names;
    for (GlobalOp output : getGlobals(Role::Output)) names.push_back(getDisplayName(output).str());
    return names;
  }

  /// An output, or else an input; null if there is neither.
  GlobalOp findTensor(StringRef name) {
    for (Role role : {Role::Output, Role::Input})
      for (GlobalOp global : getGlobals(role))
        if (getDisplayName(global) == name) return global;
    return {};
  }

  /// The first float output that depends on an input: not a version number, nor a predicted label.
  GlobalOp findDefaultOutput() {
    Block& program = findProgram(getOperation(), ProgramKind::Predict).front();
    GlobalTable globals(getOperation());
    DenseSet<Value> varying;
    for (Operation& op : program) {
      bool varies = isa<ReadOp>(op)
                        ? globals.getAccessed(&op).getRole() == Role::Input
                        : any_of(op.getOperands(), [&](Value x) { return varying.contains(x); });
      if (varies && !isa<ExtentOp>(op)) varying.insert_range(op.getResults());
    }
    SmallVector<GlobalOp> outputs = getGlobals(Role::Output);
    auto* found = find_if(outputs, [&](GlobalOp output) {
      WriteOp write = findWrite(program, output.getSymName());
      return write && getElementType(write.getValue()) == Element::F32 &&
             varying.contains(write.getValue());
    });
    return found == outputs.end() ? outputs.front() : *found;
  }

  /// The default output, if `name` is empty.
  GlobalOp getOutput(StringRef name) {
    GlobalOp found = name.empty() ? findDefaultOutput() : findTensor(name);
    require(found && found.getRole() == Role::Output,
            "--loss: the model has no output named \"{}\", only {}", name.str(), getOutputNames());
    return found;
  }

  /// The value of an input or an output in the builder's program.
  static Tensor getValue(Builder& builder, GlobalOp global) {
    Block& program = *builder.ops.getBlock();
    if (global.getRole() == Role::Output) {
      WriteOp write = findWrite(program, global.getSymName());
      require(static_cast<bool>(write), "the output \"{}\" is empty", getDisplayName(global).str());
      return builder.wrap(write.getValue());
    }
    for (ReadOp read : program.getOps<ReadOp>())
      if (read.getGlobal() == global.getSymName()) return builder.wrap(read);
    return builder.read(global);
  }

  /// Two targets share a label only if they belong to different objectives of `--loss auto`.
  GlobalOp declareTarget(const Twine& symbol, StringRef label, ShapeRef shape, Element element,
                         Domain domain = Domain::Any) {
    GlobalOp target =
        GlobalTable(getOperation()).declare(symbol, label, Role::Target, shape, element);
    target.setDeclaredType(llvm::to_underlying(onnx::getDefaultType(element)));
    if (domain != Domain::Any) target.setDomain(domain);
    return target;
  }

  //===- The elementwise losses of each source ------------------------------------------------===//

  /// Leaves out the positions beyond the data's length. A `lengthAxis` of 0 means none.
  LossElements excludePadding(LossElements elements, int64_t lengthAxis) {
    if (lengthAxis == 0) return elements;
    Tensor length = elements.loss.builder().read(getRuntimeScalar(getOperation(), "length"));
    elements.counted = broadcastInDim(prefixMask(length, elements.loss.dim(lengthAxis)),
                                      elements.loss.shape(), lengthAxis);
    return elements;
  }

  LossElements buildOutputLoss(Builder& builder, GlobalOp output) {
    return excludePadding({toFloat(getValue(builder, output))}, output.getLengthAxis());
  }

  LossElements buildBuiltInLoss(Builder& builder, const LossChoice& component,
                                Objective& objective) {
    const LossFunction& function = *component.builtIn;
    GlobalOp outputGlobal = getOutput(component.name);
    Tensor output = toFloat(getValue(builder, outputGlobal));
    std::optional<Logits> logits = function.takesLogits ? findLogits(output) : std::nullopt;
    bool weighsClasses = function.takesClassWeights && !classWeights.empty();
    bool hasAxis = function.hasClasses || (weighsClasses && classWeights.size() > 1);
    int64_t axis = hasAxis ? findClassAxis(output, logits) : 0;
    require(!function.hasClasses || output.dim(axis) > 1,
            "{} needs two classes or more, but the output is {}; see --loss bce and --class-axis",
            function.name.str(), output.shape());
    require(!weighsClasses || !hasAxis || output.dim(axis) == std::ssize(classWeights),
            "--class-weights has {} numbers, but the output \"{}\" has {} classes",
            classWeights.size(), getDisplayName(outputGlobal).str(), output.dim(axis));

    bool hasLabels = function.domain == Domain::Labels;
    bool isOnlyBuiltIn =
        count_if(objective.components, [](auto& other) { return other.builtIn; }) == 1;
    std::string label = isOnlyBuiltIn ? "target" : ("target." + getDisplayName(outputGlobal)).str();
    GlobalOp target =
        declareTarget(label + "." + function.name, label,
                      hasLabels ? dropDims(output.shape(), axis) : IntVector(output.shape()),
                      hasLabels ? Element::I64 : Element::F32, function.domain);
    if (hasLabels) target.setIndexLimit(output.dim(axis));
    int64_t outputLengthAxis = outputGlobal.getLengthAxis();
    int64_t lossLengthAxis = outputLengthAxis - (function.hasClasses && axis <= outputLengthAxis);
    lossReadsPadding |= hasAxis && axis == outputLengthAxis;
    if (outputLengthAxis > 0) target.setLengthAxis(hasLabels ? lossLengthAxis : outputLengthAxis);
    if (&component == objective.components.begin()) {
      SmallVector<GlobalOp> outputs = getGlobals(Role::Output);
      objective.target = FlatSymbolRefAttr::get(target);
      objective.classCount = hasLabels ? output.dim(axis) : 0;
      objective.outputIndex = llvm::find(outputs, outputGlobal) - outputs.begin();
    }
    LossElements elements =
        function.build({logits ? logits->values : output, builder.read(target), axis,
                        labelSmoothing, weighsClasses ? builder.floats(*classWeights) : Tensor()});
    // Labels are padded with `ignoredLabel`.
    return hasLabels ? elements : excludePadding(elements, lossLengthAxis);
  }

  /// Lowers the objective's ONNX file, if it has one, for the shapes of the model's tensors.
  OwningOpRef<ModuleOp> lowerLossGraph(Objective& objective) {
    auto* component =
        find_if(objective.components, [](auto& p) { return p.source == Source::File; });
    if (component == objective.components.end()) return {};
    UserGraph graph(getOperation(), lossGraphSymbol, component->name);
    require(graph.getOutputs().size() == 1, "{} must have one output, the loss, but has {}",
            graph.file, graph.getOutputs().size());
    std::vector<std::string> dims;
    bool readsOutput = false;
    for (onnx::InputOp input : graph.getInputs()) {
      GlobalOp modelTensor = findTensor(input.getLabel());
      if (!modelTensor) continue;
      readsOutput |= modelTensor.getRole() == Role::Output;
      lossReadsPadding |= modelTensor.getLengthAxis() > 0;
      for (auto [dim, size] : drop_begin(zip(input.getDims(), getShape(modelTensor))))
        if (auto name = dyn_cast<StringAttr>(dim))
          dims.push_back(fmt::format("{}={}", name.str(), size));
    }
    require(readsOutput, "{} must have an input named as one of the model's outputs, {}",
            graph.file, getOutputNames());
    OwningOpRef<ModuleOp> lowered = graph.lower(getBatchSize(getOperation()), dims);
    if (auto node = getTypedAttr<BatchAttr>(*lowered).getCrossBatchNode())
      objective.crossBatchNode =
          StringAttr::get(&getContext(), node.strref() + " of " + graph.file);
    return lowered;
  }

  /// The graph's inputs are the model's tensors of the same names, or else arrays of the data.
  LossElements buildGraphLoss(Builder& builder, ModuleOp graph, Objective& objective) {
    auto bind = [&](GlobalOp input) {
      StringRef name = getDisplayName(input);
      if (input.getRole() == Role::Runtime)
        return builder.read(getRuntimeScalar(getOperation(), name));
      if (GlobalOp modelTensor = findTensor(name)) {
        require(getShape(modelTensor) == getShape(input),
                "the loss graph declares \"{}\" with shape {}, but the model's shape is {}",
                name.str(), getShape(input), getShape(modelTensor));
        return getValue(builder, modelTensor);
      }
      GlobalOp array =
          declareTarget("array." + name, name, getShape(input), getElementType(input.getType()));
      if (name == "target" && objective.components.size() == 1)
        objective.target = FlatSymbolRefAttr::get(array);
      return builder.read(array);
    };
    std::map<std::string, Tensor> outputs = inlineGraph(builder, graph, bind, firstLossStream);
    require(!outputs.empty(), "the output of the loss graph is empty");
    return {toFloat(outputs.begin()->second)};
  }

  //===- Programs -----------------------------------------------------------------------------===//

  Mean buildMean(Builder& builder, LossElements elements, bool countsCorrect) {
    ModuleOp module = getOperation();
    ShapeRef shape = elements.loss.shape();
    if (rowWeights) {
      GlobalOp rowWeightArray = declareTarget("array.row_weight", "row_weight",
                                              getBatchSize(module), Element::F32, Domain::Weights);
      Tensor weights = broadcastInDim(builder.read(rowWeightArray), shape, 0);
      elements.loss = elements.loss * weights;
      elements.weight = elements.weight ? elements.weight * weights : weights;
    }
    Tensor counted = isValidRow(builder, module, shape, getBatchSize(module));
    if (elements.counted) counted = counted & elements.counted;
    auto sumGlobally = [&](Tensor x) { return allReduce(module, sum(x)); };
    Tensor count = elements.counted
                       ? sumGlobally(toFloat(counted))
                       : getGlobalRowCount(builder) * countElements(shape.drop_front());
    if (countsCorrect && elements.correct) {
      builder.write(getRuntimeScalar(module, "correct"),
                    sumGlobally(toFloat(counted & elements.correct)));
      builder.write(getRuntimeScalar(module, "counted"), count);
    }
    Tensor weight = elements.weight ? sumGlobally(select(counted, elements.weight, 0)) : count;
    Tensor lossSum = sum(select(counted, elements.loss, 0));
    // Every rank has the value of the global loss, but the gradient of only its own rows.
    if (isDistributed(module)) lossSum = detach(batchSum(lossSum), lossSum);
    return {lossSum / select(weight > 0, weight, 1), weight};
  }

  Tensor getGlobalRowCount(Builder& builder) {
    return allReduce(getOperation(),
                     toFloat(builder.read(getRuntimeScalar(getOperation(), "rows"))));
  }

  /// Copies `model`, and makes it write the loss rather than its outputs.
  void addLossProgram(ProgramKind kind, func::FuncOp model, Objective& objective, ModuleOp graph) {
    ModuleOp module = getOperation();
    func::FuncOp program = model.clone();
    setProgramKind(program, kind, objective.name);
    module.push_back(program);
    Appender end(program.front(), "loss");
    Builder& builder = end.builder;

    Mean total;
    for (auto [i, component] : enumerate(objective.components)) {
      LossElements elements =
          component.source == Source::BuiltIn ? buildBuiltInLoss(builder, component, objective)
          : component.source == Source::File  ? buildGraphLoss(builder, graph, objective)
                                              : buildOutputLoss(builder, getOutput(component.name));
      Mean mean = buildMean(builder, elements, kind == ProgramKind::Evaluate && i == 0);
      if (!lossWeights.empty()) mean.value = mean.value * lossWeights[i];
      // Means with different divisors share no weight, so batches are then weighted by their rows.
      total = i == 0 ? mean : Mean{total.value + mean.value, getGlobalRowCount(builder)};
    }
    builder.write(getRuntimeScalar(module, "loss_weight"), total.weight);
    builder.write(getRuntimeScalar(module, "loss"), total.value);

    GlobalTable globals(module);
    for (Role role : {Role::Output, Role::Statistic})
      for (WriteOp write : globals.getWrites(program.front(), role))
        if (role == Role::Output || kind != ProgramKind::Step) write.erase();
  }

  /// Gives `@train` a loss whose gradient with respect to each output is the target of that name.
  void addExternalLoss(func::FuncOp train) {
    ModuleOp module = getOperation();
    setProgramKind(train, ProgramKind::Gradients, "external");
    Appender end(train.front(), "loss");
    Builder& builder = end.builder;
    Tensor total;
    for (GlobalOp output : getGlobals(Role::Output)) {
      if (!isFloat(output)) continue;
      Tensor y = getValue(builder, output);
      GlobalOp target = declareTarget("target." + getDisplayName(output), getDisplayName(output),
                                      y.shape(), Element::F32);
      target.setLengthAxisAttr(output.getLengthAxisAttr());
      Tensor dy = builder.read(target);
      Tensor addend =
          sum(y * select(isValidRow(builder, module, y.shape(), getBatchSize(module)), dy, 0));
      total = total ? total + addend : addend;
    }
    require(static_cast<bool>(total),
            "--loss external: the model has no float output to take a gradient for");
    builder.write(getRuntimeScalar(module, "loss"), total);
  }
};

}  // namespace
}  // namespace onnxc
