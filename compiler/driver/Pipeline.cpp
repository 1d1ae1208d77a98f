// Lists the passes of Passes.td in order.
#include "compiler/driver/Pipeline.h"

#include "compiler/training/Optimizers.h"

namespace onnxc {

static void addTrainingPasses(OpPassManager& passes, const PipelineOptions& options) {
  bool isExternal = is_contained(options.loss.loss, "external");
  const layer::Optimizer* optimizer = layer::findOptimizer(options.update.optimizer);
  passes.addPass(createLayerDifferentiate({options.gradients.inputs || isExternal}));
  if (isExternal)
    passes.addPass(createLayerSplitExternalLoss());
  else if (optimizer && optimizer->needsAllData)
    passes.addPass(createLayerAccumulateGradients({std::numeric_limits<int64_t>::max()}));
  else if (options.accumulation.batches > 1 || options.isDistributed)
    passes.addPass(createLayerAccumulateGradients(options.accumulation));
  passes.addPass(createLayerApplyOptimizer(options.update));
  passes.addPass(createLayerMergeLora());
  if (!options.average.kind.empty()) passes.addPass(createLayerAverageWeights(options.average));
}

void addModelPasses(OpPassManager& passes, const PipelineOptions& options) {
  passes.addPass(createOnnxToLayer(options.lower));
  passes.addPass(createLayerCanonicalize());
  passes.addPass(createLayerResolveBatch({options.lower.batch, options.predictsOneRow}));
  passes.addPass(createLayerAddLora());
  passes.addPass(createLayerCanonicalize());  // Differentiation needs one read per parameter.
  if (options.generates) passes.addPass(createLayerAddDecode());
  passes.addPass(createLayerPushSlices());
  if (options.lower.trains) passes.addPass(createLayerAddLoss(options.loss));
  if (options.packsSequences) passes.addPass(createLayerPackSequences());
  passes.addPass(createLayerTileAttention(options.attention));
  passes.addPass(createLayerCanonicalize());
  if (options.lower.trains) addTrainingPasses(passes, options);
  passes.addPass(createLayerAddErrorChecks(options.guard));
  passes.addPass(createLayerDecompose());
  passes.addPass(createLayerCanonicalize());
  passes.addPass(createLayerRecompute(options.recomputation));
  passes.addPass(createLayerChunkLogits(options.logits));
}

}  // namespace onnxc
