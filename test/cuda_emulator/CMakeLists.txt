# A libcuda that runs kernels on the host, for tests. It is never installed.
add_library(onnxc_cuda_emulator SHARED Block.cpp DriverApi.cpp JitImage.cpp)
target_include_directories(onnxc_cuda_emulator SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS} ${ONNXC_CUDA_INCLUDE})
target_link_libraries(onnxc_cuda_emulator PRIVATE LLVM fmt::fmt)
# Fibers jump between stacks, which glibc's checked longjmp takes for corruption.
target_compile_options(onnxc_cuda_emulator PRIVATE -U_FORTIFY_SOURCE)
set_target_properties(onnxc_cuda_emulator PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-in)

add_library(onnxc_nccl_emulator SHARED NcclApi.cpp)
target_include_directories(onnxc_nccl_emulator SYSTEM PRIVATE ${ONNXC_CUDA_INCLUDE})
target_link_libraries(onnxc_nccl_emulator PRIVATE onnxc_cuda_emulator ${CMAKE_DL_LIBS})
set_target_properties(onnxc_nccl_emulator PROPERTIES
  OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-in)
