// `layer-average-weights`: keeps an average of each weight, as PyTorch's `AveragedModel` does.
#include "compiler/Passes.h"
#include "compiler/training/GlobalTable.h"
#include "dialects/layer/Math.h"
#include "runtime/abi/Abi.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERAVERAGEWEIGHTS
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

struct AveragePass : impl::LayerAverageWeightsBase<AveragePass> {
  using LayerAverageWeightsBase::LayerAverageWeightsBase;

  void runOnOperation() override {
    GlobalTable globals(getOperation());
    auto weights = filter_to_vector(getOperation().getOps<GlobalOp>(), isTrainedWeight);
    for (Block* program : getUpdatingPrograms(getOperation())) {
      DenseMap<GlobalOp, WriteOp> writes;
      for (WriteOp write : program->getOps<WriteOp>()) writes[globals.getAccessed(write)] = write;
      Appender end(*program, "average");
      Builder& builder = end.builder;
      end.ops.setInsertionPointToStart(program);
      Tensor count = toFloat(builder.read(globals.getRuntimeScalar("step")) + 1) -
                     builder.read(globals.declareHyperparameter("average_start", 0));
      Tensor rate = kind == "swa"
                        ? 1 / count
                        : 1 - builder.read(globals.declareHyperparameter("average_decay", 0.999));
      rate = select(count > 1, rate, 1);

      for (GlobalOp weight : weights) {
        WriteOp write = writes.lookup(weight);
        end.ops.setInsertionPoint(write ? write : program->getTerminator());
        Tensor latest = write ? builder.wrap(write.getValue()) : builder.read(weight);
        GlobalOp average = globals.declareLike(abi::resultPrefix, weight, Role::OptimizerState);
        Tensor old = builder.read(average);
        builder.write(average, select(rate < 1, old + rate * (latest - old), latest));
      }
    }
  }
};

}  // namespace
}  // namespace onnxc
