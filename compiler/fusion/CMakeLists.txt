set(LLVM_TARGET_DEFINITIONS FusionPasses.td)
mlir_tablegen(FusionPasses.h.inc -gen-pass-decls -name Fusion EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
onnxc_add_generated_headers(onnxc_fusion_generated)

onnxc_library(onnxc_fusion
  AssignLayouts.cpp BufferLayout.cpp ExpandContractions.cpp ExpressionBuilder.cpp Fuse.cpp
  FusionGroups.cpp InferBounds.cpp Materialization.cpp Outline.cpp PlanMemory.cpp
  PrepackWeights.cpp Rematerialize.cpp ScalarOps.cpp
  LINK onnxc_kernel onnxc_layer)
# It uses the namespace `layer`, and other files `kernel`, which share names.
set_source_files_properties(ExpandContractions.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
