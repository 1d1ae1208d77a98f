// The gradient of each `layer` op. In every rule, y is the result and dy its gradient.
#include "compiler/autodiff/ReverseMode.h"
#include "compiler/batching/BatchUtils.h"

namespace onnxc::layer {
namespace {

/// The op's operands and result, and the index of the operand whose gradient is requested.
struct RuleArgs {
  SmallVector<Tensor> in;
  Tensor y, dy;
  unsigned index;

  Tensor getX() const { return in[index]; }
  Tensor getOther() const { return in[1 - index]; }
};

/// x / divisor, with one division per distinct divisor.
Tensor divideBy(Tensor x, Tensor divisor) {
  return divisor.getSplatValue() || divisor.getDefiningOp<BroadcastOp>() ? x * (1 / divisor)
                                                                         : x / divisor;
}

Tensor applyRule(MapOp op, const RuleArgs& args) {
  auto [in, y, dy, index] = args;
  Tensor x = args.getX();
  switch (op.getKind()) {
    case Map::Neg: return -dy;
    case Map::Abs: return dy * sign(x);
    case Map::Sqrt: return dy * 0.5 / y;
    case Map::Exp: return dy * y;
    case Map::Expm1: return dy * (y + 1);
    case Map::Log: return dy / x;
    case Map::Log1p: return dy / (x + 1);
    case Map::Tanh: return dy * (1 - y * y);
    case Map::Sigmoid: return dy * (y * (1 - y));
    case Map::Erf: return dy * (2 * std::numbers::inv_sqrtpi) * exp(-x * x);
    case Map::Sin: return dy * cos(x);
    case Map::Cos: return -dy * sin(x);
    case Map::Relu: return select(y > 0, dy, 0);
    case Map::Cast:
    case Map::Add: return dy;
    case Map::Sub: return index == 0 ? dy : -dy;
    case Map::Mul:
      if (in[0].value() == in[1].value()) return index == 0 ? dy * 2 * x : Tensor();
      return dy * args.getOther();
    case Map::Div: return index == 0 ? divideBy(dy, in[1]) : -divideBy(dy * y, in[1]);
    case Map::Rem: return index == 0 ? dy : -dy * round((in[0] - y) / in[1]);
    case Map::Max:
    case Map::Min: return select(equal(x, y), select(equal(x, args.getOther()), dy * 0.5, dy), 0);
    case Map::Select: return index == 1 ? select(in[0], dy, 0) : select(in[0], 0, dy);
    default: llvm_unreachable("isDifferentiable rules out the others");
  }
}

//===- Views ----------------------------------------------------------------------------------===//

Tensor applyRule(ReshapeOp op, const RuleArgs& args) {
  return reshape(args.dy, args.getX().shape());
}

Tensor applyRule(ReverseOp op, const RuleArgs& args) { return reverse(args.dy, op.getAxes()); }

Tensor applyRule(TransposeOp op, const RuleArgs& args) {
  return transpose(args.dy, invertPermutation(op.getPermutation()));
}

Tensor applyRule(BroadcastOp op, const RuleArgs& args) { return sum(args.dy, op.getAxes()); }

Tensor applyRule(SliceOp op, const RuleArgs& args) {
  return pad(args.dy, 0, args.getX().shape(), op.getStarts(), op.getSteps());
}

Tensor applyRule(PadOp op, const RuleArgs& args) {
  if (args.index == 0) return slice(args.dy, args.getX().shape(), op.getStarts(), op.getSteps());
  return sum(args.dy *
             pad(fullLike(args.in[0], 0), 1, args.y.shape(), op.getStarts(), op.getSteps()));
}

Tensor applyRule(ConcatOp op, const RuleArgs& args) {
  int64_t start = 0;
  for (Tensor input : ArrayRef(args.in).take_front(args.index)) start += input.dim(op.getAxis());
  return sliceAxis(args.dy, op.getAxis(), start, args.getX().dim(op.getAxis()));
}

Tensor applyRule(UnfoldOp op, const RuleArgs& args) {
  return fold(args.dy, args.getX().shape(), op.getStrides(), op.getDilations());
}

Tensor applyRule(FoldOp op, const RuleArgs& args) {
  IntArrayRef windows = args.getX().shape().take_back(2 * op.getStrides().size());
  return unfold(args.dy, windows.take_front(windows.size() / 2),
                windows.take_back(windows.size() / 2), op.getStrides(), op.getDilations());
}

/// The gradient of a table whose rows are mostly unused. Only the used rows are stored, and the
/// update looks each row up, so that no kernel writes and reads a table of zeros.
Tensor scatterSparsely(Tensor dy, Tensor indices, ShapeRef table, int64_t axis) {
  Builder& builder = dy.builder();
  int64_t count = indices.size();
  Tensor slots = scatter(
      Combiner::Replace, builder.full(static_cast<double>(count), table[axis], Element::I64),
      indices, reshape(builder.iota(count, 0, Element::I64), indices.shape()), 0);
  Tensor used = scatter(Combiner::Add, builder.full(0, replaceDim(table, axis, count + 1)),
                        gather(slots, indices, 0), dy, axis);
  return gather(used, slots, axis);
}

// A scatter adds sequentially, and a long float32 sum loses its later addends. So each run of
// indices adds into its own copy of the table, provided that the copies are small relative to dy.
Tensor applyRule(GatherOp op, const RuleArgs& args) {
  constexpr int64_t maxRunLength = 1 << 14;
  constexpr int64_t minIndicesPerRow = 4;  // Keeps the copies within a quarter of the size of dy.
  Tensor table = args.getX();
  Tensor indices = args.in[1];
  int64_t axis = op.getAxis();
  int64_t rowCount = table.dim(axis);
  constexpr int64_t minSparseElements = 1 << 20, minSparseWidth = 8, minRowsPerIndex = 4;
  if (table.size() >= std::max(minSparseElements, minSparseWidth * rowCount) && axis == 0 &&
      rowCount >= minRowsPerIndex * indices.size())
    return scatterSparsely(args.dy, indices, table.shape(), axis);
  int64_t runCount = indices.size() / std::max(maxRunLength, minIndicesPerRow * rowCount);
  if (runCount < 2) return scatter(Combiner::Add, fullLike(table, 0), indices, args.dy, axis);

  Builder& builder = table.builder();
  Tensor run =
      builder.iota(indices.size(), 0, Element::I64) / divideCeilSigned(indices.size(), runCount);
  Tensor copies =
      scatter(Combiner::Add, builder.full(0, replaceDim(table.shape(), axis, runCount * rowCount)),
              indices + reshape(run, indices.shape()) * rowCount, args.dy, axis);
  return sum(reshape(copies, replaceDim(table.shape(), axis, {runCount, rowCount})), axis);
}

Tensor applyRule(PermuteOp, const RuleArgs& args) {
  return permute(args.dy, args.in[2], args.in[1]);
}

//===- Ops that combine elements --------------------------------------------------------------===//

/// How a reduce or scatter groups its elements: `combine` reduces a function of each element by
/// group, and `expand` gives each element of the requested operand its group's value.
struct Grouping {
  function_ref<Tensor(Combiner, function_ref<Tensor(Tensor, unsigned)>)> combine;
  function_ref<Tensor(Tensor, unsigned)> expand;
};

Tensor differentiateCombiner(Combiner combiner, const RuleArgs& args, Grouping grouping) {
  auto expand = [&](Tensor grouped) { return grouping.expand(grouped, args.index); };
  if (combiner == Combiner::Add) return expand(args.dy);
  if (combiner == Combiner::Mul) {
    // The product of the other elements, without dividing by a zero.
    auto isZero = [](Tensor element, unsigned) { return toFloat(equal(element, 0)); };
    auto replaceZero = [](Tensor element, unsigned) {
      return select(equal(element, 0), 1, element);
    };
    Tensor noOtherZero =
        equal(expand(grouping.combine(Combiner::Add, isZero)), isZero(args.getX(), 0));
    return select(noOtherZero,
                  expand(args.dy * grouping.combine(Combiner::Mul, replaceZero)) /
                      replaceZero(args.getX(), 0),
                  0);
  }
  // Elements that tie for the maximum or minimum share its gradient.
  auto isExtreme = [&](Tensor element, unsigned index) {
    return equal(element, grouping.expand(args.y, index));
  };
  Tensor ties = grouping.combine(Combiner::Add, [&](Tensor element, unsigned index) {
    return toFloat(isExtreme(element, index));
  });
  return select(isExtreme(args.getX(), args.index), expand(args.dy / ties), 0);
}

Tensor applyRule(ReduceOp op, const RuleArgs& args) {
  return differentiateCombiner(
      op.getCombiner(), args,
      {[&](Combiner combiner, auto f) { return reduce(combiner, f(args.getX(), 0), op.getAxes()); },
       [&](Tensor grouped, unsigned) { return unreduce(grouped, args.getX(), op.getAxes()); }});
}

Tensor applyRule(ScatterOp op, const RuleArgs& args) {
  Tensor indices = args.in[1];
  auto scatterInto = [&](Combiner combiner, Tensor x, Tensor updates) {
    return scatter(combiner, x, indices, updates, op.getAxis());
  };
  auto expand = [&](Tensor grouped, unsigned index) {
    return index == 0 ? grouped : gather(grouped, indices, op.getAxis());
  };
  if (op.getCombiner() == Combiner::Replace) {
    if (args.index == 0) return scatterInto(Combiner::Replace, args.dy, fullLike(args.in[2], 0));
    // Of several updates to one index, only the last has a gradient.
    Builder& builder = indices.builder();
    Tensor order = reshape(builder.iota(indices.size(), 0, Element::I64), indices.shape());
    Tensor last =
        scatter(Combiner::Replace, builder.full(0, args.y.dim(op.getAxis()), Element::I64), indices,
                order, 0);
    Axes axes = makeRange(op.getAxis(), op.getAxis() + indices.rank());
    return select(broadcastInDim(equal(gather(last, indices, 0), order), args.getX().shape(), axes),
                  expand(args.dy, args.index), 0);
  }
  auto combine = [&](Combiner combiner, auto f) {
    return scatterInto(combiner, f(args.in[0], 0), f(args.in[2], 2));
  };
  return differentiateCombiner(op.getCombiner(), args, {combine, expand});
}

Tensor applyRule(MatMulOp op, const RuleArgs& args) {
  Tensor other = matrixTranspose(args.getOther());
  return args.index == 0 ? matmul(args.dy, other) : matmul(other, args.dy);
}

// Each role is a derivative of one trilinear form, sum(y · conv(x, w)), so the gradient of any
// operand is the role that yields it, with dy substituted for this op's result.
Tensor applyRule(ConvOp op, const RuleArgs& args) {
  enum ConvTensor : uint8_t { Y, X, W };  // The result of each `ConvRole`.
  constexpr std::array<std::array<ConvTensor, 2>, 3> operands = {{{X, W}, {Y, W}, {X, Y}}};
  auto role = llvm::to_underlying(op.getRole());
  std::array<Tensor, 3> tensors;
  tensors[role] = args.dy;
  for (auto [position, operand] : zip(operands[role], args.in)) tensors[position] = operand;
  ConvTensor requested = operands[role][args.index];
  return conv(static_cast<ConvRole>(requested), tensors[operands[requested][0]],
              tensors[operands[requested][1]], args.getX().shape(),
              {IntVector(op.getStrides()), IntVector(op.getDilations()), IntVector(op.getPads()),
               op.getGroups()});
}

Tensor applyRule(CustomOp op, const RuleArgs& args) {
  StringRef name = op.getCallee();
  require(name.consume_back("_forward"),
          "the custom function {} has no gradient; second derivatives of custom operators are not "
          "supported",
          name.str());
  SmallVector<Value> inputs(op.getInputs());
  inputs.append({args.y, args.dy});
  return args.dy.builder().create<CustomOp>(args.getX().shape(), Element::F32,
                                            name.str() + "_backward", inputs, op.getOpAttributes(),
                                            args.index, op.getInputs().size());
}

Tensor applyRule(SoftmaxOp op, const RuleArgs& args) {
  auto sumAlongAxis = [&](Tensor elements) {
    return unreduce(sum(elements, op.getAxis()), elements, op.getAxis());
  };
  if (op.getLog()) return args.dy - exp(args.y) * sumAlongAxis(args.dy);
  return args.y * (args.dy - sumAlongAxis(args.dy * args.y));
}

}  // namespace

bool isDifferentiable(OpOperand& operand) {
  Operation* op = operand.getOwner();
  if (op->getNumResults() != 1 || getElementType(op->getResult(0)) != Element::F32 ||
      getElementType(operand.get()) != Element::F32 || isa<RandomOp>(op))
    return false;
  if (auto map = dyn_cast<MapOp>(op))
    return map.getKind() != Map::Floor && map.getKind() != Map::Round;
  return !isa<DetachOp>(op) || operand.getOperandNumber() == 1;
}

Tensor applyGradientRule(OpOperand& operand, Tensor dy) {
  Operation* op = operand.getOwner();
  RuleArgs args{dy.builder().wrap(op->getOperands()), dy.builder().wrap(op->getResult(0)), dy,
                operand.getOperandNumber()};
  return TypeSwitch<Operation*, Tensor>(op)
      .Case<MapOp, ReshapeOp, TransposeOp, BroadcastOp, ReverseOp, SliceOp, PadOp, ConcatOp,
            UnfoldOp, FoldOp, GatherOp, PermuteOp, ScatterOp, ReduceOp, MatMulOp, ConvOp, CustomOp,
            SoftmaxOp>([&](auto typed) { return applyRule(typed, args); })
      .Case([&](BatchSumOp) { return allReduce(op->getParentOfType<ModuleOp>(), dy); })
      .Case([&](DetachOp) { return getTypedAttr<MaterializeAttr>(op) ? materialize(dy) : dy; });
}

}  // namespace onnxc::layer
