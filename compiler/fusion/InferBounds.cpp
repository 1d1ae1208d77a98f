// `kernel-infer-bounds`: lets nests skip padding. Every program is correct without this pass: it
// starts from the `layer.prefix_mask`s that the program computes anyway, and proves two things.
//
// Forwards, that a value is zero beyond a limit, as the gradients of padding rows are. A sum can
// stop there. Backwards, that nothing reads a buffer beyond a limit, so its writer can stop there.
#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Combine.h"
#include "dialects/kernel/Limit.h"
#include "dialects/layer/Module.h"
#include "mlir/IR/Matchers.h"

using namespace onnxc::kernel;

namespace onnxc {

#define GEN_PASS_DEF_KERNELINFERBOUNDS
#include "compiler/fusion/FusionPasses.h.inc"

namespace {

/// The points where a value may be nonzero, or may be needed: those within all of the limits.
struct Support {
  Limits limits;
  bool isEmpty = false;

  bool isWithin(const Limit& limit) const {
    return isEmpty || any_of(limits, [&](const Limit& own) { return own.implies(limit); });
  }
  Support intersect(const Support& other) const {
    Support both{limits, isEmpty || other.isEmpty};
    for (const Limit& limit : other.limits)
      if (!both.isWithin(limit)) both.limits.push_back(limit);
    return both;
  }
  Support unite(const Support& other) const {
    if (isEmpty) return other;
    return {filter_to_vector<1>(limits, [&](const Limit& limit) { return other.isWithin(limit); })};
  }
  Support dropLoops(LoopSet loops) const {
    auto isKept = [&](const Limit& limit) {
      return !(limit.getLoops() & loops) && !limit.hasSymbols();
    };
    return {filter_to_vector<1>(limits, isKept), isEmpty};
  }
};

const Support emptySupport{.isEmpty = true};

/// The union of the supports of a buffer's stores, or of its loads, in terms of the buffer's axes.
class BufferSupports {
 public:
  void addAccess(Value buffer, Indices indices, Support support) {
    // Only the first accesses propose limits, since a recurrence's buffer has thousands.
    constexpr size_t maxProposingAccesses = 16;
    if (support.isEmpty) return;
    auto& [common, earlier] = buffers[buffer];
    llvm::erase_if(
        common, [&](const Limit& limit) { return !support.isWithin(limit.substitute(indices)); });
    if (earlier.size() == maxProposingAccesses) return;
    for (const Limit& limit : support.limits) {
      std::optional<Limit> candidate =
          limit.invert(indices, cast<MemRefType>(buffer.getType()).getShape());
      if (candidate && !is_contained(common, *candidate) && all_of(earlier, [&](const auto& other) {
            return other.second.isWithin(candidate->substitute(other.first));
          }))
        common.push_back(*candidate);
    }
    earlier.emplace_back(std::move(indices), std::move(support));
  }

  Support getSupport(Value buffer, ArrayRef<Index> indices) {
    return {map_to_vector<1>(buffers[buffer].common,
                             [&](const Limit& limit) { return limit.substitute(indices); })};
  }

 private:
  struct Accesses {
    Limits common;
    SmallVector<std::pair<Indices, Support>, 0> earlier;
  };
  DenseMap<Value, Accesses> buffers;
};

class BoundInference {
 public:
  BoundInference(func::FuncOp program, int64_t minPoints)
      : program(program), minPoints(minPoints) {}

  void run() {
    addExternalAccesses();
    auto nests = to_vector(program.getOps<NestOp>());
    for (NestOp nest : nests) inferNonzeros(nest);
    for (NestOp nest : llvm::reverse(nests)) inferNeeds(nest);
  }

 private:
  /// The runtime reads only an output's valid rows and positions, but all of any other global.
  void addExternalAccesses() {
    auto module = program->getParentOfType<ModuleOp>();
    SymbolTable globals(module);
    for (BufferOp buffer : to_vector(program.getOps<BufferOp>())) {
      if (!buffer.getGlobal() && none_of(buffer->getUsers(), llvm::IsaPred<CallOp>)) continue;
      Indices axes = makeLoopIndices(buffer.getType().getShape());
      Support read;
      auto addLimit = [&](StringRef count, int64_t axis) {
        if (auto scalar = globals.lookup<GlobalOp>(count))
          read.limits.push_back({getGlobalBuffer(scalar), axes[axis]});
      };
      auto global = globals.lookup<GlobalOp>(buffer.getGlobal().value_or(""));
      if (global && global.getInfo().getRole() == layer::Role::Output) {
        if (layer::getBatchSize(module) > 1) addLimit("rows", 0);
        if (int64_t axis = global.getInfo().getLengthAxis()) addLimit("length", axis);
      }
      nonzeroBuffers.addAccess(buffer, axes, {});
      neededBuffers.addAccess(buffer, axes, read);
    }
  }

  Value getGlobalBuffer(GlobalOp global) {
    for (BufferOp buffer : program.getOps<BufferOp>())
      if (buffer.getGlobal() == global.getSymName()) return buffer;
    return OpBuilder::atBlockBegin(&program.front())
        .create<BufferOp>(program.getLoc(), global.getType(), FlatSymbolRefAttr::get(global),
                          nullptr);
  }

  /// An op's indices, with the symbols numbered across the program so that they can be compared.
  template <typename Op>
  Indices getComparableIndices(Op op) {
    return map_to_vector<4>(getIndices(op), [&](const Index& index) {
      return index.substitute([&](Index::Atom atom) {
        if (atom.kind == Index::Atom::Symbol)
          atom.number =
              symbolNumbers.try_emplace(op.getSymbols()[atom.number], symbolNumbers.size())
                  .first->second;
        return Index(atom);
      });
    });
  }

  //===- Forwards -----------------------------------------------------------------------------===//

  /// See `emitIsBelow`.
  std::optional<Limit> matchLimit(Operation* op) {
    auto compare = dyn_cast<arith::CmpIOp>(op);
    if (!compare || compare.getPredicate() != arith::CmpIPredicate::slt) return std::nullopt;
    auto index = compare.getLhs().getDefiningOp<IndexOp>();
    auto narrowed = compare.getRhs().getDefiningOp<arith::TruncIOp>();
    auto count = narrowed ? narrowed.getIn().getDefiningOp<LoadOp>() : nullptr;
    if (!index || !count || count.getSpeculative() || count.getBuffer().getType().getRank() > 1)
      return std::nullopt;
    Indices selector = getComparableIndices(count);
    return Limit{count.getBuffer(), getComparableIndices(index)[0],
                 selector.empty() ? Index() : selector[0]};
  }

  /// It takes 0 · x to be 0, so a NaN in padding no longer spreads.
  Support findNonzeros(Operation* op, LoopSet serialLoops) {
    if (std::optional<Limit> limit = matchLimit(op)) return {{*limit}};
    if (matchPattern(op, m_Zero()) || matchPattern(op, m_AnyZeroFloat())) return emptySupport;
    auto in = [&](unsigned number) { return nonzeros.lookup(op->getOperand(number)); };
    return TypeSwitch<Operation*, Support>(op)
        .Case([&](LoadOp load) {
          return nonzeroBuffers.getSupport(load.getBuffer(), getComparableIndices(load));
        })
        .Case<arith::NegFOp, arith::DivFOp, arith::SIToFPOp>([&](auto) { return in(0); })
        .Case<arith::MulFOp, arith::MulIOp, arith::AndIOp>(
            [&](auto) { return in(0).intersect(in(1)); })
        .Case<arith::AddFOp, arith::SubFOp, arith::AddIOp, arith::OrIOp>(
            [&](auto) { return in(0).unite(in(1)); })
        .Case<math::FmaOp, arith::SelectOp>(
            [&](auto) { return in(0).intersect(in(1)).unite(in(2)); })
        .Case([&](arith::CmpIOp compare) {
          return compare.getPredicate() == arith::CmpIPredicate::ne ? in(0).unite(in(1))
                                                                    : Support();
        })
        .Case([&](ReduceOp reduce) {
          return reduce.getCombiner() == Combiner::Add ? in(0).dropLoops(serialLoops) : Support();
        })
        .Default(Support());
  }

  void inferNonzeros(NestOp nest) {
    LoopSet serialLoops = ~(getLoopBit(std::ssize(nest.getParallel())) - 1);
    for (Operation& op : *nest.getBody()) {
      if (auto store = dyn_cast<StoreOp>(op)) {
        nonzeroBuffers.addAccess(store.getBuffer(), getComparableIndices(store),
                                 nonzeros.lookup(store.getValue()));
        lastWriters[store.getBuffer()] = nest;
      } else if (op.getNumResults() == 1) {
        Support support = findNonzeros(&op, serialLoops);
        if (support.isEmpty || !support.limits.empty()) nonzeros[op.getResult(0)] = support;
      }
    }
  }

  //===- Backwards ----------------------------------------------------------------------------===//

  /// The points where `value` may differ from the identity of `combiner`.
  Support findContributions(Value value, Combiner combiner) {
    if (combiner == Combiner::Add) return nonzeros.lookup(value);
    auto select = value.getDefiningOp<arith::SelectOp>();
    Attribute fill;
    bool isMasked = combiner != Combiner::Replace && select &&
                    matchPattern(select.getFalseValue(), m_Constant(&fill)) &&
                    fill == getIdentity(combiner, value.getType());
    return isMasked ? nonzeros.lookup(select.getCondition()) : Support();
  }

  Support findNeeds(StoreOp store) {
    return neededBuffers.getSupport(store.getBuffer(), getComparableIndices(store));
  }

  Limits chooseBounds(const NestInfo& info) {
    Support parallel = emptySupport, serial = emptySupport;
    for (ReduceOp reduce : info.reductions)
      serial = serial.unite(findContributions(reduce.getInput(), reduce.getCombiner()));
    for (StoreOp store : info.getBody().getOps<StoreOp>()) {
      parallel = parallel.unite(findNeeds(store).dropLoops(info.serial));
      if (std::optional<Combiner> combiner = store.getCombiner())
        serial = serial.unite(findContributions(store.getValue(), *combiner));
      else if (info.getLoops(store) & info.serial)
        serial = serial.unite(findNeeds(store));
    }
    Limits bounds = parallel.limits;
    for (const Limit& limit : serial.limits)
      if (limit.getLoops() & info.serial) bounds.push_back(limit);
    llvm::erase_if(bounds, [&](const Limit& limit) {
      Operation* writer = lastWriters.lookup(limit.counts);
      return limit.hasSymbols() || !limit.index.getLoops() ||
             (writer && !writer->isBeforeInBlock(info.nest));
    });
    return bounds;
  }

  void inferNeeds(NestOp nest) {
    NestInfo info(nest);
    Support bounds{chooseBounds(info)};
    DenseMap<Value, Support> needs;
    for (Operation& op : llvm::reverse(info.getBody())) {
      auto store = dyn_cast<StoreOp>(op);
      Support need = store ? findNeeds(store) : needs.lookup_or(op.getResult(0), emptySupport);
      if (isa<ReduceOp>(op) || (store && store.getCombiner())) need = need.dropLoops(info.serial);
      if (auto load = dyn_cast<LoadOp>(op))
        neededBuffers.addAccess(load.getBuffer(), getComparableIndices(load),
                                need.intersect(bounds));
      for (OpOperand& operand : op.getOpOperands()) {
        bool isSelected = isa<arith::SelectOp>(op) && operand.getOperandNumber() == 1;
        Support& total = needs.try_emplace(operand.get(), emptySupport).first->second;
        total = total.unite(isSelected ? need.intersect(nonzeros.lookup(op.getOperand(0))) : need);
      }
    }
    // A bound reads its count even for a row that another bound may skip.
    for (const Limit& limit : bounds.limits)
      neededBuffers.addAccess(limit.counts, {limit.selector}, {});
    if (!bounds.limits.empty()) applyBounds(info, bounds);
  }

  void applyBounds(const NestInfo& info, const Support& bounds) {
    // Where the bounds hold, so do the masks that they came from.
    for (auto select : info.getBody().getOps<arith::SelectOp>())
      if (std::optional<Limit> limit = matchLimit(select.getCondition().getDefiningOp());
          limit && bounds.isWithin(*limit))
        select.replaceAllUsesWith(select.getTrueValue());
    for (Operation& op : make_early_inc_range(llvm::reverse(info.getBody())))
      if (op.use_empty() && !isa<StoreOp>(op)) op.erase();

    for (const Limit& limit : bounds.limits) {
      bool masks = limit.getLoops() & info.serial;
      if (!masks && info.countPoints(info.parallel | info.serial) < minPoints) continue;
      limit.addBound(info.nest, masks);
    }
  }

  func::FuncOp program;
  int64_t minPoints;
  BufferSupports nonzeroBuffers, neededBuffers;
  DenseMap<Value, Support> nonzeros;
  DenseMap<Value, Operation*> lastWriters;
  DenseMap<Value, int64_t> symbolNumbers;
};

struct InferBoundsPass : impl::KernelInferBoundsBase<InferBoundsPass> {
  using Base::Base;

  void runOnOperation() override {
    for (auto program : getOperation().getOps<func::FuncOp>())
      BoundInference(program, minPoints).run();
  }
};

}  // namespace
}  // namespace onnxc
