find_package(Protobuf REQUIRED CONFIG)
find_package(ONNX REQUIRED CONFIG)

add_subdirectory(driver)
add_subdirectory(fusion)

set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name Model EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
onnxc_add_generated_headers(onnxc_passes_generated)

onnxc_library(onnxc_import
  import/CanonicalizeDropout.cpp import/ExportDefects.cpp import/ExportModes.cpp
  import/ExternalTensors.cpp import/GradientAnnotations.cpp import/GraphTranslator.cpp
  import/Import.cpp import/ImportPreprocessing.cpp import/KerasRestoration.cpp
  import/ModelSerialization.cpp import/ProtoGraph.cpp import/ProtoTensor.cpp
  import/RoleAssignment.cpp import/RoleInference.cpp import/TorchMetadata.cpp import/TorchNames.cpp
  import/TorchSignature.cpp import/TrainableSelection.cpp import/TrainingGraph.cpp
  import/WeightInitializers.cpp import/WeightTying.cpp import/WidenFloats.cpp
  LINK onnxc_onnx)
target_link_libraries(onnxc_import PRIVATE ONNX::onnx $<LINK_ONLY:protobuf::libprotobuf>)

onnxc_library(onnxc_batching
  batching/BatchAxisAnalysis.cpp batching/Rebatch.cpp batching/ResolveBatch.cpp batching/Vmap.cpp
  LINK onnxc_onnx)

onnxc_library(onnxc_autodiff
  autodiff/ActivationMatcher.cpp autodiff/GradientRewrites.cpp autodiff/GradientRules.cpp
  autodiff/ReverseMode.cpp
  LINK onnxc_kernel onnxc_layer)

onnxc_library(onnxc_transforms
  transforms/Canonicalize.cpp transforms/ChunkLogits.cpp transforms/Decompose.cpp
  transforms/IntervalAnalysis.cpp transforms/KvCacheDecode.cpp transforms/MatchAttention.cpp
  transforms/PushSlices.cpp transforms/Recompute.cpp transforms/Slicer.cpp
  transforms/TileAttention.cpp
  LINK onnxc_batching)

onnxc_library(onnxc_packing
  packing/AttentionMask.cpp packing/PackSequences.cpp packing/TokenAnalysis.cpp
  packing/TokenPacking.cpp
  LINK onnxc_transforms)

onnxc_library(onnxc_onnx_to_layer
  onnx_to_layer/ActivationOps.cpp onnx_to_layer/AttentionOps.cpp onnx_to_layer/ControlFlowOps.cpp
  onnx_to_layer/ConversionOps.cpp onnx_to_layer/CustomOps.cpp onnx_to_layer/ElementwiseOps.cpp
  onnx_to_layer/IndexingOps.cpp onnx_to_layer/InputShapes.cpp onnx_to_layer/LengthAxes.cpp
  onnx_to_layer/LinearAlgebraOps.cpp
  onnx_to_layer/Node.cpp onnx_to_layer/NormalizationOps.cpp onnx_to_layer/OnnxToLayer.cpp
  onnx_to_layer/RandomOps.cpp onnx_to_layer/RecurrentOps.cpp onnx_to_layer/ReductionOps.cpp
  onnx_to_layer/ResamplingOps.cpp onnx_to_layer/ShapeOps.cpp onnx_to_layer/SignalOps.cpp
  onnx_to_layer/TrainingOps.cpp onnx_to_layer/WindowOps.cpp
  LINK onnxc_autodiff onnxc_onnx)

# A loss or an update rule may itself be an ONNX graph, so these passes need the lowerings.
onnxc_library(onnxc_training
  training/AddGradients.cpp training/AddLoss.cpp training/ApplyOptimizer.cpp
  training/ErrorChecks.cpp training/GlobalTable.cpp training/GradientAccumulation.cpp
  training/Lora.cpp training/LossFunctions.cpp training/McmcSamplers.cpp training/Optimizers.cpp
  training/SplitExternalLoss.cpp training/UserGraph.cpp training/UserOptimizer.cpp
  training/WeightAveraging.cpp
  LINK onnxc_onnx_to_layer onnxc_packing)
