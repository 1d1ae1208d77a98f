// `layer-split-external-loss`: splits `@gradients.external` into `@forward`, `@backward` and
// `@update`, so that the host can compute the loss between them.
//
// The forward values that the backward pass needs are saved in globals that no other program uses.
#include "compiler/Passes.h"
#include "compiler/training/GlobalTable.h"
#include "dialects/layer/Math.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERSPLITEXTERNALLOSS
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

class ProgramSplitter {
 public:
  explicit ProgramSplitter(func::FuncOp program)
      : module(program->getParentOfType<ModuleOp>()),
        globals(module),
        backward(program.front()),
        forward(addProgram(module, ProgramKind::Forward).front()) {
    setProgramKind(program, ProgramKind::Backward);
    program->moveAfter(forward.getParentOp());  // A buffer's first user chooses its layout.
  }

  void run() {
    auto seed = find_if(backward, [&](Operation& op) {
      return isa<ReadOp>(op) && globals.getAccessed(&op).getRole() == Role::Target;
    });
    forward.getOperations().splice(forward.begin(), backward.getOperations(), backward.begin(),
                                   seed);
    findWrite(backward, "loss").erase();
    eraseDeadOps(backward.getParentOp());
    for (Operation& op : backward) {
      OpBuilder ops(&op);
      for (OpOperand& operand : op.getOpOperands()) operand.set(getSavedValue(ops, operand.get()));
    }
    finishForward();
    addUpdateProgram();
  }

 private:
  bool isFreeToRecompute(Operation* op) {
    if (auto read = dyn_cast<ReadOp>(op))
      return globals.getAccessed(op).getRole() != Role::Input &&
             !findWrite(forward, read.getGlobal());
    return isa<ConstantOp, IotaOp, ReshapeOp, TransposeOp, BroadcastOp, ReverseOp, SliceOp,
               UnfoldOp>(op);
  }

  Value getSavedValue(OpBuilder& ops, Value value) {
    Operation* op = value.getDefiningOp();
    if (op->getBlock() != &forward) return value;
    if (isa<DetachOp, CheckOp>(op)) return getSavedValue(ops, op->getOperand(0));
    if (savedValues.contains(value)) return savedValues.lookup(value);
    if (isFreeToRecompute(op)) {
      for (Value operand : op->getOperands()) savedValues.map(operand, getSavedValue(ops, operand));
      return ops.clone(*op, savedValues)->getResult(0);
    }
    std::string name = fmt::format("{}.{}", savedPrefix.str(), savedCount++);
    GlobalOp global =
        globals.declare(name, name, Role::Runtime, getShape(value), getElementType(value));
    OpBuilder(op->getNextNode()).create<WriteOp>(op->getLoc(), name, value);
    savedValues.map(value, ops.create<ReadOp>(op->getLoc(), global.getType(), name));
    return savedValues.lookup(value);
  }

  /// The error checks test a loss, so each program gets one that is finite unless a value is NaN.
  void finishForward() {
    Appender end(forward, "checks");
    Builder& builder = end.builder;
    Tensor nanSum = builder.full(0);
    for (WriteOp write : globals.getWrites(forward, Role::Output))
      if (Tensor y = builder.wrap(write.getValue()); y.isFloat())
        nanSum = nanSum + sum(select(isNaN(y), y, 0));
    builder.write(globals.getRuntimeScalar("part"),
                  builder.read(globals.getRuntimeScalar("part")) + 1);
    builder.write(globals.getRuntimeScalar("loss"), nanSum);
  }

  void addUpdateProgram() {
    Appender update(addProgram(module, ProgramKind::Update).front(), getUpdateLocation(module)),
        accumulation(backward, "accumulate");
    SmallVector<std::pair<GlobalOp, Tensor>> gradients;
    Tensor magnitude = update.builder.full(0);
    for (WriteOp write : globals.getWrites(backward, Role::Gradient)) {
      GlobalOp gradient = globals.getAccessed(write);
      if (globals.getLikeTarget(gradient).getRole() == Role::Input) continue;
      accumulation.ops.setInsertionPoint(write);
      write.getValueMutable().assign(accumulation.builder.read(gradient) +
                                     accumulation.builder.wrap(write.getValue()));
      gradients.emplace_back(gradient, update.builder.read(gradient));
      magnitude = magnitude + sum(abs(gradients.back().second));
    }
    update.builder.write(globals.getRuntimeScalar("part"), update.builder.integer(0));
    update.builder.write(globals.getRuntimeScalar("loss"), magnitude);
    for (auto [global, value] : gradients) update.builder.write(global, value);
  }

  ModuleOp module;
  GlobalTable globals;
  Block &backward, &forward;
  IRMapping savedValues;
  int64_t savedCount = 0;
};

struct SplitExternalLossPass : impl::LayerSplitExternalLossBase<SplitExternalLossPass> {
  void runOnOperation() override {
    if (auto program = findProgram(getOperation(), ProgramKind::Gradients, "external"))
      ProgramSplitter(program).run();
  }
};

}  // namespace
}  // namespace onnxc
