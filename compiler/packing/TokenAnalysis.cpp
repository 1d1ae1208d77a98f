// Axes flow forwards from the inputs, and demands backwards from the results. An op that mixes
// tokens in any way but attention demands all of them, so the model then runs as it is written.
#include "compiler/packing/TokenAnalysis.h"

#include "dialects/layer/Module.h"

namespace onnxc::layer {
namespace {

using SubAxisMap = std::optional<SubAxis> (*)(OpOperand&, SubAxis, int64_t);

/// The rows' and the positions' sub-axes on the other side of `use`. A single row has no axis of
/// its own, since reshapes drop axes of size 1.
std::pair<std::optional<SubAxis>, std::optional<SubAxis>> mapAxes(SubAxisMap map, OpOperand& use,
                                                                  TokenAxes axes, TokenGrid grid) {
  std::optional<SubAxis> position = map(use, axes.position, grid.length);
  if (grid.rowCount > 1) return {map(use, axes.row, grid.rowCount), position};
  return {position ? std::optional(SubAxis{0}) : std::nullopt, position};
}

}  // namespace

TokenAnalysis::TokenAnalysis(func::FuncOp program, TokenGrid grid) : grid(grid), program(program) {
  SymbolTable globals(program->getParentOp());
  DenseMap<Operation*, Attention> byMatmul;
  for (Attention attention : findAttentions(program.front()))
    if (attention.scores) byMatmul[attention.scores] = byMatmul[attention.output] = attention;
  for (Operation& op : program.front()) {
    if (op.getNumResults() == 0 || isa<ExtentOp>(op)) continue;
    addOp(&op, globals);
    auto found = byMatmul.find(&op);
    if (found == byMatmul.end()) continue;
    axes.erase(op.getResult(0));
    if (&op == found->second.output) addAttention(found->second);
  }
}

void TokenAnalysis::addOp(Operation* op, const SymbolTable& globals) {
  Value result = op->getResult(0);
  bool isActivation = any_of(op->getOperands(), [&](Value x) { return !isMask(x); }) ||
                      isa<MatMulOp, ConvOp, RandomOp, CustomOp, BatchSumOp>(op);
  if (any_of(op->getOperands(), [&](Value x) { return data.contains(x); })) data.insert(result);
  if (auto gather = dyn_cast<GatherOp>(op))  // A frozen embedding table.
    isActivation |= getElementType(op->getResult(0)) == Element::F32 &&
                    !axes.contains(gather.getInput()) && axes.contains(gather.getIndices());
  if (auto read = dyn_cast<ReadOp>(op)) {
    Role role = globals.lookup<GlobalOp>(read.getGlobal()).getRole();
    // The gradient of an input is not zero where the input is.
    bool mayHaveGradient = role == Role::Input && getElementType(result) == Element::F32 &&
                           hasProgramKind(program, ProgramKind::Gradients);
    isActivation = role == Role::Parameter || mayHaveGradient;
    if (is_contained({Role::Input, Role::Target}, role) || read.getGlobal() == "length")
      data.insert(result);
    if (data.contains(result) &&
        getShape(result).take_front(2) == ShapeRef{grid.rowCount, grid.length})
      axes[result] = {{0}, {1}};
  } else if (std::optional<TokenAxes> inferred = inferAxes(op)) {
    axes[result] = *inferred;
  }
  if (isActivation) activations.insert(result);
}

void TokenAnalysis::addAttention(const Attention& attention) {
  auto [scores, softmax, weights, output] = attention;
  // The rows must be among the batch axes, at the same sub-axis in every tensor.
  auto hasTokensAlong = [&](Value operand, int64_t fromEnd) {
    std::optional<TokenAxes> found = findAxes(operand);
    ShapeRef shape = getShape(operand);
    int64_t axis = std::ssize(shape) - fromEnd;
    return found && found->position == SubAxis{axis} && shape[axis] == grid.length &&
           (grid.rowCount == 1 || found->row.axis + 2 < std::ssize(shape));
  };
  bool hasQueries = hasTokensAlong(scores.getLhs(), 2);
  bool hasKeys = hasTokensAlong(scores.getRhs(), 1) && hasTokensAlong(output.getRhs(), 2);
  if (hasQueries != axes.contains(scores.getLhs()) || !(hasQueries || hasKeys) ||
      hasKeys != (axes.contains(scores.getRhs()) || axes.contains(output.getRhs())))
    return;
  Value source = hasQueries ? scores.getLhs() : scores.getRhs();
  auto findRows = [&](Value other) -> std::optional<SubAxis> {
    if (grid.rowCount == 1) return SubAxis{0};
    return getReshapedSubAxis(axes[source].row, grid.rowCount, getShape(source).drop_back(2),
                              getShape(other).drop_back(2));
  };
  std::optional<SubAxis> scoreRows = findRows(softmax), outputRows = findRows(output);
  if (!scoreRows || !outputRows ||
      (hasKeys &&
       (axes[scores.getRhs()].row != axes[source].row || axes[output.getRhs()].row != outputRows)))
    return;
  attentions[output] = {attention, *scoreRows, hasKeys};
  if (hasQueries) axes[output] = {*outputRows, {std::ssize(getShape(output)) - 2}};
}

std::optional<TokenAxes> TokenAnalysis::findAxes(Value value) const {
  auto found = axes.find(value);
  return found == axes.end() ? std::nullopt : std::optional(found->second);
}

std::optional<TokenAxes> TokenAnalysis::inferAxes(Operation* op) const {
  std::optional<TokenAxes> result;
  for (OpOperand& operand : op->getOpOperands()) {
    std::optional<TokenAxes> source = findAxes(operand.get());
    if (!source) continue;
    auto [row, position] = mapAxes(getResultSubAxis, operand, *source, grid);
    if (!row || !position || row->axis < 0 || position->axis < 0 ||
        (result && *result != TokenAxes{*row, *position}))
      return std::nullopt;
    result = {*row, *position};
  }
  return result && findOperandAxes(op, *result) ? result : std::nullopt;
}

std::optional<SmallVector<std::optional<TokenAxes>>> TokenAnalysis::findOperandAxes(
    Operation* op, TokenAxes result) const {
  if (variesAlong(op, result.position.axis) ||
      (grid.rowCount > 1 && variesAlong(op, result.row.axis)))
    return std::nullopt;
  SmallVector<std::optional<TokenAxes>> all;
  for (OpOperand& operand : op->getOpOperands()) {
    auto [row, position] = mapAxes(getOperandSubAxis, operand, result, grid);
    if (row.has_value() != position.has_value() || (!row && isa<ReshapeOp>(op)))
      return std::nullopt;
    all.push_back(row && position ? std::optional(TokenAxes{*row, *position}) : std::nullopt);
  }
  return all;
}

bool TokenAnalysis::isMaskedRead(OpOperand& use) const {
  Operation* op = use.getOwner();
  std::optional<TokenAxes> source = findAxes(use.get());
  if (!source || isMask(use.get())) return false;
  return TypeSwitch<Operation*, bool>(op)
      .Case([&](MapOp map) {
        if (map.getKind() == Map::Select) return isDataMask(map.getInputs()[0]);
        return is_contained({Map::Mul, Map::And}, map.getKind()) &&
               isDataMask(map.getInputs()[1 - use.getOperandNumber()]);
      })
      .Case([&](SliceOp) {
        int64_t axis = source->position.axis;
        return getShape(op->getResult(0))[axis] < getShape(use.get())[axis];
      })
      .Case([&](GatherOp gather) {
        return gather.getAxis() == source->position.axis && isMask(gather.getIndices());
      })
      .Default(false);
}

void TokenAnalysis::propagateDemands(Demand read, Demand attended) {
  demands.clear();
  maskedReads.clear();
  DenseMap<OpOperand*, Demand> attentionUses;
  for (Operation& op : llvm::reverse(program.front())) {
    if (isa<ExtentOp>(op)) continue;
    Value result = op.getNumResults() ? op.getResult(0) : Value();
    Demand own = axes.contains(result) && !isMask(result) ? getDemand(result) : Demand::All;
    if (result) demands[result] = own;
    if (auto* found = attentions.find(result); found != attentions.end()) {
      auto [scores, softmax, weights, output] = found->second.ops;
      attentionUses[&output.getLhsMutable()] = Demand::All;
      attentionUses[&scores.getLhsMutable()] = std::max(own, attended);
      attentionUses[&scores.getRhsMutable()] = attentionUses[&output.getRhsMutable()] =
          found->second.hasKeys ? attended : Demand::All;
    }
    for (OpOperand& use : op.getOpOperands()) {
      Demand demand = attentionUses.lookup_or(&use, own);
      if (demand == Demand::All && isMaskedRead(use)) {
        maskedReads.push_back(&use);
        demand = read;
      }
      demands[use.get()] = std::max(getDemand(use.get()), demand);
    }
  }
  llvm::erase_if(maskedReads, [&](OpOperand* use) { return getDemand(use->get()) == Demand::All; });
}

}  // namespace onnxc::layer
