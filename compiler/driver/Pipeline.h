// The order of the passes from an imported graph to the `layer` programs that a target compiles.
#pragma once

#include "compiler/Passes.h"

namespace onnxc {

struct PipelineOptions {
  OnnxToLayerOptions lower;
  LayerTileAttentionOptions attention;
  LayerAddLossOptions loss;
  LayerDifferentiateOptions gradients;
  LayerAccumulateGradientsOptions accumulation;
  LayerApplyOptimizerOptions update;
  LayerAverageWeightsOptions average;
  LayerAddErrorChecksOptions guard;
  LayerRecomputeOptions recomputation;
  LayerChunkLogitsOptions logits;
  bool isDistributed = false;
  bool predictsOneRow = false;
  bool generates = false;
  bool packsSequences = false;
};

void addModelPasses(OpPassManager& passes, const PipelineOptions& options);

}  // namespace onnxc
