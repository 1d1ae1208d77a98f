// Propagates the precision that each value needs through a program's nests and buffers.
#include "codegen/Bf16Storage.h"

#include <deque>

using namespace onnxc::kernel;

namespace onnxc {
namespace {

/// A smaller buffer stays in L2, and its size costs no time.
constexpr int64_t minRoundedElements = 1 << 16;

/// The precision that a value calls for. That of an op is the highest of its operands'.
enum class Need : uint8_t { Any, Bf16, Fp32 };

MemRefType getBf16Type(Value buffer) {
  return cast<MemRefType>(
      cast<MemRefType>(buffer.getType()).clone(BFloat16Type::get(buffer.getContext())));
}

class Bf16Storage {
 public:
  Bf16Storage(func::FuncOp program, Bf16Loads loads)
      : program(program),
        operandLoads(std::move(loads.operands)),
        exactLoads(std::move(loads.exact)) {
    for (NestOp nest : program.getOps<NestOp>()) findExactLoads(nests.emplace_back(nest));
  }

  void run() {
    for (BufferOp buffer : program.getOps<BufferOp>())
      if (isPlainTemporary(buffer) && buffer.getType().getNumElements() >= minRoundedElements &&
          !needsExactValues(buffer))
        rounded.insert(buffer);
    // The steps of a recurrence read parts of a buffer before all of it is written.
    for (size_t before = 0; before != rounded.size();) {
      before = rounded.size();
      for (const NestInfo& info : nests) propagateNeeds(info);
    }
    for (BufferOp buffer : to_vector(program.getOps<BufferOp>())) {
      if (!buffer.getType().getElementType().isF32()) continue;
      auto loads = filter_to_vector(buffer->getUsers(), llvm::IsaPred<LoadOp>);
      auto operands =
          filter_to_vector(loads, [&](Operation* op) { return operandLoads.contains(op); });
      if (isPlainTemporary(buffer) && (operands.size() == loads.size() ||
                                       (rounded.contains(buffer) && needs[buffer] == Need::Bf16)))
        buffer.getResult().setType(getBf16Type(buffer));
      else if (!operands.empty() && isPlainTemporary(buffer))
        duplicateStores(buffer, operands);
    }
  }

 private:
  static bool isPlainTemporary(BufferOp buffer) {
    return !buffer.getGlobal() && buffer.getType().getElementType().isF32() &&
           all_of(buffer->getUsers(), [](Operation* user) {
             auto store = dyn_cast<StoreOp>(user);
             return isa<LoadOp>(user) || (store && !store.getCombiner() && !store.getCondition());
           });
  }

  /// The gradient of a maximum finds its operand by equality, which fails if only one side has been
  /// rounded. A nest that computes the maximum itself is safe.
  void findExactLoads(const NestInfo& info) {
    DenseSet<Operation*> compared;
    for (Operation& op : llvm::reverse(info.getBody())) {
      auto comparison = dyn_cast<arith::CmpFOp>(op);
      bool isEquality = comparison && comparison.getLhs() != comparison.getRhs() &&
                        is_contained({arith::CmpFPredicate::OEQ, arith::CmpFPredicate::UNE},
                                     comparison.getPredicate()) &&
                        none_of(op.getOperands(), [](Value x) {
                          return isa<arith::ConstantOp, ReduceOp>(x.getDefiningOp());
                        });
      if (!isEquality && !compared.contains(&op)) continue;
      if (isa<LoadOp>(op)) exactLoads.insert(&op);
      for (Value operand : op.getOperands()) compared.insert(operand.getDefiningOp());
    }
  }

  /// Partial sums are among them: nothing reads those but their total.
  bool needsExactValues(BufferOp buffer) const {
    auto loads = llvm::make_filter_range(buffer->getUsers(), llvm::IsaPred<LoadOp>);
    return any_of(loads, [&](Operation* load) { return exactLoads.contains(load); }) ||
           all_of(loads, [](Operation* load) { return isPartialSum(load); });
  }

  static bool isPartialSum(Operation* load) {
    auto total = load->hasOneUse() ? dyn_cast<ReduceOp>(*load->user_begin()) : nullptr;
    return total && total.getCombiner() == Combiner::Add;
  }

  void propagateNeeds(const NestInfo& info) {
    bool isMatmul = !info.matmulOperands.empty() || !info.contractions.empty();
    LoopSet allLoops = isMatmul ? info.parallel : info.parallel | info.serial;
    for (Operation& op : info.getBody()) {
      // What repeats along a loop, as a bias does, takes the precision of what it meets.
      bool isFullSize = (info.getLoops(&op) & allLoops) == allLoops;
      Need need = Need::Any;
      for (Value operand : op.getOperands())
        if (operand.getType().isF32()) need = std::max(need, needs.lookup(operand));
      if (auto store = dyn_cast<StoreOp>(op)) {
        needs[store.getBuffer()] = std::max(needs.lookup(store.getBuffer()), need);
        if (need == Need::Fp32) rounded.erase(store.getBuffer());
        continue;
      }
      if (auto load = dyn_cast<LoadOp>(op))
        need = needs.lookup(load.getBuffer()) == Need::Bf16 ? Need::Bf16
               : isFullSize                                 ? Need::Fp32
                                                            : Need::Any;
      else if (auto reduce = dyn_cast<ReduceOp>(op))
        need = isMatmul ? (isFullSize ? Need::Bf16 : Need::Any)
               : reduce.getCombiner() != Combiner::Add ||
                       isa<LoadOp>(reduce.getInput().getDefiningOp())
                   ? need
                   : Need::Any;
      else if (isa<arith::SIToFPOp>(op))
        need = Need::Fp32;
      needs[op.getResult(0)] = need;
    }
  }

  /// The nests that write the buffer also write a rounded copy, for these loads.
  static void duplicateStores(BufferOp buffer, ArrayRef<Operation*> loads) {
    Value copy =
        OpBuilder(buffer).create<BufferOp>(buffer.getLoc(), getBf16Type(buffer), nullptr, nullptr);
    for (Operation* load : loads) cast<LoadOp>(load).getBufferMutable().set(copy);
    for (Operation* store : filter_to_vector(buffer->getUsers(), llvm::IsaPred<StoreOp>))
      cast<StoreOp>(OpBuilder(store).clone(*store)).getBufferMutable().set(copy);
  }

  func::FuncOp program;
  std::deque<NestInfo> nests;
  DenseSet<Operation*> operandLoads, exactLoads;
  DenseSet<Value> rounded;
  DenseMap<Value, Need> needs;  ///< Of scalars, and of buffers by what is stored in them.
};

Value convertBuffer(Value buffer, Operation* user) {
  MLIRContext* context = user->getContext();
  ImplicitLocOpBuilder builder(NameLoc::get(StringAttr::get(context, "bf16")), user);
  MemRefType type = getBf16Type(buffer);
  Value copy = builder.create<BufferOp>(type, nullptr, nullptr);
  builder.setInsertionPointToEnd(createNest(builder, builder.getLoc(), type.getShape()).getBody());
  AffineMap position = toAffineMap(makeLoopIndices(type.getShape()), context);
  Value element = builder.create<LoadOp>(builder.getF32Type(), buffer, position, ValueRange{});
  builder.create<StoreOp>(copy, element, position, ValueRange{}, nullptr);
  return copy;
}

}  // namespace

void storeTemporariesInBf16(func::FuncOp program, Bf16Loads loads) {
  Bf16Storage(program, std::move(loads)).run();
}

void convertOperandsToBf16(func::FuncOp program, const DenseSet<Operation*>& loads) {
  DenseMap<Value, Value> copies;
  for (Operation& step : program.front()) {
    step.walk([&](LoadOp load) {
      if (!loads.contains(load) || !load.getBuffer().getType().getElementType().isF32()) return;
      Value& copy = copies[load.getBuffer()];
      if (!copy) copy = convertBuffer(load.getBuffer(), &step);
      load.getBufferMutable().set(copy);
    });
    step.walk([&](StoreOp store) { copies.erase(store.getBuffer()); });
  }
}

}  // namespace onnxc
