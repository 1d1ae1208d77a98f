foreach(backend IN ITEMS Cpu Cuda)
  string(TOLOWER ${backend} directory)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${directory})
  set(LLVM_TARGET_DEFINITIONS ${directory}/${backend}Passes.td)
  mlir_tablegen(${directory}/${backend}Passes.h.inc -gen-pass-decls -name ${backend}
    EXTRA_INCLUDES ${MLIR_INCLUDE_DIRS})
endforeach()
onnxc_add_generated_headers(onnxc_codegen_generated)

onnxc_library(onnxc_descriptor ModelDescriptor.cpp LINK onnxc_kernel)
onnxc_library(onnxc_link link/LibraryHeaders.cpp link/Linker.cpp LINK onnxc_kernel ${CMAKE_DL_LIBS})
add_dependencies(onnxc_link onnxc_runtime)

onnxc_library(onnxc_codegen
  Bf16Storage.cpp LlvmLowering.cpp MathApproximations.cpp ReductionStages.cpp TileEmitter.cpp
  LINK onnxc_fusion onnxc_descriptor $<LINK_ONLY:Threads::Threads>)

onnxc_library(onnxc_cpp cpp/KernelTranslator.cpp cpp/ProgramWriter.cpp cpp/SourceFile.cpp
  LINK onnxc_codegen onnxc_link)

# The passes on tensors are separate libraries, since `layer` and `kernel` share names in a unity build.
onnxc_library(onnxc_cpu_layer cpu/CpuContractions.cpp cpu/Winograd.cpp LINK onnxc_fusion)
onnxc_library(onnxc_cpu
  cpu/AmxMatmulEmitter.cpp cpu/BatchTiling.cpp cpu/CpuBackend.cpp cpu/CpuLayouts.cpp
  cpu/CpuSchedule.cpp cpu/CpuTarget.cpp cpu/KernelToCpu.cpp cpu/LoopBounds.cpp cpu/LoopEmitter.cpp
  cpu/PackBf16.cpp cpu/PairBf16.cpp
  LINK onnxc_codegen onnxc_cpu_layer)

onnxc_library(onnxc_cuda_layer cuda/CudaContractions.cpp cuda/CudaCostModel.cpp cuda/FuseAttention.cpp
  LINK onnxc_fusion onnxc_transforms)
onnxc_library(onnxc_cuda
  cuda/AttentionEmitter.cpp cuda/CudaBackend.cpp cuda/CudaLayouts.cpp cuda/CudaTarget.cpp
  cuda/Emitter.cpp cuda/HorizontalFusion.cpp cuda/KernelBuilder.cpp cuda/KernelToCuda.cpp
  cuda/MatmulEmitter.cpp cuda/ReductionEmitter.cpp cuda/ScatterEmitter.cpp cuda/ServiceKernel.cpp
  cuda/SharedTile.cpp cuda/StoreBf16.cpp cuda/Thread.cpp cuda/TileMatmul.cpp
  LINK onnxc_cpu onnxc_cuda_layer)
