// `layer-pack-sequences`: runs position-wise ops on the live tokens alone, moved to the front of
// one long sequence. Attention keeps its padded shape, masks and positions, and ends at each row's
// last live token. The pass precedes differentiation, so the backward pass is packed too.
#include <map>

#include "compiler/Passes.h"
#include "compiler/batching/BatchUtils.h"
#include "compiler/packing/AttentionMask.h"
#include "compiler/transforms/Slicer.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERPACKSEQUENCES
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

/// Moves the ops that `values` depend on to the start of the block. A nest can be bounded only by
/// counts that are computed before it.
void hoistToFront(Block& block, ArrayRef<Value> values) {
  DenseSet<Value> needed(llvm::from_range, values);
  for (Operation* op : to_vector(make_pointer_range(llvm::reverse(block)))) {
    if (op->getNumResults() == 0 || !needed.contains(op->getResult(0))) continue;
    needed.insert_range(op->getOperands());
    op->moveBefore(&block, block.begin());
  }
}

/// States that an output is not read beyond the length of the data.
void maskOutputs(func::FuncOp program) {
  auto module = program->getParentOfType<ModuleOp>();
  for (WriteOp write : program.getOps<WriteOp>()) {
    auto global = module.lookupSymbol<GlobalOp>(write.getGlobal());
    int64_t axis = global.getLengthAxis();
    if (global.getRole() != Role::Output || axis == 0) continue;
    OpBuilder ops(write);
    Builder builder(ops, write.getLoc());
    Tensor output = builder.wrap(write.getValue());
    Tensor isRead = prefixMask(builder.read(getRuntimeScalar(module, "length")), output.dim(axis));
    write.getValueMutable().assign(select(broadcastInDim(isRead, output.shape(), axis), output, 0));
  }
}

class SequencePacker {
 public:
  SequencePacker(func::FuncOp program, TokenGrid grid)
      : program(program),
        analysis(program, grid),
        ops(OpBuilder::atBlockTerminator(&program.front())),
        builder(ops, NameLoc::get(ops.getStringAttr("pack"))) {}

  void run(int64_t minTailWeights) {
    chooseDemands(minTailWeights);
    auto packedOps = filter_to_vector(make_pointer_range(program.front()), [&](Operation* op) {
      return op->getNumResults() > 0 && isPacked(op->getResult(0));
    });
    // Finding the live tokens takes a few passes over each query's row of the mask.
    constexpr int64_t minWeightsPerKey = 8;
    if (countWeights({Demand::Read, Demand::Attended}) < minWeightsPerKey * analysis.grid.length)
      return;
    createPackings(packedOps);

    // Each op is replaced where it stands, so values live no longer than they did.
    for (Operation* op : to_vector(make_pointer_range(program.front()))) {
      ops.setInsertionPoint(op);
      Value result = op->getNumResults() ? op->getResult(0) : Value();
      if (auto* found = analysis.attentions.find(result); found != analysis.attentions.end())
        unpackAttention(found->second);
      for (OpOperand& use : op->getOpOperands())
        if (is_contained(analysis.maskedReads, &use)) unpackUse(use, &TokenPacking::unpackOutput);
      ops.setInsertionPointAfter(op);
      if (isPacked(result)) getPacked(result, getAxes(result), analysis.getDemand(result));
    }
    eraseDeadOps(program);
  }

 private:
  bool isPacked(Value value) const {
    return is_contained({Demand::Read, Demand::Attended}, analysis.getDemand(value));
  }
  TokenAxes getAxes(Value value) const { return analysis.findAxes(value).value(); }

  /// Packing costs a copy at each attention, so it needs a mask that can leave padding out.
  void chooseDemands(int64_t minTailWeights) {
    bool hasPadding =
        any_of(make_second_range(analysis.attentions),
               [&](const TokenAttention& each) { return hasDataMask(analysis, each.ops); });
    Demand attended = hasPadding ? Demand::Attended : Demand::All;
    analysis.propagateDemands(Demand::Read, attended);
    if (countWeights(Demand::Read) < minTailWeights) analysis.propagateDemands(attended, attended);
  }

  /// The multiplications for each token in the position-wise matmuls with these demands.
  int64_t countWeights(ArrayRef<Demand> demands) {
    int64_t count = 0;
    for (MatMulOp op : program.getOps<MatMulOp>())
      if (is_contained(demands, analysis.getDemand(op)) && !analysis.attentions.contains(op))
        count += countElements(getShape(op.getRhs()));
    return count;
  }

  /// [rows, positions], true where `use` reads a token.
  Tensor findReadTokens(OpOperand& use) {
    Operation* op = use.getOwner();
    TokenAxes axes = getAxes(use.get());
    ShapeRef shape = getShape(use.get());
    Tensor isRead;
    if (auto map = dyn_cast<MapOp>(op)) {
      unsigned number = use.getOperandNumber();
      isRead = convert(builder.wrap(op->getOperand(map.getKind() == Map::Select ? 0 : 1 - number)),
                       Element::Bool);
      if (number == 2) isRead = logicalNot(isRead);
    } else {
      int64_t axis = axes.position.axis;
      auto slice = dyn_cast<SliceOp>(op);
      Tensor indices =
          slice ? builder.iota(getShape(slice)[axis], 0, Element::I64) * slice.getSteps()[axis] +
                      slice.getStarts()[axis]
                : builder.wrap(op->getOperand(1));
      Tensor marks = scatter(Combiner::Replace, builder.full(0, shape[axis]), indices,
                             builder.full(1, indices.shape()), 0);
      isRead = broadcastInDim(marks > 0, shape, axis);
    }
    Axes others = makeRange(0, isRead.rank());
    llvm::erase_if(
        others, [&](int64_t axis) { return axis == axes.position.axis || axis == axes.row.axis; });
    Shape keptShape(shape);
    for (int64_t axis : others) keptShape[axis] = 1;
    isRead = analysis.grid.moveTokensFirst(reshape(reduceAny(isRead, others), keptShape), axes);
    return reduceAny(isRead, makeRange(2, isRead.rank()));
  }

  void createPackings(ArrayRef<Operation*> packedOps) {
    auto [rowCount, length] = analysis.grid;
    auto module = program->getParentOfType<ModuleOp>();
    Tensor isValid = isValidRow(builder, module, rowCount, rowCount);
    Tensor isRead = builder.full(0, {rowCount, length}, Element::Bool);
    for (OpOperand* use : analysis.maskedReads) isRead = isRead | findReadTokens(*use);

    SmallVector<Value> indexTensors;
    for (Operation* op : packedOps) {
      Demand demand = analysis.getDemand(op->getResult(0));
      if (packings.contains(demand)) continue;
      TokenPacking packing(demand == Demand::Read ? isRead : addAttendedTokens(analysis, isRead),
                           isValid);
      append_range(indexTensors, packing.getIndexTensors());
      packings.emplace(demand, packing);
    }
    hoistToFront(program.front(), indexTensors);
  }

  using Unpacker = Tensor (TokenPacking::*)(Tensor, TokenAxes) const;

  Tensor unpackValue(Value value, Unpacker unpack) {
    Demand demand = analysis.getDemand(value);
    Tensor packed = getPacked(value, getAxes(value), demand);
    return (packings.at(demand).*unpack)(packed, getAxes(value));
  }

  void unpackUse(OpOperand& use, Unpacker unpack) {
    if (!isPacked(use.get())) return;
    ops.setInsertionPoint(use.getOwner());
    builder.loc = use.getOwner()->getLoc();
    use.set(unpackValue(use.get(), unpack));
  }

  void unpackAttention(const TokenAttention& attention) {
    auto [scores, softmax, weights, output] = attention.ops;
    bool packsKeys = isPacked(scores.getRhs()) || isPacked(output.getRhs());
    for (OpOperand* use :
         {&scores.getLhsMutable(), &scores.getRhsMutable(), &output.getRhsMutable()})
      unpackUse(*use, &TokenPacking::unpack);
    if (!packsKeys) return;

    SubAxis rows = attention.scoreRows;
    ops.setInsertionPoint(softmax);
    builder.loc = softmax.getLoc();
    Tensor x = builder.wrap(softmax.getInput());
    Shape split = splitSubAxis(x.shape(), rows, analysis.grid.rowCount);
    Tensor mask = broadcastInDim(packings.at(Demand::Attended).getLengthMask(), split,
                                 {rows.axis + 1, std::ssize(split) - 1});
    softmax.getInputMutable().assign(select(reshape(mask, x.shape()), x, -infinity));
  }

  /// `value` at the tokens of one packing.
  Tensor getPacked(Value value, TokenAxes axes, Demand demand) {
    Tensor& cached = packedValues[{value.getDefiningOp(), axes, demand}];
    return cached ? cached : cached = buildPacked(value, axes, demand);
  }

  Tensor buildPacked(Value value, TokenAxes axes, Demand demand) {
    Operation* op = value.getDefiningOp();
    Tensor x = builder.wrap(value);
    Shape shape = analysis.grid.getPackedShape(x.shape(), axes);
    if (auto constant = dyn_cast<ConstantOp>(op); constant && constant.getValue().isSplat())
      return builder.constant(cast<DenseElementsAttr>(constant.getValue())
                                  .resizeSplat(constant.getType().clone(shape)));
    builder.loc = op->getLoc();
    const TokenPacking& packing = packings.at(demand);
    bool hasTokens = analysis.findAxes(value).has_value();
    if (isPacked(value) && analysis.getDemand(value) != demand)
      return packing.pack(unpackValue(value, &TokenPacking::unpack), axes, true);

    // What runs on the padded batch anyway is gathered, and so are ids and labels. The rest, such
    // as a bias or a one-hot encoding, is rebuilt.
    bool isGathered = !isPacked(value) && !isa<BroadcastOp>(op) &&
                      (x.size() == analysis.grid.rowCount * analysis.grid.length ||
                       (hasTokens && !analysis.isMask(value)) || isa<CheckOp>(op));
    auto operandAxes = analysis.findOperandAxes(op, axes);
    if (isGathered || !operandAxes || analysis.attentions.contains(value))
      return packing.pack(x, axes, hasTokens && !analysis.isMask(value));
    SmallVector<Tensor> operands;
    for (auto [operand, source] : zip(op->getOperands(), *operandAxes))
      operands.push_back(source ? getPacked(operand, *source, demand) : builder.wrap(operand));
    builder.loc = op->getLoc();
    return builder.clone(op, operands, shape);
  }

  func::FuncOp program;
  TokenAnalysis analysis;
  OpBuilder ops;
  Builder builder;
  std::map<Demand, TokenPacking> packings;
  std::map<std::tuple<Operation*, TokenAxes, Demand>, Tensor> packedValues;
};

struct PackSequencesPass : impl::LayerPackSequencesBase<PackSequencesPass> {
  using LayerPackSequencesBase::LayerPackSequencesBase;

  void runOnOperation() override {
    constexpr int64_t maxTokens = 1 << 24;  // They are counted in floats.
    ModuleOp module = getOperation();
    int64_t batch = getBatchSize(module);
    llvm::SmallSetVector<int64_t, 2> lengths;
    for (GlobalOp global : module.getOps<GlobalOp>())
      if (ShapeRef shape = getShape(global); global.getRole() == Role::Input && batch > 0 &&
                                             shape.size() > 1 && shape[1] > 1 &&
                                             batch * shape[1] < maxTokens)
        lengths.insert(shape[1]);
    for (func::FuncOp program : module.getOps<func::FuncOp>()) {
      int64_t rowCount = hasProgramKind(program, ProgramKind::PredictRow) ? 1 : batch;
      if (hasProgramKind(program, ProgramKind::Decode)) continue;
      if (hasProgramKind(program, {ProgramKind::Predict, ProgramKind::PredictRow}))
        maskOutputs(program);
      for (int64_t length : lengths)
        SequencePacker(program, {rowCount, length}).run(minTailWeights);
    }
  }
};

}  // namespace
}  // namespace onnxc
