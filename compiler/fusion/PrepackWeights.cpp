// `kernel-prepack`: a nest that reads only weights that no program writes, such as the transposed
// copy of a frozen matrix or the scale of a frozen normalization, gives the same result in every
// run. It moves to @prepare, which the runtime runs when those weights are set.
#include "compiler/fusion/PrepackWeights.h"

#include "compiler/fusion/FusionPasses.h"
#include "dialects/kernel/Nest.h"
#include "dialects/layer/Module.h"

using namespace onnxc::kernel;

namespace onnxc {

#define GEN_PASS_DEF_KERNELPREPACK
#include "compiler/fusion/FusionPasses.h.inc"

namespace {

BufferOp getBufferOp(Value value) { return value.getDefiningOp<BufferOp>(); }

class Prepacker {
 public:
  explicit Prepacker(ModuleOp module)
      : module(module),
        builder(module.getContext()),
        constantGlobals(findConstantGlobals(module)) {}

  void run() {
    for (auto program : to_vector(module.getOps<func::FuncOp>())) {
      for (NestOp nest : to_vector(program.getOps<NestOp>()))
        if (isConstantNest(NestInfo(nest))) hoistNest(nest);
      for (auto buffer : make_early_inc_range(program.getOps<BufferOp>()))
        if (buffer->use_empty()) buffer.erase();
    }
  }

 private:
  /// A fill reads nothing, and is cheaper to repeat than to keep.
  bool isConstantNest(const NestInfo& info) const {
    auto isHoistable = [&](const Access& access) {
      FlatSymbolRefAttr global = getBufferOp(access.buffer).getGlobalAttr();
      if (!access.isStore()) return constantGlobals.contains(global);
      return !global && all_of(access.buffer.getUsers(), [&](Operation* user) {
        return isa<LoadOp>(user) || user->getParentOp() == info.nest;
      });
    };
    return !info.accesses.front().isStore() && all_of(info.accesses, isHoistable);
  }

  /// Equivalent nests of different programs share one result.
  void hoistNest(NestOp nest) {
    NestInfo info(nest);
    SmallVector<NestOp>& candidates =
        hoistedNests[getBufferOp(info.accesses.front().buffer).getGlobalAttr()];
    if (any_of(candidates, [&](NestOp other) { return reuseResults(nest, other); }))
      return nest.erase();

    if (!builder.getBlock()) createProgram();
    IRMapping buffers;
    for (const Access& access : info.accesses) {
      BufferOp buffer = getBufferOp(access.buffer);
      if (!buffer.getGlobal()) buffer.setGlobalAttr(declareGlobal(buffer));
      if (!buffers.contains(access.buffer))
        buffers.map(buffer.getResult(), getPrepackBuffer(buffer));
    }
    candidates.push_back(cast<NestOp>(builder.clone(*nest, buffers)));
    nest.erase();
  }

  /// If `other` is equivalent, redirects the results of `nest` to its results.
  static bool reuseResults(NestOp nest, NestOp other) {
    DenseMap<Value, Value> equivalents;
    SmallVector<std::pair<BufferOp, FlatSymbolRefAttr>> results;
    auto matchOperands = [&](Value value, Value otherValue) {
      BufferOp buffer = getBufferOp(value);
      if (!buffer || !getBufferOp(otherValue))
        return success(equivalents.lookup(value) == otherValue);
      FlatSymbolRefAttr global = getBufferOp(otherValue).getGlobalAttr();
      if (buffer.getGlobal()) return success(buffer.getGlobalAttr() == global);
      results.emplace_back(buffer, global);
      return success(value.getType() == otherValue.getType() &&
                     equivalents.try_emplace(value, otherValue).first->second == otherValue);
    };
    if (!OperationEquivalence::isEquivalentTo(
            nest, other, matchOperands,
            [&](Value value, Value otherValue) { equivalents[value] = otherValue; },
            OperationEquivalence::IgnoreLocations))
      return false;
    for (auto [buffer, global] : results) buffer.setGlobalAttr(global);
    return true;
  }

  void createProgram() {
    builder.setInsertionPoint(
        layer::addProgram(module, layer::ProgramKind::Prepare).front().getTerminator());
  }

  Value getPrepackBuffer(BufferOp buffer) {
    Value& shared = prepackBuffers[buffer.getGlobalAttr()];
    return shared = shared ? shared : builder.clone(*buffer)->getResult(0);
  }

  FlatSymbolRefAttr declareGlobal(BufferOp buffer) {
    MemRefType type = buffer.getType();
    std::string name = "prepared." + std::to_string(++globalCount);
    auto info =
        layer::TensorInfoAttr::get(module.getContext(), name, layer::Role::Constant,
                                   RankedTensorType::get(type.getShape(), type.getElementType()));
    auto global =
        OpBuilder(*module.getOps<func::FuncOp>().begin())
            .create<GlobalOp>(buffer.getLoc(), name, type, info,
                              builder.getDenseI64ArrayAttr({type.getNumElements(), 1}), nullptr);
    return cast<FlatSymbolRefAttr>(*constantGlobals.insert(FlatSymbolRefAttr::get(global)).first);
  }

  ModuleOp module;
  OpBuilder builder;  // At the end of @prepare, once there is one.
  DenseSet<Attribute> constantGlobals;
  DenseMap<Attribute, SmallVector<NestOp>> hoistedNests;  // By the first global that each reads.
  DenseMap<Attribute, Value> prepackBuffers;
  int64_t globalCount = 0;
};

struct PrepackPass : impl::KernelPrepackBase<PrepackPass> {
  void runOnOperation() override { Prepacker(getOperation()).run(); }
};

}  // namespace

DenseSet<Attribute> findConstantGlobals(ModuleOp module) {
  DenseSet<Attribute> constantGlobals;
  if (layer::getTypedAttr<layer::NoPrepackAttr>(module)) return constantGlobals;
  for (auto global : module.getOps<GlobalOp>()) {
    using enum layer::Role;
    if (is_contained({Parameter, Frozen, Statistic, Constant}, global.getInfo().getRole()))
      constantGlobals.insert(FlatSymbolRefAttr::get(global));
  }
  module.walk([&](StoreOp store) {
    constantGlobals.erase(getBufferOp(store.getBuffer()).getGlobalAttr());
  });
  return constantGlobals;
}

}  // namespace onnxc
