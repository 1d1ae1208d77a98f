// `onnx-to-layer`: lowers a graph node by node. An error poisons only the values that depend on it,
// so one run reports every error.
#include "compiler/onnx_to_layer/InputShapes.h"
#include "compiler/onnx_to_layer/LengthAxes.h"
#include "compiler/onnx_to_layer/Node.h"
#include "dialects/layer/Module.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/SaveAndRestore.h"
#include "mlir/Transforms/RegionUtils.h"

namespace onnxc {

#define GEN_PASS_DEF_ONNXTOLAYER
#include "compiler/Passes.h.inc"

namespace {

using namespace lower;

/// Aborts the lowering of an op whose operand has an error that is already reported.
struct PoisonedValue {};

/// Limits the op count: loops and recurrences are unrolled, so a few nodes can create any number.
struct OpCounter : OpBuilder::Listener {
  void notifyOperationInserted(Operation*, OpBuilder::InsertPoint) override { countOp(); }

  void countOp() {
    constexpr int64_t maxOpCount = 1'000'000;
    if (count++ > maxOpCount) throw PoisonedValue();
    require(count <= maxOpCount, "the graph unrolls to more than {} operations", maxOpCount);
  }

  int64_t count = 0;
};

void checkRank(ShapeRef shape) {
  constexpr size_t maxRank = 16;
  require(shape.size() <= maxRank, "a tensor has {} axes, and the limit is {}", shape.size(),
          maxRank);
}

const Operator& resolveOperator(onnx::NodeOp op, bool allowsCustom) {
  static constexpr Operator custom{"", lowerCustom};
  StringRef opType = op.getKind();
  bool isCustom = opType.contains('.') && !opType.starts_with("ai.onnx.");
  if (isCustom && allowsCustom) return custom;
  require(op.getVersion() > 0, "the operator {} is not defined by this model or its opset{}",
          opType.str(), isCustom ? "; --link takes its functions" : "");
  for (const OperatorGroup& group : getOperatorGroups())
    for (const Operator& entry : group.operators)
      if (opType == entry.name) return entry;
  fail("the operator {} is not supported", opType.str());
}

DataType inferType(Tensor output, ArrayRef<OnnxValue> inputs) {
  for (const OnnxValue& input : inputs)
    if (input.tensor && input.tensor.element() == output.element()) return input.type;
  return onnx::getDefaultType(output.element());
}

class GraphLowering {
 public:
  GraphLowering(func::FuncOp function, const InputShapes& inputShapes, SymbolTable& globals,
                bool isTraining, bool isExact, bool allowsCustom)
      : inputShapes(inputShapes),
        allowsCustom(allowsCustom),
        ops(OpBuilder::atBlockBegin(function.addEntryBlock(), &opCounter)),
        builder(ops, function.getLoc()),
        program{builder, isTraining, isExact, globals,
                std::bind_front(&GraphLowering::lowerSubgraph, this)} {
    ops.setInsertionPoint(ops.create<func::ReturnOp>(function.getLoc()));
  }

  LogicalResult lowerBlock(Block& block) {
    bool succeededSoFar = true;
    for (Operation& op : block.without_terminator()) {
      builder.loc = op.getLoc();
      for (Value result : op.getResults())
        values.erase(result);  // From a loop's previous iteration.
      try {
        succeededSoFar &= succeeded(onnx::runWithDiagnostics(op.getLoc(), [&] { lowerOp(&op); }));
      } catch (const PoisonedValue&) {
        succeededSoFar = false;
      }
    }
    return success(succeededSoFar);
  }

  /// The name, operator and shape of each node whose first output depends on more than shapes.
  SmallVector<NodeShapeAttr> collectNodeShapes(Block& graph) {
    SmallVector<NodeShapeAttr> shapes;
    for (onnx::NodeOp node : graph.getOps<onnx::NodeOp>()) {
      auto used = find_if(node.getResults(), [](Value result) { return !result.use_empty(); });
      Tensor output = values.lookup(*used).tensor;
      auto nodeLoc = dyn_cast<NameLoc>(node.getLoc());
      if (!nodeLoc || !output || evaluateStatic(output)) continue;
      shapes.push_back(ops.getAttr<NodeShapeAttr>(nodeLoc.getName(), node.getKindAttr(),
                                                  ops.getDenseI64ArrayAttr(output.shape())));
    }
    return shapes;
  }

 private:
  Outputs lookUpValues(ValueRange operands) {
    Outputs operandValues;
    for (Value operand : operands) {
      if (!values.contains(operand)) throw PoisonedValue();
      operandValues.push_back(values[operand]);
    }
    return operandValues;
  }

  Outputs lowerSubgraph(Block& body, ArrayRef<OnnxValue> arguments, Tensor predicate) {
    for (auto [argument, onnxValue] : zip(body.getArguments(), arguments))
      values[argument] = onnxValue;
    if (predicate) return lowerPredicated(body, predicate);
    if (failed(lowerBlock(body))) throw PoisonedValue();
    return lookUpValues(body.getTerminator()->getOperands());
  }

  /// The subgraph always runs, and may compute NaN where it is not taken. A zero gradient times NaN
  /// is NaN, so gradients are masked where they leave it, and its indices where they are checked.
  Outputs lowerPredicated(Block& body, Tensor predicate) {
    llvm::SaveAndRestore outer(program.predicate,
                               program.predicate ? program.predicate & predicate : predicate);
    SetVector<Value> operands(body.args_begin(), body.args_end());
    getUsedValuesDefinedAbove(*body.getParent(), *body.getParent(), operands);
    SmallVector<std::pair<Value, OnnxValue>> originals;
    auto restore = llvm::make_scope_exit([&] {
      for (auto& [value, onnxValue] : originals) values[value] = onnxValue;
    });
    for (Value operand : operands) {
      if (!values.contains(operand)) continue;
      originals.emplace_back(operand, values[operand]);
      maskGradient(values[operand], predicate);
    }
    Operation* last = &*std::prev(ops.getInsertionPoint());
    Outputs outputs = lowerSubgraph(body, {}, {});
    for (Operation& op : llvm::make_range(std::next(last->getIterator()), ops.getInsertionPoint()))
      if (auto check = dyn_cast<CheckOp>(op)) {
        OpBuilder::InsertionGuard guard(ops);
        ops.setInsertionPoint(check);
        check.getIndicesMutable().assign(select(predicate, builder.wrap(check.getIndices()), 0));
      }
    return outputs;
  }

  void maskGradient(OnnxValue& onnxValue, Tensor predicate) {
    if (onnxValue.items)
      for (OnnxValue& item : *onnxValue.items) maskGradient(item, predicate);
    Tensor x = onnxValue.tensor;
    if (!program.isTraining || !x || !x.isFloat() || evaluateStatic(x)) return;
    if (auto read = x.getDefiningOp<ReadOp>()) {
      Role role = program.globals.lookup<GlobalOp>(read.getGlobal()).getRole();
      if (role == Role::Frozen || role == Role::Statistic) return;
    }
    onnxValue.tensor = detach(x, select(predicate, x, 0));
  }

  void lowerOp(Operation* op) {
    opCounter.countOp();
    TypeSwitch<Operation*>(op)
        .Case<onnx::NodeOp, onnx::InputOp, onnx::OutputOp, onnx::UpdateOp>(
            [&](auto typed) { lowerOnnxOp(typed); })
        .Case([&](onnx::AbsentOp absent) { values[absent] = {}; })
        .Case([&](onnx::DetachOp detached) {
          OnnxValue x = lookUpValues(detached.getInput())[0];
          require(static_cast<bool>(x.tensor),
                  "--stop-gradient names a sequence or an optional; expected a tensor");
          values[detached] = {detach(x.tensor), x.type};
        })
        .Case([&](onnx::WeightOp weight) {
          auto global = program.globals.lookup<GlobalOp>(weight.getGlobal());
          values[weight] = {builder.read(global),
                            onnx::toDataType(global.getDeclaredType().value_or(1))};
        })
        .Default([](Operation*) { throw PoisonedValue(); });
  }

  void lowerOnnxOp(onnx::NodeOp op) {
    const Operator& entry = resolveOperator(op, allowsCustom);
    Outputs inputs = lookUpValues(op.getInputs());
    Node node(op, inputs, program);
    Outputs outputs = entry.lower(node);
    for (OpResult result : op.getResults()) {
      size_t index = result.getResultNumber();
      if (result.use_empty()) continue;
      require(index < outputs.size(), "output {} is used, but the operator has only {} outputs",
              index, outputs.size());
      OnnxValue& output = values[result] = outputs[index];
      if (!output.tensor) continue;
      checkRank(output.tensor.shape());
      if (inputShapes.batch > 1) output.tensor = node.tieToShapeInputs(output.tensor);
      if (output.type == DataType::Undefined) output.type = inferType(output.tensor, inputs);
      if (index == 0 && program.isTraining) propagateSurrogate(entry, node, output);
    }
  }

  void lowerOnnxOp(onnx::UpdateOp op) {
    auto global = program.globals.lookup<GlobalOp>(op.getGlobal());
    Tensor value = lookUpValues(op.getValue())[0].tensor;
    require(value && value.value().getType() == global.getType(),
            "the update of \"{}\" must keep its element type and its shape {}",
            getDisplayName(global).str(), getShape(global));
    builder.write(global, value);
  }

  GlobalOp findOrDeclareGlobal(const std::string& symbol, StringRef label, Role role,
                               ShapeRef shape, DataType type) {
    if (auto existing = program.globals.lookup<GlobalOp>(symbol)) return existing;
    GlobalOp global = declareGlobal(cast<ModuleOp>(program.globals.getOp()), symbol, label, role,
                                    shape, onnx::getTypeInfo(type).element);
    global.setDeclaredType(llvm::to_underlying(type));
    program.globals.insert(global);
    return global;
  }

  int64_t getBatchAxis(StringRef label, ArrayAttr dims, int64_t rank) const {
    return inputShapes.batch > 0 ? inputShapes.getBatchAxis(label, dims, rank) : 0;
  }

  void lowerOnnxOp(onnx::InputOp op) {
    Shape shape = inputShapes.getShape(op);
    checkRank(shape);
    if (inputShapes.isZeroInput(op)) {
      values[op] = {builder.full(0, shape, onnx::getTypeInfo(op.getDataType()).element),
                    op.getDataType()};
      return;
    }
    int64_t axis = getBatchAxis(op.getLabel(), op.getDims(), std::ssize(shape));
    if (axis > 0) shape = concatDims(shape[axis], dropDims(shape, axis));
    GlobalOp global = findOrDeclareGlobal("input." + op.getLabel().str(), op.getLabel(),
                                          Role::Input, shape, op.getDataType());
    if (axis > 0) global.setBatchAxis(axis);
    Tensor input = builder.read(global);
    values[op] = {axis > 0 ? moveAxis(input, 0, axis) : input, op.getDataType()};
  }

  void lowerOnnxOp(onnx::OutputOp op) {
    OnnxValue output = lookUpValues(op.getValue())[0];
    require(static_cast<bool>(output.tensor),
            "the value is a sequence or an optional; only tensors can be outputs");
    Tensor value = output.tensor;
    builder.loc = value.value().getLoc();
    if (int64_t axis = getBatchAxis(op.getLabel(), op.getDims(), value.rank()); axis > 0)
      value = moveAxis(value, axis, 0);
    std::string symbol = "output." + op.getLabel().str();
    if (!findWrite(*ops.getBlock(), symbol))
      builder.write(
          findOrDeclareGlobal(symbol, op.getLabel(), Role::Output, value.shape(), output.type),
          value);
  }

  const InputShapes& inputShapes;
  bool allowsCustom;
  OpCounter opCounter;
  OpBuilder ops;
  layer::Builder builder;
  LoweringContext program;
  DenseMap<Value, OnnxValue> values;
};

/// A copy of the graph with only the nodes that run in one mode.
OwningOpRef<func::FuncOp> specializeForMode(func::FuncOp graph, bool isTraining) {
  OwningOpRef<func::FuncOp> copy = graph.clone();
  for (Operation& op : make_early_inc_range(copy->front())) {
    if (auto mode = dyn_cast<onnx::ModeOp>(op))
      mode.replaceAllUsesWith(isTraining ? mode.getTraining() : mode.getInference());
    if (isa<onnx::UpdateOp>(op) && !isTraining) op.erase();
  }
  eraseDeadOps(*copy);
  return copy;
}

struct OnnxToLayerPass : impl::OnnxToLayerBase<OnnxToLayerPass> {
  using OnnxToLayerBase::OnnxToLayerBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable globals(module);
    auto graph = globals.lookup<func::FuncOp>("graph");
    std::optional<InputShapes> inputShapes;
    (void)onnx::runWithDiagnostics(module.getLoc(), [&] {
      require(graph != nullptr, "the module has no @graph");
      inputShapes.emplace(graph.front(), OnnxToLayerOptions{trains, batch, to_vector(dims),
                                                            to_vector(batchAxes), listsLayers});
    });
    if (!inputShapes) return signalPassFailure();

    auto lowerInto = [&](ProgramKind programKind) {
      bool isTraining = programKind == ProgramKind::Train;
      auto function = func::FuncOp::create(module.getLoc(), "", graph.getFunctionType());
      setProgramKind(function, programKind);
      module.push_back(function);
      GraphLowering lowering(function, *inputShapes, globals, isTraining, !trains, allowsCustom);
      OwningOpRef<func::FuncOp> nodes = specializeForMode(graph, isTraining);
      LogicalResult result = lowering.lowerBlock(nodes->front());
      if (listsLayers && !isTraining)
        setTypedAttr<NodeShapesAttr>(module, lowering.collectNodeShapes(nodes->front()));
      return result;
    };
    if (failed(lowerInto(ProgramKind::Predict)) ||
        (trains && failed(lowerInto(ProgramKind::Train))))
      return signalPassFailure();
    assignLengthAxes(module, graph.front(), *inputShapes);
    graph.erase();
    setTypedAttr<BatchAttr>(module, inputShapes->batch, inputShapes->isFixed, nullptr);
  }
};

}  // namespace
}  // namespace onnxc
