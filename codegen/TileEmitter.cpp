// Vector code for each op of a nest. Padding lanes load and compute arbitrary data, and are
// excluded only from stores and reductions, so that no load needs a mask.
#include "codegen/TileEmitter.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include "dialects/kernel/Combine.h"

using namespace onnxc::kernel;

namespace onnxc {
namespace {

SmallVector<int64_t> getLaneRange(int64_t begin, int64_t end) { return to_vector(seq(begin, end)); }

/// A scalar or vector `type` with another element type.
Type replaceElementType(Type type, Type element) {
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.clone(element) : element;
}

}  // namespace

TileEmitter::TileEmitter(ImplicitLocOpBuilder& builder, const NestInfo& info, const Tiling& tiling,
                         ValueRange buffers)
    : builder(builder),
      info(info),
      tiling(tiling),
      buffers(buffers),
      starts(info.getNumLoops()),
      sizes(tiling.tile) {
  for (auto [size, extent] : zip(sizes, info.extents)) size = std::min(size, extent);
}

//===- Position ------------------------------------------------------------------------------===//

Index TileEmitter::addVariable(Value value, int64_t extent) {
  variables.push_back(castInteger(value, builder.getIntegerType(tiling.indexBits)));
  return Index::makeSymbol(static_cast<int64_t>(variables.size()) - 1, extent);
}

void TileEmitter::seekLoop(int64_t loop, const Index& start, int64_t size) {
  starts[loop] = start;
  sizes[loop] = size;
}

SmallVector<Slot> TileEmitter::getSlots(LoopSet loops) const {
  auto getStep = [&](int64_t loop) { return loop == tiling.vectorLoop ? tiling.lanes : 1; };
  SmallVector<int64_t> order = getLaneRange(0, info.getNumLoops());
  std::stable_partition(order.begin(), order.end(),
                        [&](int64_t loop) { return !(tiling.fastest & getLoopBit(loop)); });
  SmallVector<Slot> all{Slot(info.getNumLoops())};
  for (int64_t loop : order) {
    if (!(loops & getLoopBit(loop))) continue;
    SmallVector<Slot> more;
    for (Slot slot : all)
      for (; slot[loop] < sizes[loop]; slot[loop] += getStep(loop)) more.push_back(slot);
    all = std::move(more);
  }
  return all;
}

TileEmitter::Key TileEmitter::getKey(Operation* op, Slot slot) const {
  LoopSet loops = info.getLoops(op);
  for (int64_t loop : seq(info.getNumLoops()))
    if (!(loops & getLoopBit(loop))) slot[loop] = 0;
  return {op, slot};
}

bool TileEmitter::isVectorized(LoopSet loops) const {
  return tiling.vectorLoop && (loops & getLoopBit(*tiling.vectorLoop));
}

int64_t TileEmitter::countValidLanes(const Slot& slot) const {
  return std::min(tiling.lanes, sizes[*tiling.vectorLoop] - slot[*tiling.vectorLoop]);
}

//===- Values --------------------------------------------------------------------------------===//

Value TileEmitter::emitValue(Value value, const Slot& slot) {
  Key key = getKey(value.getDefiningOp(), slot);
  if (auto found = values.find(key); found != values.end()) return found->second;
  Value emitted = emitOp(key.first, key.second);
  return values[key] = emitted;
}

void TileEmitter::emitInterleaved(Operation* op, ArrayRef<Slot> slots) {
  for (Value operand : op->getOperands()) {
    Operation* source = operand.getDefiningOp();
    auto isKnown = [&](const Slot& slot) { return values.contains(getKey(source, slot)); };
    if (!source || all_of(slots, isKnown)) continue;
    emitInterleaved(source, slots);
    for (const Slot& slot : slots) emitValue(operand, slot);
  }
}

void TileEmitter::bindValue(Value value, const Slot& slot, Value emitted) {
  values[getKey(value.getDefiningOp(), slot)] = emitted;
}

Value TileEmitter::emitOp(Operation* op, const Slot& slot) {
  if (auto loadOp = dyn_cast<LoadOp>(op)) return emitLoad(loadOp, slot);
  if (auto indexOp = dyn_cast<IndexOp>(op)) return emitIndexOp(indexOp, slot);
  return emitArithmetic(op, slot);
}

Value TileEmitter::emitInteger(int64_t value) {
  return builder.create<arith::ConstantOp>(
      builder.getIntegerAttr(builder.getIntegerType(tiling.indexBits), value));
}

Value TileEmitter::castInteger(Value value, Type type) {
  if (value.getType() == type) return value;
  if (type.isInteger(32)) return builder.create<arith::TruncIOp>(type, value);
  return builder.create<arith::ExtSIOp>(type, value);
}

Type TileEmitter::vectorize(Type type) const {
  return tiling.vectorLoop ? VectorType::get(tiling.lanes, type) : type;
}

Value TileEmitter::vectorize(Value value) {
  if (!tiling.vectorLoop || isa<VectorType>(value.getType())) return value;
  Value& vector = broadcasts[value];
  if (vector) return vector;
  auto type = cast<VectorType>(vectorize(value.getType()));
  if (auto constant = value.getDefiningOp<arith::ConstantOp>())
    return vector =
               builder.create<arith::ConstantOp>(DenseElementsAttr::get(type, constant.getValue()));
  return vector = builder.create<vector::BroadcastOp>(type, value);
}

Value TileEmitter::emitArithmetic(Operation* op, const Slot& slot) {
  bool isVector = isVectorized(info.getLoops(op));
  SmallVector<Value, 3> operands;
  for (Value operand : op->getOperands()) {
    Value emitted = emitValue(operand, slot);
    operands.push_back(isVector ? vectorize(emitted) : emitted);
  }
  // Where the processor has no fused multiply-add this is two instructions, not a library call.
  if (isa<math::FmaOp>(op))
    return builder.create<LLVM::FMulAddOp>(operands[0], operands[1], operands[2]);
  if (isa<arith::TruncFOp>(op) && op->getResult(0).getType().isBF16())
    return roundToBf16(operands[0]);
  if (isa<arith::ExtFOp>(op) && op->getOperand(0).getType().isBF16())
    return extendBf16(operands[0]);
  // Several threads may emit one nest, so the copy must never be a user of the original's operands.
  IRMapping mapping;
  mapping.map(op->getOperands(), operands);
  Operation* copy = builder.clone(*op, mapping);
  if (isVector) copy->getResult(0).setType(vectorize(op->getResult(0).getType()));
  return copy->getResult(0);
}

Value TileEmitter::buildVector(Type element, const Slot& slot, function_ref<Value(int64_t)> lane) {
  Value vector = builder.create<arith::ConstantOp>(builder.getZeroAttr(vectorize(element)));
  for (int64_t i : seq(countValidLanes(slot)))
    vector = builder.create<vector::InsertOp>(lane(i), vector, i);
  return vector;
}

Value TileEmitter::emitIndexOp(IndexOp op, const Slot& slot) {
  Index index = getIndices(op).front();
  auto emitLane = [&](int64_t lane) {
    return castInteger(emitIndex(substituteIndex(index, op.getSymbols(), slot, lane)),
                       op.getType());
  };
  if (!isVectorized(info.getLoops(op.getResult()))) return emitLane(0);
  std::optional<int64_t> stride = index.getStride(*tiling.vectorLoop);
  auto variesAcrossLanes = [&](Value symbol) { return isVectorized(info.getLoops(symbol)); };
  if (!stride || any_of(op.getSymbols(), variesAcrossLanes))
    return buildVector(op.getType(), slot, emitLane);
  auto steps = map_to_vector(seq(tiling.lanes), [&](int64_t lane) -> Attribute {
    return builder.getIntegerAttr(op.getType(), lane * *stride);
  });
  Value first = vectorize(emitLane(0));
  return builder.create<arith::AddIOp>(
      first, builder.create<arith::ConstantOp>(
                 DenseElementsAttr::get(cast<VectorType>(first.getType()), steps)));
}

//===- bfloat16 ------------------------------------------------------------------------------===//

/// A constant i32 in as many lanes as `like` has.
Value TileEmitter::emitWord(Type like, uint32_t bits) {
  Value word =
      builder.create<arith::ConstantOp>(builder.getI32IntegerAttr(static_cast<int32_t>(bits)));
  return isa<VectorType>(like) ? vectorize(word) : word;
}

Value TileEmitter::roundToBf16(Value value) {
  Type type = value.getType();
  Type rounded = replaceElementType(type, builder.getBF16Type());
  Type half = replaceElementType(type, builder.getI16Type());
  if (tiling.hasBf16Type) return builder.create<arith::TruncFOp>(rounded, value);
  if (tiling.hasDot && isa<VectorType>(type)) {
    auto call = builder.create<LLVM::CallIntrinsicOp>(
        rounded, builder.getStringAttr("llvm.x86.avx512bf16.cvtneps2bf16.512"), value);
    return builder.create<LLVM::BitcastOp>(half, call.getResult(0));
  }
  // As that instruction does: ties go to even, a denormal becomes zero, and a NaN becomes quiet.
  auto mask = [&](Value x, uint32_t bits) -> Value {
    return builder.create<arith::AndIOp>(x, emitWord(type, bits));
  };
  Value bits =
      builder.create<arith::BitcastOp>(replaceElementType(type, builder.getI32Type()), value);
  Value high = builder.create<arith::ShRUIOp>(bits, emitWord(type, 16));
  Value bias = builder.create<arith::AddIOp>(mask(high, 1), emitWord(type, 0x7FFF));
  Value result =
      builder.create<arith::ShRUIOp>(builder.create<arith::AddIOp>(bits, bias), emitWord(type, 16));
  Value isDenormal = builder.create<arith::CmpIOp>(arith::CmpIPredicate::eq, mask(high, 0x7F80),
                                                   emitWord(type, 0));
  result = builder.create<arith::SelectOp>(isDenormal, mask(high, 0x8000), result);
  Value isNan = builder.create<arith::CmpFOp>(arith::CmpFPredicate::UNO, value, value);
  result = builder.create<arith::SelectOp>(
      isNan, builder.create<arith::OrIOp>(high, emitWord(type, 0x40)), result);
  return builder.create<arith::TruncIOp>(half, result);
}

Value TileEmitter::extendBf16(Value value) {
  Type type = replaceElementType(value.getType(), builder.getF32Type());
  if (tiling.hasBf16Type) return builder.create<arith::ExtFOp>(type, value);
  Value word =
      builder.create<arith::ExtUIOp>(replaceElementType(type, builder.getI32Type()), value);
  return builder.create<arith::BitcastOp>(type,
                                          builder.create<arith::ShLIOp>(word, emitWord(type, 16)));
}

/// `type` with the element type that the accessed buffer has in memory.
Type TileEmitter::getStorageType(const Access& access, Type type) const {
  Type element = access.buffer.getType().getElementType();
  return replaceElementType(
      type, element.isBF16() && !tiling.hasBf16Type ? builder.getI16Type() : element);
}

//===- Memory --------------------------------------------------------------------------------===//

const Access& TileEmitter::getAccess(Operation* op) const { return *info.findAccess(op); }

Index TileEmitter::substituteIndex(const Index& index, ValueRange symbols, const Slot& slot,
                                   int64_t lane) {
  return index.substitute([&](const Index::Atom& atom) {
    if (atom.kind == Index::Atom::Loop)
      return starts[atom.number] + slot[atom.number] +
             (atom.number == tiling.vectorLoop ? lane : 0);
    Value value = emitValue(symbols[atom.number], slot);
    if (isa<VectorType>(value.getType())) value = builder.create<vector::ExtractOp>(value, lane);
    return addVariable(value, atom.max + 1);
  });
}

Value TileEmitter::emitIndexAtOrigin(const Index& index) {
  return emitIndex(substituteIndex(index, {}, Slot(info.getNumLoops()), 0));
}

Value TileEmitter::emitIndex(const Index& index) {
  Value sum;
  for (const auto& [atom, coefficient] : index.getTerms()) {
    Value term;
    if (atom.kind == Index::Atom::Symbol) {
      term = variables[atom.number];
    } else {  // Shifted to be positive, so that rounding down is plain division.
      term = builder.create<arith::DivUIOp>(emitIndex(*atom.dividend - atom.min * atom.number),
                                            emitInteger(atom.number));
      if (atom.min != 0) term = builder.create<arith::AddIOp>(term, emitInteger(atom.min));
    }
    if (coefficient != 1) term = builder.create<arith::MulIOp>(term, emitInteger(coefficient));
    sum = sum ? builder.create<arith::AddIOp>(sum, term) : term;
  }
  if (!sum) return emitInteger(index.getConstant());
  return index.getConstant() ? builder.create<arith::AddIOp>(sum, emitInteger(index.getConstant()))
                             : sum;
}

Value TileEmitter::emitAddress(const Access& access, const Slot& slot, int64_t lane) {
  auto load = dyn_cast<LoadOp>(access.op);
  Index index = substituteIndex(access.indices[0], access.getSymbols(), slot, lane);
  MemRefType type = access.buffer.getType();
  Type element = getStorageType(access, type.getElementType());
  Value buffer = buffers[cast<BlockArgument>(access.buffer).getArgNumber()];
  auto addOffset = [&](Value pointer, LLVM::GEPArg offset) -> Value {
    return builder.create<LLVM::GEPOp>(pointer.getType(), element, pointer, offset);
  };

  if (load && load.getSpeculative() &&
      (index.getMin() < 0 || index.getMax() >= type.getNumElements())) {
    // Beyond these bounds no lane is valid, and within them the arena's margins cover the vector.
    int64_t low = tiling.alignsVectors ? -tiling.lanes : 1 - tiling.lanes;
    int64_t high = llvm::alignTo(type.getNumElements(), tiling.alignsVectors ? tiling.lanes : 1);
    Value offset = builder.create<arith::MaxSIOp>(emitIndex(index), emitInteger(low));
    return addOffset(buffer, Value(builder.create<arith::MinSIOp>(offset, emitInteger(high))));
  }
  // A tile's addresses differ by constants, which become immediate offsets.
  int64_t constant = llvm::isInt<24>(index.getConstant()) ? index.getConstant() : 0;
  Value& base = addresses[{buffer.getAsOpaquePointer(), index - constant}];
  if (!base) base = addOffset(buffer, emitIndex(index - constant));
  return constant ? addOffset(base, static_cast<int32_t>(constant)) : base;
}

unsigned TileEmitter::getAlignment(Type type) const {
  unsigned element = getElementTypeOrSelf(type).getIntOrFloatBitWidth() / 8;
  if (!tiling.alignsVectors || !isa<VectorType>(type)) return element;
  return std::min(element * tiling.lanes, maxAlignment);
}

Value TileEmitter::emitRead(const Access& access, Type type, Value address) {
  Type stored = getStorageType(access, type);
  Value value = builder.create<LLVM::LoadOp>(stored, address, getAlignment(stored));
  return stored == type ? value : extendBf16(value);
}

/// The even elements of the vectors at two addresses.
Value TileEmitter::emitStrideTwoRead(const Access& access, Value first, Value second) {
  Type type = vectorize(getValueType(access.buffer.getType()));
  Value low = emitRead(access, type, first);
  return builder.create<vector::ShuffleOp>(
      low, emitRead(access, type, second),
      map_to_vector(seq(tiling.lanes), [](int64_t lane) { return 2 * lane; }));
}

Value TileEmitter::emitLoad(LoadOp op, const Slot& slot) {
  const Access& access = getAccess(op);
  if (!isVectorized(access.loops)) return emitRead(access, op.getType(), emitAddress(access, slot));
  if (access.getStride(*tiling.vectorLoop) == 1)
    return emitRead(access, vectorize(op.getType()), emitAddress(access, slot));
  if (access.getStride(*tiling.vectorLoop) == 2 && !op.getSpeculative() && !tiling.alignsVectors &&
      countValidLanes(slot) == tiling.lanes) {
    Value first = emitAddress(access, slot);
    return emitStrideTwoRead(access, first, emitAddress(access, slot, tiling.lanes / 2));
  }
  if (tiling.transposeLoop &&
      is_contained({1, 2}, access.getStride(*tiling.transposeLoop).value_or(0)))
    return emitTransposedLoad(op, slot);
  return buildVector(op.getType(), slot, [&](int64_t lane) {
    return emitRead(access, op.getType(), emitAddress(access, slot, lane));
  });
}

/// Loads a square of the tile along the other loop, and swaps ever smaller blocks across its
/// diagonal.
Value TileEmitter::emitTransposedLoad(LoadOp op, const Slot& slot) {
  int64_t lanes = tiling.lanes;
  Slot origin = slot;
  origin[*tiling.transposeLoop] = 0;
  Slot middle = origin;
  middle[*tiling.transposeLoop] = lanes / 2;
  const Access& access = getAccess(op);
  SmallVector<Value> rows;
  for (int64_t lane : seq(countValidLanes(slot))) {
    Value first = emitAddress(access, origin, lane);
    rows.push_back(access.getStride(*tiling.transposeLoop) == 1
                       ? emitRead(access, vectorize(op.getType()), first)
                       : emitStrideTwoRead(access, first, emitAddress(access, middle, lane)));
  }
  rows.resize(lanes, rows[0]);
  for (int64_t block = lanes / 2; block > 0; block /= 2) {
    SmallVector<int64_t> low;
    SmallVector<int64_t> high;
    for (int64_t lane : seq(lanes)) {
      low.push_back(lane & block ? lanes + lane - block : lane);
      high.push_back(low.back() + block);
    }
    for (int64_t row : seq(lanes)) {
      if (row & block) continue;
      Value first = rows[row];
      Value second = rows[row + block];
      rows[row] = builder.create<vector::ShuffleOp>(first, second, low);
      rows[row + block] = builder.create<vector::ShuffleOp>(first, second, high);
    }
  }
  for (int64_t& row = origin[*tiling.transposeLoop]; row < lanes; ++row)
    bindValue(op, origin, rows[row]);
  return rows[slot[*tiling.transposeLoop]];
}

void TileEmitter::emitPrefetch(Operation* op, int64_t loop, int64_t distance) {
  const Access& access = getAccess(op);
  constexpr int64_t lineElements = 16;
  SmallVector<Index> prefetched;
  for (Slot slot : getSlots(access.loops)) {
    slot[loop] += distance;
    Index index = substituteIndex(access.indices[0], access.getSymbols(), slot, 0);
    if (any_of(prefetched, [&](const Index& other) {
          return (index - other).getMin() >= 0 && (index - other).getMax() < lineElements;
        }))
      continue;
    prefetched.push_back(index);
    builder.create<LLVM::Prefetch>(emitAddress(access, slot), /*rw=*/access.isStore(), /*hint=*/3,
                                   /*cache=*/1);
  }
}

void TileEmitter::emitStores(ArrayRef<StoreOp> ops, const Slot& slot) {
  bool overwritesInput = any_of(info.accesses, [&](const Access& load) {
    return !load.isStore() &&
           any_of(ops, [&](StoreOp op) { return op.getBuffer() == load.buffer; });
  });
  if (overwritesInput)
    for (StoreOp op : ops) {
      emitValue(op.getValue(), slot);
      if (op.getCondition()) emitValue(op.getCondition(), slot);
    }
  for (StoreOp op : ops) op.getCondition() ? emitConditionalStore(op, slot) : emitStore(op, slot);
}

void TileEmitter::emitConditionalStore(StoreOp op, const Slot& slot) {
  Value condition = emitValue(op.getCondition(), slot);
  if (isa<VectorType>(condition.getType())) {
    if (countValidLanes(slot) < tiling.lanes)
      condition = builder.create<vector::ShuffleOp>(condition, condition,
                                                    getLaneRange(0, countValidLanes(slot)));
    condition = builder.create<vector::ReductionOp>(vector::CombiningKind::OR, condition);
  }
  // The tile caches what it emits, so these must lie outside the branch.
  Value value = emitValue(op.getValue(), slot);
  Value pointer = emitAddress(getAccess(op), slot);
  auto branch = builder.create<scf::IfOp>(condition);
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(branch.thenBlock());
  builder.create<LLVM::StoreOp>(value, pointer, getAlignment(value.getType()));
}

void TileEmitter::emitStore(StoreOp op, const Slot& slot) {
  const Access& access = getAccess(op);
  auto emitWrite = [&](Value value, int64_t lane) {
    Value pointer = emitAddress(access, slot, lane);
    if (auto combiner = op.getCombiner())
      value = combineValues(builder, *combiner, emitRead(access, value.getType(), pointer), value);
    builder.create<LLVM::StoreOp>(value, pointer, getAlignment(value.getType()));
  };
  Value value = emitValue(op.getValue(), slot);
  // No combining store is to a bfloat16 buffer.
  if (access.buffer.getType().getElementType().isBF16()) value = roundToBf16(value);
  if (!isVectorized(access.loops)) return emitWrite(value, 0);
  value = vectorize(value);
  int64_t validCount = countValidLanes(slot);
  if (access.getStride(*tiling.vectorLoop) == 1)
    return emitWrite(validCount == tiling.lanes ? value
                                                : builder.create<vector::ShuffleOp>(
                                                      value, value, getLaneRange(0, validCount)),
                     0);
  for (int64_t lane : seq(validCount))
    emitWrite(builder.create<vector::ExtractOp>(value, lane), lane);
}

//===- Reductions ----------------------------------------------------------------------------===//

Value TileEmitter::createAccumulator(ReduceOp op) {
  return vectorize(
      builder.create<arith::ConstantOp>(getIdentity(op.getCombiner(), op.getType())).getResult());
}

Value TileEmitter::accumulate(ReduceOp op, const Slot& slot, Value accumulator) {
  Value next;
  auto product = op.getInput().getDefiningOp<arith::MulFOp>();
  if (product && op.getCombiner() == Combiner::Add) {
    Value lhs = vectorize(emitValue(product.getLhs(), slot));
    next = builder.create<LLVM::FMulAddOp>(lhs, vectorize(emitValue(product.getRhs(), slot)),
                                           accumulator);
  } else if (auto dot = op.getInput().getDefiningOp<DotOp>()) {
    next = accumulateDot(dot, slot, accumulator);
  } else {
    next = combineValues(builder, op.getCombiner(), accumulator,
                         vectorize(emitValue(op.getInput(), slot)));
  }
  if (!isVectorized(info.serial) || countValidLanes(slot) == tiling.lanes) return next;
  SmallVector<int64_t> kept = getLaneRange(0, countValidLanes(slot));
  append_range(kept, getLaneRange(tiling.lanes + countValidLanes(slot), 2 * tiling.lanes));
  return builder.create<vector::ShuffleOp>(next, accumulator, kept);
}

Value TileEmitter::accumulateDot(DotOp op, const Slot& slot, Value accumulator) {
  std::array words{vectorize(emitValue(op.getLhs(), slot)),
                   vectorize(emitValue(op.getRhs(), slot))};
  Type type = accumulator.getType();
  if (tiling.hasDot) {
    auto pairs = VectorType::get(2 * tiling.lanes, builder.getBF16Type());
    SmallVector<Value> operands{accumulator};
    for (Value word : words) operands.push_back(builder.create<LLVM::BitcastOp>(pairs, word));
    return builder
        .create<LLVM::CallIntrinsicOp>(
            type, builder.getStringAttr("llvm.x86.avx512bf16.dpbf16ps.512"), operands)
        .getResult(0);
  }
  // As that instruction does: the high halves first, with a rounding after each sum.
  for (bool isHigh : {true, false}) {
    auto halves = map_to_vector(words, [&](Value both) -> Value {
      return builder.create<arith::BitcastOp>(
          type, isHigh ? Value(builder.create<arith::AndIOp>(both, emitWord(type, 0xFFFF0000)))
                       : builder.create<arith::ShLIOp>(both, emitWord(type, 16)));
    });
    accumulator = builder.create<LLVM::FMulAddOp>(halves[0], halves[1], accumulator);
  }
  return accumulator;
}

Value TileEmitter::reduceLanes(ReduceOp op, Value vector) {
  for (int64_t half = tiling.lanes / 2; half > 0; half /= 2) {
    Value low = builder.create<vector::ShuffleOp>(vector, vector, getLaneRange(0, half));
    Value high = builder.create<vector::ShuffleOp>(vector, vector, getLaneRange(half, 2 * half));
    vector = combineValues(builder, op.getCombiner(), low, high);
  }
  return builder.create<vector::ExtractOp>(vector, 0);
}

}  // namespace onnxc
