// `layer-add-error-checks`: makes each program compute an error code, and keeps an error or a
// non-finite update from changing the state.
#include "compiler/Passes.h"
#include "compiler/training/GlobalTable.h"
#include "dialects/layer/Math.h"
#include "dialects/onnx/Onnx.h"
#include "runtime/abi/Abi.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERADDERRORCHECKS
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

Tensor countTrue(Tensor flags) { return sum(toFloat(flags)); }

struct AddErrorChecksPass : impl::LayerAddErrorChecksBase<AddErrorChecksPass> {
  using LayerAddErrorChecksBase::LayerAddErrorChecksBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    eraseDeadOps(module);
    for (func::FuncOp program : module.getOps<func::FuncOp>()) addChecks(program);
    auto toAttr = [&](StringRef text) { return StringAttr::get(&getContext(), text); };
    setTypedAttr<ErrorMessagesAttr>(module, map_to_vector(messages, toAttr));
  }

  void addChecks(func::FuncOp program) {
    ModuleOp module = getOperation();
    WriteOp loss = findWrite(program.front(), "loss");
    auto ops = OpBuilder::atBlockTerminator(&program.front());
    using enum ProgramKind;
    bool checksNodes = checkNodes && hasProgramKind(program, Step);
    if (loss && !checksNodes) ops.setInsertionPointAfter(loss);
    if (hasProgramKind(program, Backward)) ops.setInsertionPointToStart(&program.front());
    Builder builder(ops, NameLoc::get(ops.getStringAttr(loss ? "loss" : "checks")));

    // A later select takes priority, so the earliest error is reported.
    Tensor errorCode = builder.integer(0);
    if (checksNodes)
      errorCode = findFirstNonFiniteNode(builder, program.front());
    else if (loss)
      errorCode = select(abs(builder.wrap(loss.getValue())) < infinity, errorCode,
                         getErrorCode(hasProgramKind(program, Forward)  ? "an output is NaN"
                                      : hasProgramKind(program, Update) ? "a gradient is not finite"
                                                                        : abi::nonFiniteLossError));
    auto checks = to_vector(program.getOps<CheckOp>());
    for (CheckOp check : llvm::reverse(checks)) {
      if (delegateToLoader(check) && !checkData) continue;
      Tensor indices = builder.wrap(check.getIndices());
      int64_t limit = check.getLimit();
      std::string message = fmt::format("{}: an index is outside [{}, {}]",
                                        onnx::describeLocation(check.getLoc()), -limit, limit - 1);
      errorCode = select(countTrue((indices < -limit) | (indices >= limit)) > 0,
                         getErrorCode(message), errorCode);
    }
    if (checkData && !hasProgramKind(program, {Predict, PredictRow}))
      errorCode = checkInputData(builder, program, errorCode);
    bool changesState = hasProgramKind(program, {Step, Forward, Backward, Update});
    if (!changesState) return builder.write(getRuntimeScalar(module, "fault"), errorCode);

    // Stored separately from the error code, which one update may overwrite while others run.
    Tensor isOk = materialize(equal(errorCode, 0));
    const char* message = findWrite(program.front(), "step") ? abi::nonFiniteUpdateError
                                                             : "a running statistic is not finite";
    Tensor updateErrorCode =
        materialize(select(isOk, builder.integer(getErrorCode(message)), errorCode));
    Tensor limit = materialize(select(isOk, infinity, 0));
    builder.write(getRuntimeScalar(module, "fault"), errorCode);
    protectState(program, &*std::prev(ops.getInsertionPoint()), isOk, limit, updateErrorCode);
  }

  /// Repeats the runtime's checks of inputs and targets, for data that the host cannot read.
  Tensor checkInputData(Builder& builder, func::FuncOp program, Tensor errorCode) {
    GlobalTable globals(getOperation());
    llvm::SetVector<GlobalOp> arrays;
    for (ReadOp read : program.getOps<ReadOp>())
      if (is_contained({Role::Input, Role::Target}, globals.getAccessed(read).getRole()))
        arrays.insert(globals.getAccessed(read));
    for (GlobalOp array : arrays) {
      Domain domain = array.getDomain();
      Tensor x = builder.read(array);
      if (!x.isFloat() && domain != Domain::Labels) continue;
      Tensor isValid = x.isFloat() ? abs(x) < infinity : x < array.getIndexLimit().value_or(0);
      if (domain != Domain::Any) isValid = isValid & (x >= 0);
      if (domain == Domain::Probabilities) isValid = isValid & (x <= 1);
      if (domain == Domain::Labels) isValid = isValid | equal(x, abi::ignoredLabel);
      std::string message = fmt::format("a value of \"{}\" is out of range or not finite",
                                        getDisplayName(array).str());
      errorCode = select(countTrue(logicalNot(isValid)) > 0, getErrorCode(message), errorCode);
    }
    return errorCode;
  }

  /// If the step would write a non-finite value: the code of the first node that outputs NaN or +∞.
  /// Masks contain -∞ by design.
  Tensor findFirstNonFiniteNode(Builder& builder, Block& step) {
    SmallVector<Operation*> ops = to_vector(make_pointer_range(step));
    DenseSet<Operation*> results;
    for (Operation* op : ops)
      if (op->getNumOperands() > 0 && op->getNumResults() == 1 && !isa<BroadcastOp>(op) &&
          getElementType(op->getResult(0)) == Element::F32 && isNodeOutput(op))
        results.insert(op);
    Tensor nonFiniteCount = builder.full(0);
    Tensor first = builder.integer(getErrorCode(abi::nonFiniteLossError));
    for (Operation* op : llvm::reverse(ops)) {
      if (auto write = dyn_cast<WriteOp>(op))
        if (Tensor value = builder.wrap(write.getValue()); value.isFloat())
          nonFiniteCount = nonFiniteCount + countTrue(logicalNot(abs(value) < infinity));
      if (!results.contains(op)) continue;
      Tensor value = builder.wrap(op->getResult(0));
      std::string message =
          "the first NaN or infinity came from " + onnx::describeLocation(op->getLoc());
      first = select(countTrue(logicalNot(value < infinity)) > 0, getErrorCode(message), first);
    }
    return select(nonFiniteCount > 0, first, 0);
  }

  /// Only a node's outputs are checked: inside it, the unselected operand of a select may be NaN.
  static bool isNodeOutput(Operation* op) {
    return any_of(op->getUsers(), [&](Operation* user) {
      if (isa<WriteOp>(user)) return true;
      if (isa<BroadcastOp>(user) && user->getLoc() == op->getLoc()) return isNodeOutput(user);
      return user->getLoc() != op->getLoc() &&
             isBackwardLocation(user->getLoc()) == isBackwardLocation(op->getLoc());
    });
  }

  static bool isState(GlobalOp global) {
    StringRef symbol = global.getSymName();
    if (global.getRole() != Role::Runtime) return global.getRole() != Role::Output;
    return symbol != "loss" && symbol != "loss_weight" && !symbol.starts_with(savedPrefix);
  }

  /// Makes each write keep the old value unless `isOk`, which is known after `lastCheck`.
  /// `limit` is ∞ if `isOk` and else 0, so that one comparison tests both that and finiteness.
  void protectState(func::FuncOp step, Operation* lastCheck, Value isOk, Value limit,
                    Value updateErrorCode) {
    GlobalTable globals(getOperation());
    // A weight and its optimizer state change together, element by element.
    llvm::MapVector<GlobalOp, SmallVector<WriteOp>> groups;
    DenseSet<Operation*> earlyWrites;
    for (WriteOp write : step.getOps<WriteOp>()) {
      GlobalOp global = globals.getAccessed(write);
      if (!isState(global) || global.getSymName() == "fault") continue;
      bool hasWeight = global.getRole() == Role::OptimizerState && global.getLike();
      groups[hasWeight ? globals.getLikeTarget(global) : global].push_back(write);
      if (write->isBeforeInBlock(lastCheck)) earlyWrites.insert(write);
    }
    for (auto& [weight, writes] : groups) {
      if (earlyWrites.contains(writes.back())) writes.back()->moveAfter(lastCheck);
      for (WriteOp write : llvm::drop_end(writes)) write->moveBefore(writes.back());
      OpBuilder ops(writes.front());
      Builder builder(ops, writes.back().getLoc());
      Tensor total = sumNewValues(builder, weight, writes);
      Tensor isAccepted = total ? abs(total) < builder.wrap(limit) : builder.wrap(isOk);
      for (WriteOp write : writes)
        write.getValueMutable().assign(select(isAccepted, builder.wrap(write.getValue()),
                                              builder.read(globals.getAccessed(write))));
      if (!total) continue;
      ops.setInsertionPointAfter(writes.back());
      Value isRejected = logicalNot(isAccepted);
      ops.create<WriteOp>(builder.loc, "fault", updateErrorCode, isRejected);
    }
  }

  /// Finite where the new values of a weight and of its optimizer state all are; null for other
  /// state. Nothing is stored or reduced for this, so the update stays in its kernel's epilogue.
  static Tensor sumNewValues(Builder& builder, GlobalOp weight, ArrayRef<WriteOp> writes) {
    if (!isTrainedWeight(weight)) return {};
    Tensor total;
    for (WriteOp write : writes)
      if (!write.removeFiniteWithStateAttr())
        total = total ? total + builder.wrap(write.getValue()) : builder.wrap(write.getValue());
    return total;
  }

  /// The data loader checks indices that are an input, since it can name the file and the row.
  bool delegateToLoader(CheckOp check) {
    Operation* source = check.getIndices().getDefiningOp();
    while (isa<ReshapeOp, TransposeOp, BroadcastOp, ReverseOp>(source))
      source = source->getOperand(0).getDefiningOp();
    auto read = dyn_cast<ReadOp>(source);
    auto input = read ? getOperation().lookupSymbol<GlobalOp>(read.getGlobal()) : GlobalOp();
    if (!input || (input.getRole() != Role::Input && input.getRole() != Role::Target)) return false;
    if (check.getLimit() < input.getIndexLimit().value_or(INT64_MAX)) {
      input.setIndexLimit(check.getLimit());
      auto node = dyn_cast<NameLoc>(check.getLoc());
      input.setIndexUser(node ? node.getName().strref() : "");
    }
    return true;
  }

  int64_t getErrorCode(const std::string& message) {
    if (!is_contained(messages, message)) messages.push_back(message);
    return 1 + (llvm::find(messages, message) - messages.begin());
  }

  std::vector<std::string> messages;
};

}  // namespace
}  // namespace onnxc
