onnxc_library(onnxc_pipeline Pipeline.cpp LINK onnxc_import onnxc_training)

find_library(SENTENCEPIECE_TRAIN sentencepiece_train REQUIRED)
onnxc_library(onnxc_driver
  Compilation.cpp EmitOutput.cpp InputFiles.cpp MemoryBudget.cpp SentencePieceModel.cpp
  ${PROJECT_SOURCE_DIR}/runtime/host/Error.cpp
  LINK onnxc_cpp onnxc_cpu onnxc_cuda onnxc_link onnxc_pipeline ${SENTENCEPIECE_TRAIN} ${SENTENCEPIECE})
target_include_directories(onnxc_driver SYSTEM PRIVATE ${SENTENCEPIECE_INCLUDE})
