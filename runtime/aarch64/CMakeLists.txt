# The target `aarch64`, which builds the runtime a second time, into lib/onnxc/aarch64.
set(ONNXC_AARCH64_PREFIX "" CACHE PATH "Where the packages of runtime/aarch64/environment.yml are")
if(NOT ONNXC_AARCH64_PREFIX)
  return()
endif()

include(ExternalProject)
set(triple aarch64-conda-linux-gnu)
cmake_path(GET LLVM_TOOLS_BINARY_DIR PARENT_PATH toolchain)
ExternalProject_Add(aarch64 SOURCE_DIR ${PROJECT_SOURCE_DIR} BINARY_DIR ${PROJECT_BINARY_DIR}/aarch64
  LIST_SEPARATOR |
  CMAKE_ARGS --log-level=WARNING -DCMAKE_BUILD_TYPE=Release
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
    -DCMAKE_SYSROOT=${toolchain}/${triple}/sysroot
    -DCMAKE_C_COMPILER=${toolchain}/bin/clang -DCMAKE_C_COMPILER_TARGET=${triple}
    -DCMAKE_CXX_COMPILER=${toolchain}/bin/clang++ -DCMAKE_CXX_COMPILER_TARGET=${triple}
    -DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}
    -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY
    # Libraries that are only headers come from this machine's toolchain.
    -DCMAKE_PREFIX_PATH=${ONNXC_AARCH64_PREFIX}|${toolchain}
    -DCMAKE_CXX_FLAGS=-isystem${ONNXC_AARCH64_PREFIX}/include
    -DGNU_LD=${toolchain}/bin/${triple}-ld -DONNXC_CUDA_INCLUDE=${ONNXC_CUDA_INCLUDE}
    -DONNXC_RUNTIME_DIRECTORY=${PROJECT_BINARY_DIR}/lib/onnxc/aarch64
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --target onnxc_runtime
  INSTALL_COMMAND ""
  BUILD_ALWAYS TRUE EXCLUDE_FROM_ALL TRUE USES_TERMINAL_BUILD TRUE)
