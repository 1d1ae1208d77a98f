// `layer-accumulate-gradients`: makes a step accumulate its gradients, and `@update` average them.
//
// Each batch is weighted by its loss's divisor, so the mean is the gradient of one large batch.
#include "compiler/Passes.h"
#include "compiler/training/GlobalTable.h"
#include "dialects/layer/Math.h"
#include "runtime/abi/Abi.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERACCUMULATEGRADIENTS
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

struct AccumulatePass : impl::LayerAccumulateGradientsBase<AccumulatePass> {
  using LayerAccumulateGradientsBase::LayerAccumulateGradientsBase;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    GlobalTable globals(module);
    auto declareSum = [&](const char* name) {
      std::string symbol = fmt::format("{}_{}", abi::accumulatorPrefix, name);
      return globals.declare(symbol, symbol, Role::Runtime);
    };
    GlobalOp weightSum = declareSum("weight"), lossSum = declareSum("loss");
    GlobalOp stepCount = globals.getRuntimeScalar("part");
    llvm::MapVector<GlobalOp, GlobalOp> sums;  // The accumulator of each gradient.

    for (Block* step : getUpdatingPrograms(module)) {
      Appender end(*step, "accumulate");
      Builder& builder = end.builder;
      auto accumulate = [&](GlobalOp sum, Tensor addend) {
        builder.write(sum, builder.read(sum) + addend);
      };
      Tensor weight = builder.wrap(findWrite(*step, "loss_weight").getValue());
      accumulate(weightSum, weight);
      accumulate(lossSum, weight * builder.wrap(findWrite(*step, "loss").getValue()));
      accumulate(stepCount, builder.integer(1));
      for (WriteOp write : globals.getWrites(*step, Role::Gradient)) {
        GlobalOp gradient = globals.getAccessed(write);
        sums[gradient] = globals.declareLike(abi::accumulatorPrefix,
                                             globals.getLikeTarget(gradient), Role::Runtime);
        end.ops.setInsertionPoint(write);
        accumulate(sums[gradient], weight * builder.wrap(write.getValue()));
        write.erase();
      }
    }

    Appender update(addProgram(module, ProgramKind::Update).front(), getUpdateLocation(module));
    Builder& builder = update.builder;
    auto readAndReset = [&](GlobalOp sum) {
      Tensor value = builder.read(sum);
      builder.write(sum, fullLike(value, 0));
      return value;
    };
    readAndReset(stepCount);
    Tensor weight = readAndReset(weightSum);
    Tensor scale = 1 / select(weight > 0, weight, 1);
    auto means = map_to_vector(sums, [&](auto& sum) { return readAndReset(sum.second) * scale; });
    // The steps have already reported their losses.
    builder.write(globals.getRuntimeScalar("loss_weight"), builder.full(0));
    builder.write(globals.getRuntimeScalar("loss"), readAndReset(lossSum) * scale);
    for (auto [sum, mean] : zip(sums, means)) builder.write(sum.first, mean);
    setTypedAttr<AccumulationAttr>(module, batches.getValue());
  }
};

}  // namespace
}  // namespace onnxc
