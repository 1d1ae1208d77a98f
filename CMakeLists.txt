cmake_minimum_required(VERSION 4.4)
project(onnxc VERSION 0.1.0 LANGUAGES C CXX)

option(BUILD_TESTING "Build the tests" ON)
option(ONNXC_BUNDLE_LIBRARIES "Install the shared libraries that onnxc needs with it" ON)
option(ONNXC_FUZZ "Build the fuzzers, and all that they use with sanitizers" OFF)
if(ONNXC_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr
                      -fno-sanitize-recover=all -gline-tables-only)
  add_link_options(-fsanitize=address,undefined)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "onnxc needs GCC 16, not ${CMAKE_CXX_COMPILER_VERSION}; tools/dev installs it")
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers)
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${PROJECT_BINARY_DIR})

find_package(CLI11 REQUIRED CONFIG)
find_package(fmt REQUIRED CONFIG)
set(THREADS_PREFER_PTHREAD_FLAG ON)  # Or else a later package does, and configuring again rebuilds.
find_package(Threads REQUIRED)
# Only the header: the driver itself is loaded when a CUDA trainer starts.
find_path(ONNXC_CUDA_INCLUDE cuda.h REQUIRED HINTS ENV CUDA_PATH PATHS /usr/local/cuda
  PATH_SUFFIXES include targets/x86_64-linux/include)
add_subdirectory(runtime)
if(CMAKE_CROSSCOMPILING)
  return() # Another architecture needs only the runtime.
endif()

find_package(MLIR 21.1 REQUIRED CONFIG)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)

# MLIR, LLVM and LLD. Loading their shared libraries takes a sixth of a second, so an executable with
# the property ONNXC_STATIC_LLVM gets the archives. The imported targets would bring both kinds.
find_package(LLD REQUIRED CONFIG)
file(GLOB archives ${LLVM_LIBRARY_DIR}/libMLIR?*.a ${LLVM_LIBRARY_DIR}/libLLVM?*.a)
list(APPEND archives $<TARGET_FILE:lldELF> $<TARGET_FILE:lldCommon>
  ZLIB::ZLIB zstd::libzstd_shared LibXml2::LibXml2)
add_library(onnxc_llvm INTERFACE)
target_link_libraries(onnxc_llvm INTERFACE
  "$<IF:$<BOOL:$<TARGET_PROPERTY:ONNXC_STATIC_LLVM>>,${archives},MLIR;LLVM;lldELF;lldCommon>")

# Gives a target its sources and libraries, MLIR, and the compiler's one precompiled header.
function(onnxc_configure_target name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LINK")
  target_sources(${name} PRIVATE ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${name} SYSTEM PUBLIC ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
  target_link_libraries(${name} PUBLIC onnxc_llvm fmt::fmt-header-only ${arg_LINK})
  # The compiler spends its time inside LLVM, so optimizing it harder only slows the build.
  target_compile_options(${name} PRIVATE -O1 $<$<CXX_COMPILER_ID:Clang>:-Xclang -fno-pch-timestamp>)
  # Instantiating MLIR's templates is half of each file's time, even with a precompiled header.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
  if(name STREQUAL onnxc_headers)
    target_precompile_headers(${name} PRIVATE ${PROJECT_SOURCE_DIR}/dialects/Pch.h)
  else()
    target_precompile_headers(${name} REUSE_FROM onnxc_headers)
    add_dependencies(${name} onnxc_headers)
  endif()
endfunction()

function(onnxc_library name)
  add_library(${name} STATIC)
  onnxc_configure_target(${ARGV})
endfunction()

function(onnxc_executable name)
  add_executable(${name})
  onnxc_configure_target(${ARGV})
endfunction()

# The precompiled header and, as its dependencies, the generated ones: all that clang-tidy needs.
file(CONFIGURE OUTPUT Empty.cpp CONTENT "")
onnxc_library(onnxc_headers ${PROJECT_BINARY_DIR}/Empty.cpp)

# Adds the outputs of the preceding mlir_tablegen calls to onnxc_headers.
function(onnxc_add_generated_headers target)
  add_public_tablegen_target(${target})
  add_dependencies(onnxc_headers ${target})
endfunction()

add_subdirectory(runtime/aarch64)
add_subdirectory(dialects)
add_subdirectory(compiler)
add_subdirectory(codegen)
add_subdirectory(tools)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(test)
endif()
if(ONNXC_FUZZ)
  add_subdirectory(test/fuzz)
endif()
