// `cpu-pair-bf16`: two adjacent bfloat16 elements become one 32-bit word, in a view of their
// buffer. It runs after `kernel-plan`, since no earlier pass knows that two buffers can share
// memory.
#include "codegen/cpu/CpuPasses.h"
#include "dialects/kernel/Nest.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {

#define GEN_PASS_DEF_CPUPAIRBF16
#include "codegen/cpu/CpuPasses.h.inc"

namespace {

bool isBf16Buffer(TypedValue<MemRefType> buffer) {
  return buffer.getType().getElementType().isBF16();
}

/// Whether an access at `first` is to the low half of a word.
bool startsWord(const Access& access, const Index& first) {
  auto load = dyn_cast<LoadOp>(access.op);
  return isBf16Buffer(access.buffer) && access.getSymbols().empty() &&
         !(load && load.getSpeculative()) && first % 2 == Index(0);
}

Value createWordView(Value buffer) {
  OpBuilder builder(buffer.getDefiningOp());
  auto type = cast<MemRefType>(buffer.getType());
  Value view = builder.clone(*buffer.getDefiningOp())->getResult(0);
  view.setType(type.clone({divideCeilSigned(type.getNumElements(), 2)}, builder.getI32Type()));
  return view;
}

/// The last loop of a matmul, if it walks a word of each operand, becomes a `kernel.dot`.
void pairOperands(const NestInfo& info) {
  int64_t loop = info.getNumLoops() - 1;
  constexpr int64_t matmulOpCount = 3;
  auto walksWord = [&](const Access* operand) {
    return (operand->loops & info.serial & ~getLoopBit(loop)) && operand->getStride(loop) == 1 &&
           startsWord(*operand, operand->indices[0] - Index::makeLoop(loop, 2));
  };
  if (!info.isSerial(loop) || info.extents[loop] != 2 || !all_of(info.matmulOperands, walksWord) ||
      count_if(info.getBody(), [&](Operation& op) {
        return info.getLoops(&op) & getLoopBit(loop);
      }) != matmulOpCount)
    return;
  ReduceOp sum = info.reductions[0];
  Operation* multiply = sum.getInput().getDefiningOp();
  ImplicitLocOpBuilder builder(sum.getLoc(), sum);
  auto words = map_to_vector(info.matmulOperands, [&](const Access* operand) -> Value {
    Index word = (operand->indices[0] - Index::makeLoop(loop, 2)) / 2;
    return builder.create<LoadOp>(builder.getI32Type(), createWordView(operand->buffer),
                                  toAffineMap(word, builder.getContext()), ValueRange{});
  });
  sum.getInputMutable().set(builder.create<DotOp>(words[0], words[1]));
  multiply->erase();
  for (const Access* operand : info.matmulOperands) operand->op->erase();
  NestOp nest = info.nest;
  nest.setSerial(to_vector(nest.getSerial().drop_back()));
}

/// The two stores of a nest that interleaves rows become one.
void pairStores(const NestInfo& info) {
  auto stores = filter_to_vector(make_pointer_range(info.accesses),
                                 [](const Access* access) { return access->isStore(); });
  if (stores.size() != 2 || !startsWord(*stores[0], stores[0]->indices[0]) ||
      stores[1]->indices[0] != stores[0]->indices[0] + 1 ||
      stores[1]->buffer != stores[0]->buffer || count_if(info.accesses, [&](const Access& access) {
                                                  return access.buffer == stores[0]->buffer;
                                                }) != 2)
    return;
  ImplicitLocOpBuilder builder(stores[1]->op->getLoc(), stores[1]->op);
  auto halves = map_to_vector(stores, [&](const Access* store) -> Value {
    Value value = cast<StoreOp>(store->op).getValue();
    if (auto load = value.getDefiningOp<LoadOp>(); !load || !isBf16Buffer(load.getBuffer()))
      value = builder.create<arith::ExtFOp>(
          builder.getF32Type(),
          builder.create<arith::TruncFOp>(builder.getBF16Type(), value).getResult());
    return builder.create<arith::BitcastOp>(builder.getI32Type(), value);
  });
  Value low = builder.create<arith::ShRUIOp>(
      halves[0], builder.create<arith::ConstantOp>(builder.getI32IntegerAttr(16)));
  builder.create<StoreOp>(
      createWordView(stores[0]->buffer), builder.create<arith::OrIOp>(low, halves[1]),
      toAffineMap(stores[0]->indices[0] / 2, builder.getContext()), ValueRange{}, nullptr);
  for (const Access* store : stores) store->op->erase();
}

struct PairBf16Pass : impl::CpuPairBf16Base<PairBf16Pass> {
  void runOnOperation() override {
    getOperation().walk([](NestOp nest) {
      NestInfo info(nest);
      info.matmulOperands.empty() ? pairStores(info) : pairOperands(info);
    });
  }
};

}  // namespace
}  // namespace onnxc::cpu
