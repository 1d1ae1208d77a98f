// `layer-resolve-batch`: sets the batch size, finds whether short batches are allowed, and moves
// each output's batch axis first.
#include "compiler/Passes.h"
#include "compiler/batching/BatchRewriter.h"
#include "dialects/onnx/Onnx.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERRESOLVEBATCH
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

struct ResolveBatchPass : impl::LayerResolveBatchBase<ResolveBatchPass> {
  using LayerResolveBatchBase::LayerResolveBatchBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    originalBatch = getBatchSize(module);
    isFixed = originalBatch > 0 && getTypedAttr<BatchAttr>(module).getIsFixed();
    setBatchSize(module, originalBatch);
    keepsShapes = isFixed && batch == 0 && !findProgram(module, ProgramKind::Train);
    if (originalBatch > 0) {
      OwningOpRef<ModuleOp> original = addsRowProgram ? module.clone() : nullptr;
      if (failed(onnx::runWithDiagnostics(module.getLoc(), [&] { resolveBatch(module); })))
        return signalPassFailure();
      if (original && getBatchSize(module) > 1) addRowProgram(*original);
      if (getBatchSize(module) > 1) getRuntimeScalar(module, "rows");  // It bounds the outputs.
    }
    // These operands and ops served only to locate the batch axis.
    module.walk([](RandomOp op) { op.getLikeMutable().clear(); });
    module.walk([](TieShapeOp op) {
      op.replaceAllUsesWith(op.getInput());
      op.erase();
    });
  }

  /// Inputs and outputs are row-major, so a smaller batch lies at the start of the same globals.
  void addRowProgram(ModuleOp original) {
    if (Operation* train = findProgram(original, ProgramKind::Train)) train->erase();
    if (tryRebatch(original, 1)) return;
    auto program = findProgram(original, ProgramKind::Predict);
    setProgramKind(program, ProgramKind::PredictRow);
    program->moveAfter(findProgram(getOperation(), ProgramKind::Predict));
  }

  void resolveBatch(ModuleOp module) {
    int64_t requestedSize = batch > 0 ? batch.getValue() : defaultBatch;
    bool resizes = isFixed && !keepsShapes && requestedSize != originalBatch;
    auto dependency = tryRebatch(module, resizes ? requestedSize : originalBatch);
    if (!dependency) return;
    if (keepsShapes) return setBatchSize(module, 0);
    auto describeNode = [&] { return onnx::describeLocation(dependency->loc); };
    require(!isDistributed(module),
            "--distributed cannot partition the batch across ranks, since {} mixes its rows",
            describeNode());
    if (is_contained({"LSTM", "GRU", "RNN"}, onnx::getOpType(dependency->loc)) &&
        tryRebatch(module, originalBatch))
      fail(
          "{} recurs along the batch axis. If the model is time-major, as PyTorch's recurrent "
          "layers are by default, pass --batch-axis INPUT=1",
          describeNode());
    if (resizes) {
      emitWarning(dependency->loc)
          << "this node ties the graph to the file's batch size, so the batch stays "
          << originalBatch << " instead of " << requestedSize;
      dependency = tryRebatch(module, originalBatch);
      if (!dependency) return;
    }
    setBatchSize(module, originalBatch, StringAttr::get(&getContext(), describeNode()));
    for (GlobalOp global : module.getOps<GlobalOp>()) {
      if (global.getRole() != Role::Output) continue;
      if (countElements(getShape(global)) == 1) repeatForEachRow(global);
      require(getShape(global).take_front() == IntArrayRef(originalBatch),
              "the output \"{0}\" has shape {1}, and its batch axis is unknown since {2} mixes the "
              "rows; pass --batch-axis {0}=K",
              getDisplayName(global).str(), getShape(global), describeNode());
    }
  }

  /// For an output that reduces the whole batch, such as a loss.
  void repeatForEachRow(GlobalOp output) {
    reshapeGlobal(output, concatDims(originalBatch, getShape(output)));
    for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
      WriteOp write = findWrite(program.front(), output.getSymName());
      OpBuilder ops(write);
      Builder builder(ops, write.getLoc());
      write.getValueMutable().assign(
          broadcast(builder.wrap(write.getValue()), getShape(output), 0));
    }
  }

  static void setBatchSize(ModuleOp module, int64_t rows, StringAttr crossBatchNode = {}) {
    setTypedAttr<BatchAttr>(module, rows, /*isFixed=*/false, crossBatchNode);
  }

  /// Rewrites every program for `rows`, or changes nothing.
  std::optional<CrossBatchDependency> tryRebatch(ModuleOp module, int64_t rows) {
    OwningOpRef<ModuleOp> copy = module.clone();
    for (GlobalOp global : copy->getOps<GlobalOp>()) {
      ShapeRef shape = getShape(global);
      if (global.getRole() == Role::Input) reshapeGlobal(global, replaceDim(shape, 0, rows));
      if (global.getRole() != Role::Output || countElements(shape) > 0) continue;
      // No program writes an empty output, so its batch axis cannot be tracked.
      if (keepsShapes) return CrossBatchDependency{global.getLoc()};
      reshapeGlobal(global, {rows, 0});
    }
    try {
      for (func::FuncOp program : copy->getOps<func::FuncOp>()) rewriteProgram(program, rows);
    } catch (const CrossBatchDependency& dependency) {
      return dependency;
    }
    eraseDeadOps(*copy);
    module.getBodyRegion().takeBody(copy->getBodyRegion());
    setBatchSize(module, rows);
    return {};
  }

  static void reshapeGlobal(GlobalOp global, ShapeRef shape) {
    global.setType(global.getType().clone(shape));
  }

  void rewriteProgram(func::FuncOp program, int64_t rows) {
    auto module = program->getParentOfType<ModuleOp>();
    SymbolTable symbols(module);
    auto oldOps = to_vector(make_pointer_range(program.front().without_terminator()));
    auto ops = OpBuilder::atBlockTerminator(&program.front());
    Builder builder(ops, program.getLoc());
    std::unique_ptr<BatchRewriter> rewriter =
        originalBatch == 1 ? createVmapRewriter(builder, module, rows)
                           : createRebatcher(builder, module, originalBatch, rows, isFixed);
    for (Operation* op : oldOps) {
      builder.loc = op->getLoc();
      auto symbol = op->getAttrOfType<FlatSymbolRefAttr>("global");
      auto global = symbol ? symbols.lookup<GlobalOp>(symbol.getAttr()) : GlobalOp();
      if (auto write = dyn_cast<WriteOp>(op)) {
        builder.write(global, getWrittenValue(*rewriter, write, global, rows));
        write.erase();
      } else if (global && global.getRole() == Role::Input) {
        rewriter->addInput(op->getResult(0), builder.read(global));
      } else {
        rewriter->rewrite(op);
        if (isa<RandomOp>(op) && rewriter->isBatched(op->getResult(0)) && isDistributed(module))
          rewriter->getRewritten(op->getResult(0)).getDefiningOp<RandomOp>().setPerRow(true);
      }
    }
  }

  Tensor getWrittenValue(BatchRewriter& rewriter, WriteOp write, GlobalOp global,
                         int64_t rows) const {
    Tensor value = rewriter.getRewritten(write.getValue());
    bool isBatched = rewriter.isBatched(write.getValue());
    if (global.getRole() != Role::Output) {
      if (isBatched) throw CrossBatchDependency{write.getLoc()};
      return value;
    }
    Tensor output = isBatched ? rewriter.getBatchFirst(write.getValue())
                              : broadcast(value, concatDims(rows, value.shape()), 0);
    if (keepsShapes && (output.value() != value.value() || value.shape() != getShape(global)))
      throw CrossBatchDependency{write.getLoc()};
    reshapeGlobal(global, output.shape());
    return output;
  }

  int64_t originalBatch = 0;
  bool isFixed = false;
  /// For inference at the file's own size, every tensor stays as the file declares it.
  bool keepsShapes = false;
};

}  // namespace
}  // namespace onnxc
