// The passes that turn a model's graph into training programs, in the order that they run.

include "mlir/Pass/PassBase.td"

def OnnxToLayer : Pass<"onnx-to-layer", "::mlir::ModuleOp"> {
  let summary = "Lowers @graph to @predict and, in training mode, to @train";
  let dependentDialects = ["layer::LayerDialect"];
  let options = [
    Option<"trains", "trains", "bool", "true", "Whether to make @train">,
    Option<"batch", "batch", "int64_t", "0", "The size of a symbolic batch; 0 for the default">,
    ListOption<"dims", "dims", "std::string", "NAME=N for each other symbolic dimension">,
    ListOption<"batchAxes", "batch-axes", "std::string", "NAME=K for inputs and outputs">,
    Option<"listsLayers", "lists-layers", "bool", "false", "Whether to record each node's shape">,
    Option<"allowsCustom", "allows-custom", "bool", "false",
           "Whether nodes of other domains call functions that the user links in">,
  ];
}

def LayerCanonicalize : Pass<"layer-canonicalize", "::mlir::ModuleOp"> {
  let summary = "Folds constants and views, and removes repeated and dead ops";
}

def LayerResolveBatch : Pass<"layer-resolve-batch", "::mlir::ModuleOp"> {
  let summary = "Finds each value's batch axis, rebatches, and masks padding rows in reductions";
  let options = [
    Option<"batch", "batch", "int64_t", "0", "Rows for a file of fixed size; 0 for the default">,
    Option<"addsRowProgram", "adds-row-program", "bool", "false",
           "Whether to make @predict.row, which reads and writes the first row alone">,
  ];
}

def LayerAddLora : Pass<"layer-add-lora", "::mlir::ModuleOp"> {
  let summary = "Redirects the gradient of each weight with a lora_rank to two low-rank factors";
}

def LayerAddDecode : Pass<"layer-add-decode", "::mlir::ModuleOp"> {
  let summary = "Gives a language model @decode, which runs one position with a KV cache";
}

def LayerPushSlices : Pass<"layer-push-slices", "::mlir::ModuleOp"> {
  let summary = "Computes only the position that a slice reads, as a classifier does its first token";
}

def LayerPackSequences : Pass<"layer-pack-sequences", "::mlir::ModuleOp"> {
  let summary = "Runs position-wise ops on the tokens that reach the results, moved to the front";
  let options = [
    Option<"minTailWeights", "min-tail-weights", "int64_t", "1 << 21",
           "The matmul weights after the last attention that justify a second packing">,
  ];
}

def LayerTileAttention : Pass<"layer-tile-attention", "::mlir::ModuleOp"> {
  let summary = "Makes attention divide by its sums last, and skip fully masked blocks";
  let options = [
    Option<"minQueries", "min-queries", "int64_t", "32", "A block's query count is a multiple">,
    Option<"maxBlocks", "max-blocks", "int64_t", "8", "Each block adds kernels">,
    Option<"maxFusedHeadSize", "max-fused-head-size", "int64_t", "0", "The limit of a fused kernel">,
    Option<"minRecomputedKeys", "min-recomputed-keys", "int64_t", "256", "Shorter rows are stored">,
  ];
}

def LayerAddLoss : Pass<"layer-add-loss", "::mlir::ModuleOp"> {
  let summary = "Makes @evaluate.L, @gradients.L and @step.L, which so far only compute the loss L";
  let options = [
    ListOption<"loss", "loss", "std::string", "The losses to sum, as --loss spells them">,
    ListOption<"lossWeights", "loss-weights", "double", "The weight of each, if not 1">,
    ListOption<"classAxis", "class-axis", "int64_t", "The axis of the classes, if it is given">,
    Option<"labelSmoothing", "label-smoothing", "double", "0", "For cross-entropy">,
    ListOption<"classWeights", "class-weights", "double", "For cross-entropy and bce">,
    Option<"rowWeights", "row-weights", "bool", "false", "Whether the data weighs each row">,
  ];
}

def LayerDifferentiate : Pass<"layer-differentiate", "::mlir::ModuleOp"> {
  let summary = "Makes @gradients.L and @step.L write the gradient of each parameter";
  let options = [
    Option<"inputs", "inputs", "bool", "false", "Whether @gradients.L writes the inputs' too">,
  ];
}

def LayerSplitExternalLoss : Pass<"layer-split-external-loss", "::mlir::ModuleOp"> {
  let summary = "Splits @gradients.external into @forward, @backward and @update";
}

def LayerAccumulateGradients : Pass<"layer-accumulate-gradients", "::mlir::ModuleOp"> {
  let summary = "Makes @step.L accumulate its gradients, and @update write their means";
  let options = [
    Option<"batches", "batches", "int64_t", "1", "How many steps the runtime takes for each update">,
  ];
}

def LayerApplyOptimizer : Pass<"layer-apply-optimizer", "::mlir::ModuleOp"> {
  let summary = "Makes @update, or else @step.L, apply its gradients instead of writing them";
  let options = [
    Option<"optimizer", "optimizer", "std::string", "\"adamw\"", "As --optimizer spells it">,
    Option<"clipNorm", "clip-norm", "double", "0", "The largest norm of all gradients; 0 for any">,
    ListOption<"settings", "settings", "std::string", "NAME=X for hyperparameters' defaults">,
    ListOption<"lrScales", "lr-scales", "std::string", "GLOB=X for learning-rate multipliers">,
    ListOption<"decayScales", "decay-scales", "std::string", "GLOB=X for weight-decay multipliers">,
  ];
}

def LayerMergeLora : Pass<"layer-merge-lora", "::mlir::ModuleOp"> {
  let summary = "Makes @step.L add the change in the LoRA factors' product to their weight";
}

def LayerAverageWeights : Pass<"layer-average-weights", "::mlir::ModuleOp"> {
  let summary = "Makes each update keep an average of the weights";
  let options = [
    Option<"kind", "kind", "std::string", "\"\"", "swa for equal weights, or ema">,
  ];
}

def LayerAddErrorChecks : Pass<"layer-add-error-checks", "::mlir::ModuleOp"> {
  let summary = "Makes each program report an error code, and a failed step change nothing";
  let options = [
    Option<"checkNodes", "check-nodes", "bool", "false", "Whether a step checks each node's result">,
    Option<"checkData", "check-data", "bool", "false",
           "Whether programs check their inputs and targets, which the host may not see">,
  ];
}

def LayerDecompose : Pass<"layer-decompose", "::mlir::ModuleOp"> {
  let summary = "Rewrites the ops that only the front end sees into the others";
}

def LayerRecompute : Pass<"layer-recompute", "::mlir::ModuleOp"> {
  let summary = "Gives the backward pass its own copy of each op that has `layer.recompute`";
  let options = [
    Option<"includesCheap", "includes-cheap", "bool", "false",
           "Whether to recompute large activations that are a few ops from saved ones, too">,
  ];
}

def LayerChunkLogits : Pass<"layer-chunk-logits", "::mlir::ModuleOp"> {
  let summary = "Computes a large vocabulary's logits, loss and gradient in chunks of rows";
  let options = [
    Option<"minClasses", "min-classes", "int64_t", "4096", "The smallest vocabulary to chunk">,
    Option<"minRows", "min-rows", "int64_t", "256", "Of a chunk; each rereads the weights">,
  ];
}
