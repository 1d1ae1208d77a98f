// The scalar semantics of each `layer` op.
#include "compiler/fusion/ExpressionBuilder.h"

#include "llvm/Support/SaveAndRestore.h"

#include "compiler/fusion/Materialization.h"
#include "compiler/fusion/ScalarOps.h"
#include "dialects/kernel/Combine.h"
#include "dialects/kernel/Limit.h"

using onnxc::kernel::Index;
using onnxc::kernel::Indices;
using onnxc::layer::getShape;

namespace onnxc {
namespace {

/// Maps the indices of a view to those of its operand.
Indices getOperandIndices(Operation* view, const Indices& indices) {
  ArrayRef<int64_t> shape = getShape(view->getOperand(0));
  Indices from = indices;
  TypeSwitch<Operation*>(view)
      .Case(
          [&](layer::ReshapeOp op) { from = kernel::reshapeIndices(indices, getShape(op), shape); })
      .Case([&](layer::TransposeOp op) {
        for (auto [index, axis] : zip(indices, op.getPermutation())) from[axis] = index;
      })
      .Case([&](layer::BroadcastOp op) {
        from.clear();
        for (auto [axis, index] : enumerate(indices))
          if (!is_contained(op.getAxes(), static_cast<int64_t>(axis))) from.push_back(index);
      })
      .Case([&](layer::ReverseOp op) {
        for (int64_t axis : op.getAxes()) from[axis] = Index(shape[axis] - 1) - indices[axis];
      })
      .Case([&](layer::SliceOp op) {
        for (auto [index, start, step] : zip(from, op.getStarts(), op.getSteps()))
          index = index * step + start;
      })
      .Case([&](layer::UnfoldOp op) {
        size_t windowed = op.getStrides().size();
        from.truncate(shape.size());
        for (size_t i = 0, axis = shape.size() - windowed; i < windowed; ++i, ++axis)
          from[axis] =
              indices[axis] * op.getStrides()[i] + indices[axis + windowed] * op.getDilations()[i];
      });
  return from;
}

}  // namespace

Indices BufferSlice::translateIndices(Indices indices) const {
  for (auto [index, start] : zip(indices, starts)) index = index + start;
  return indices;
}

ExpressionBuilder::ExpressionBuilder(kernel::NestOp nest,
                                     const DenseMap<Value, BufferSlice>& slices)
    : builder(ImplicitLocOpBuilder::atBlockEnd(nest.getLoc(), nest.getBody())), slices(slices) {}

Value ExpressionBuilder::getElement(Value tensor, const Indices& indices) {
  if (Value scalar = defined.lookup(tensor)) return scalar;
  if (Value scalar = elements[tensor][indices]) return scalar;
  auto slice = slices.find(tensor);
  Value scalar = slice != slices.end() ? emitLoad(slice->second, indices)
                                       : computeElement(tensor.getDefiningOp(), indices);
  return elements[tensor][indices] = scalar;
}

void ExpressionBuilder::defineElement(Value tensor, const Indices& indices) {
  Value scalar = computeElement(tensor.getDefiningOp(), indices);
  defined[tensor] = scalar;
}

Value ExpressionBuilder::computeElement(Operation* op, const Indices& indices) {
  if (isView(op)) return getElement(op->getOperand(0), getOperandIndices(op, indices));
  return TypeSwitch<Operation*, Value>(op)
      .Case([&](layer::ConstantOp constant) {
        return builder.create<arith::ConstantOp>(
            cast<TypedAttr>(constant.getValue().getSplatValue<Attribute>()));
      })
      .Case([&](layer::IotaOp iota) {
        return applyMap(builder, layer::Map::Cast, emitIndex(indices[iota.getAxis()]),
                        getElementTypeOrSelf(iota.getType()));
      })
      .Case([&](layer::PrefixMaskOp op) { return emitPrefixMask(op, indices); })
      .Case([&](layer::MapOp op) { return emitMap(op, indices); })
      .Case([&](layer::PadOp op) { return emitPad(op, indices); })
      .Case([&](layer::FoldOp op) { return emitFold(op, indices); })
      .Case([&](layer::GatherOp op) {
        return getElement(op.getInput(), getGatherIndices(op.getIndices(), op.getAxis(),
                                                          getShape(op.getInput()), indices));
      })
      .Case([&](layer::ReduceOp op) -> Value {
        if (layer::getTypedAttr<layer::InlineAttr>(op)) return emitContraction(op, indices);
        return builder.create<kernel::ReduceOp>(static_cast<kernel::Combiner>(op.getCombiner()),
                                                getElement(op.getInput(), indices));
      });
}

Value ExpressionBuilder::emitContraction(layer::ReduceOp op, const Indices& indices) {
  Indices operandAt = indices;
  operandAt.push_back(
      kernel::makeLoopIndices(cast<kernel::NestOp>(builder.getBlock()->getParentOp()).getExtents())
          .back());
  Operation* product = op.getInput().getDefiningOp();
  Value lhs = getElement(product->getOperand(0), operandAt);
  return builder.create<kernel::ContractOp>(lhs, getElement(product->getOperand(1), operandAt));
}

Value ExpressionBuilder::emitPrefixMask(layer::PrefixMaskOp op, const Indices& indices) {
  Value count = getElement(op.getCounts(), Indices(ArrayRef(indices).drop_back()));
  auto [map, operands] = bindSymbols({indices.back()});
  return kernel::emitIsBelow(builder, map, operands, count);
}

Value ExpressionBuilder::emitMap(layer::MapOp op, const Indices& indices) {
  // FMAs are formed from the graph's structure, never by LLVM: a value that two kernels both
  // compute must be bit-identical, or `x == max(x)` could match nothing.
  bool subtracts = op.getKind() == layer::Map::Sub;
  if ((subtracts || op.getKind() == layer::Map::Add) && op.getType().getElementType().isF32()) {
    for (int side : {1, 0}) {
      auto product = op.getInputs()[side].getDefiningOp<layer::MapOp>();
      if (!product || product.getKind() != layer::Map::Mul || !product->hasOneUse() ||
          slices.contains(product) || defined.contains(product))
        continue;
      Value a = getElement(product.getInputs()[0], indices);
      Value b = getElement(product.getInputs()[1], indices);
      Value c = getElement(op.getInputs()[1 - side], indices);
      Value& negated = side == 1 ? a : c;
      if (subtracts) negated = builder.create<arith::NegFOp>(negated);
      return builder.create<math::FmaOp>(a, b, c);
    }
  }
  auto inputs =
      map_to_vector(op.getInputs(), [&](Value input) { return getElement(input, indices); });
  return applyMap(builder, op.getKind(), inputs, op.getType().getElementType());
}

Value ExpressionBuilder::emitPad(layer::PadOp op, const Indices& indices) {
  Indices from;
  Conditions inside;
  for (auto [index, start, step, extent] :
       zip(indices, op.getStarts(), op.getSteps(), getShape(op.getInput()))) {
    from.push_back((index - start) / step);
    addBoundsCheck(inside, from.back(), extent);
    addBoundsCheck(inside, (index - start) % step, 1);
  }
  return emitGuardedElement(op.getInput(), from, inside, getElement(op.getFill(), {}));
}

Value ExpressionBuilder::emitFold(layer::FoldOp op, const Indices& indices) {
  // A window that may contain this element: its indices, and the conditions that it does.
  struct Overlap {
    Indices indices;
    Conditions conditions;
  };
  ArrayRef<int64_t> shape = getShape(op.getInput());
  size_t windowed = op.getStrides().size();
  SmallVector<Overlap, 1> overlaps{{indices, {}}};
  overlaps[0].indices.resize(shape.size());
  for (size_t i = 0, axis = indices.size() - windowed; i < windowed; ++i, ++axis) {
    int64_t stride = op.getStrides()[i];
    int64_t dilation = op.getDilations()[i];
    int64_t taps = shape[axis + windowed];
    SmallVector<Overlap, 1> extended;
    for (int64_t tap = 0; tap < taps; tap += dilation == 1 ? stride : 1) {
      // Without dilation, the element's offset within a stride selects one of every `stride` taps.
      Index origin = indices[axis] - tap * dilation;
      Index window = origin / stride;
      Index phase = origin % stride;
      int64_t phases = dilation == 1 ? std::min(stride, taps - tap) : 1;
      Conditions conditions;
      addBoundsCheck(conditions, window, shape[axis]);
      if (phases < stride) addBoundsCheck(conditions, phase, phases);
      for (Overlap overlap : overlaps) {
        overlap.indices[axis] = window;
        overlap.indices[axis + windowed] = phases > 1 ? phase + tap : tap;
        overlap.conditions.append(conditions);
        extended.push_back(std::move(overlap));
      }
    }
    overlaps = std::move(extended);
  }

  Value zero =
      builder.create<arith::ConstantOp>(builder.getZeroAttr(op.getType().getElementType()));
  Value sum;
  for (const Overlap& overlap : overlaps) {
    Value addend = emitGuardedElement(op.getInput(), overlap.indices, overlap.conditions, zero);
    sum = sum ? kernel::combineValues(builder, kernel::Combiner::Add, sum, addend) : addend;
  }
  return sum;
}

Indices ExpressionBuilder::getGatherIndices(Value indexTensor, int64_t axis,
                                            ArrayRef<int64_t> shape, const Indices& indices) {
  const auto* first = indices.begin() + axis;
  const auto* last = first + getShape(indexTensor).size();
  Value position = getElement(indexTensor, Indices(first, last));
  position = builder.create<arith::MaxSIOp>(position, emitInteger(0));
  symbols.push_back(builder.create<arith::MinSIOp>(position, emitInteger(shape[axis] - 1)));

  Indices from(indices.begin(), first);
  from.push_back(Index::makeSymbol(static_cast<int64_t>(symbols.size()) - 1, shape[axis]));
  from.append(last, indices.end());
  return from;
}

void ExpressionBuilder::addBoundsCheck(Conditions& conditions, const Index& index, int64_t extent) {
  if (index.getMin() >= 0 && index.getMax() < extent) return;
  // As an unsigned number, a negative index is too large.
  conditions.push_back(builder.create<arith::CmpIOp>(arith::CmpIPredicate::ult, emitIndex(index),
                                                     emitInteger(extent)));
}

Value ExpressionBuilder::emitGuardedElement(Value tensor, const Indices& indices,
                                            const Conditions& conditions, Value fallback) {
  if (conditions.empty()) return getElement(tensor, indices);
  Value all = conditions.front();
  for (Value condition : drop_begin(conditions))
    all = builder.create<arith::AndIOp>(all, condition);
  llvm::SaveAndRestore guard(isSpeculative, true);
  return builder.create<arith::SelectOp>(all, getElement(tensor, indices), fallback);
}

Value ExpressionBuilder::emitLoad(const BufferSlice& slice, const Indices& indices) {
  auto [map, operands] = bindSymbols(slice.translateIndices(indices));
  Type type = getElementTypeOrSelf(slice.buffer);
  Value scalar = builder.create<kernel::LoadOp>(type, slice.buffer, map, operands, isSpeculative);
  return type.isInteger(8) ? applyMap(builder, layer::Map::Cast, scalar, builder.getI1Type())
                           : scalar;
}

void ExpressionBuilder::emitStore(Value scalar, Value buffer, const Indices& indices,
                                  std::optional<layer::Combiner> combiner) {
  auto [map, operands] = bindSymbols(indices);
  scalar = applyMap(builder, layer::Map::Cast, scalar, getElementTypeOrSelf(buffer));
  auto op = builder.create<kernel::StoreOp>(buffer, scalar, map, operands, nullptr);
  if (combiner) op.setCombiner(static_cast<kernel::Combiner>(*combiner));
}

void ExpressionBuilder::emitStoreIf(Value condition, Value scalar, Value buffer) {
  builder.create<kernel::StoreOp>(buffer, scalar, bindSymbols({}).first, ValueRange(), nullptr,
                                  condition);
}

Value ExpressionBuilder::emitIndex(const Index& index) {
  auto [map, operands] = bindSymbols({index});
  // A vector holds as many i32 as floats, and converts them in one instruction.
  bool isNarrow = llvm::isInt<32>(index.getMin()) && llvm::isInt<32>(index.getMax());
  Value value =
      builder.create<kernel::IndexOp>(builder.getIntegerType(isNarrow ? 32 : 64), map, operands);
  return isNarrow ? builder.create<arith::ExtSIOp>(builder.getI64Type(), value) : value;
}

Value ExpressionBuilder::emitInteger(int64_t value) {
  return builder.create<arith::ConstantOp>(builder.getI64IntegerAttr(value));
}

std::pair<AffineMap, SmallVector<Value>> ExpressionBuilder::bindSymbols(Indices indices) {
  llvm::SmallSetVector<Value, 2> used;
  for (Index& index : indices)
    index = index.substitute([&](Index::Atom atom) {
      if (atom.kind == Index::Atom::Symbol) {
        used.insert(symbols[atom.number]);
        atom.number = llvm::find(used, symbols[atom.number]) - used.begin();
      }
      return Index(atom);
    });
  return {kernel::toAffineMap(indices, builder.getContext()), {used.begin(), used.end()}};
}

}  // namespace onnxc
