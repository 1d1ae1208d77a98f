# Builds the runtime, and fills lib/onnxc with all that onnxc links into a user's binary.
find_package(nlohmann_json REQUIRED)
find_package(FastFloat REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_library(STATIC_JPEG libjpeg.a REQUIRED)
find_library(STATIC_PNG libpng.a REQUIRED)
find_library(STATIC_ZLIB libz.a REQUIRED)

# Adds an object library. Every user's binary carries the runtime, so only the FAST sources, which
# run for each step or each value, are optimized for speed. They come last because the linker
# keeps the first copy of a template instance, such as the JSON parser.
function(add_runtime_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FAST;SMALL")
  add_library(onnxc_runtime_${name} OBJECT ${arg_SMALL} ${arg_FAST})
  # Without the parts of -O2 that mostly add size.
  set(options -O2 -ftree-vectorize -falign-functions=1)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND options -falign-jumps=1 -fno-devirtualize-speculatively -fno-inline-functions
      -fno-reorder-blocks-and-partition)
  endif()
  set_source_files_properties(${arg_FAST} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

add_runtime_objects(core
  FAST host/HostArray.cpp host/Instance.cpp cpu/CpuExecutor.cpp cpu/ThreadPool.cpp
       cuda/CudaExecutor.cpp cuda/Staging.cpp
  SMALL host/Error.cpp host/ExternalData.cpp host/FileSystem.cpp host/Variants.cpp
        cpu/CoreCount.cpp cuda/CudaDriver.cpp cuda/Launcher.cpp)
target_link_libraries(onnxc_runtime_core PUBLIC
  fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(onnxc_runtime_core SYSTEM PUBLIC ${ONNXC_CUDA_INCLUDE})
target_compile_definitions(onnxc_runtime_core PUBLIC FMT_OPTIMIZE_SIZE=2)
# objcopy cannot localize GCC's unique symbols.
target_compile_options(onnxc_runtime_core PUBLIC -Oz -fPIC -fvisibility=hidden -ffunction-sections
  -fdata-sections $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)

add_runtime_objects(library FAST portable/CApi.cpp host/LibraryPlatform.cpp)
target_link_libraries(onnxc_runtime_library PUBLIC onnxc_runtime_core)

add_runtime_objects(trainer
  FAST data/Dataset.cpp data/Feed.cpp data/ImageDirectory.cpp data/Validation.cpp
       data/ValidationSplit.cpp formats/Csv.cpp formats/ImageDecoders.cpp formats/NumberParser.cpp
       formats/RgbaImage.cpp trainer/GenerateCommand.cpp trainer/TrainCommand.cpp
       trainer/WeightFiles.cpp
  SMALL data/Binding.cpp data/DataFile.cpp data/PreprocessingSpec.cpp data/Table.cpp
        data/TableChecks.cpp distributed/GradientBuckets.cpp distributed/Mpi.cpp
        distributed/NcclAllReducer.cpp distributed/ProcessGroup.cpp formats/ArrayFiles.cpp
        formats/ArrayOutput.cpp formats/Compression.cpp formats/SafetensorsFile.cpp
        formats/TemporaryFileBuffer.cpp formats/Zip.cpp host/Console.cpp text/Causality.cpp
        text/Corpus.cpp text/LanguageModel.cpp trainer/CommandLine.cpp trainer/Commands.cpp
        trainer/DataLoader.cpp trainer/Evaluation.cpp trainer/InfoCommands.cpp
        trainer/MetricsLogger.cpp trainer/OnnxGraph.cpp trainer/OutputChecks.cpp
        trainer/RankConsistencyCheck.cpp trainer/Recovery.cpp trainer/Report.cpp
        trainer/RunState.cpp trainer/StateDict.cpp trainer/TrainedModel.cpp
        trainer/WeightSamples.cpp)
target_link_libraries(onnxc_runtime_trainer PUBLIC
  onnxc_runtime_core CLI11::CLI11 FastFloat::fast_float nlohmann_json::nlohmann_json)
target_include_directories(onnxc_runtime_trainer SYSTEM PRIVATE ${JPEG_INCLUDE_DIRS} ${PNG_INCLUDE_DIRS})

function(find_toolchain_file variable name)
  if(CMAKE_CROSSCOMPILING)
    set(target_flags --target=${CMAKE_CXX_COMPILER_TARGET} --sysroot=${CMAKE_SYSROOT})
  endif()
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${target_flags} -print-file-name=${name}
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH ${path} path)
  set(${variable} ${path} PARENT_SCOPE)
endfunction()

set(output_directory ${PROJECT_BINARY_DIR}/lib/onnxc)
set(loader ld-linux-x86-64.so.2)
if(CMAKE_CROSSCOMPILING)
  set(output_directory ${ONNXC_RUNTIME_DIRECTORY})
  set(loader ld-linux-aarch64.so.1)
endif()
file(MAKE_DIRECTORY ${output_directory})
foreach(name IN ITEMS Scrt1.o crti.o crtbeginS.o crtendS.o crtn.o
                      libc.so.6 libc_nonshared.a libm.so.6 libdl.so.2 libpthread.so.0
                      librt.so.1 libstdc++.a libgcc.a libgcc_eh.a)
  find_toolchain_file(path ${name})
  file(COPY_FILE ${path} ${output_directory}/${name} ONLY_IF_DIFFERENT)
endforeach()
# The notes with glibc's build attributes would otherwise go into every binary.
foreach(name IN ITEMS Scrt1.o crti.o crtn.o libc_nonshared.a)
  execute_process(COMMAND ${CMAKE_OBJCOPY} --remove-section=*.gnu.build.attributes* ${output_directory}/${name}
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()
find_toolchain_file(path ${loader})
file(COPY_FILE ${path} ${output_directory}/ld.so ONLY_IF_DIFFERENT)

foreach(name IN ITEMS libstdc++.a libgcc_eh.a libgcc.a)
  find_toolchain_file(path ${name})
  list(APPEND static_libraries ${path})
endforeach()

# LLD cannot drop unused code from a relocatable object without dropping its unwind tables too.
find_program(GNU_LD ld.bfd REQUIRED)

# libjpeg-turbo has two more copies of its decoder, for samples of 12 and 16 bits, which are rejected.
foreach(part IN ITEMS 1pass_quantizer 2pass_quantizer color_deconverter d_coef_controller
    d_diff_controller d_main_controller d_post_controller inverse_dct lossless_decompressor
    merged_upsampler upsampler)
  list(APPEND unused --wrap=j12init_${part} --wrap=j16init_${part})
endforeach()

# Partially links the core, a front end and what they use of the static libraries into one object,
# whose only global symbols are ARGN. It links in milliseconds and conflicts with no other library.
function(prelink name)
  set(objects $<TARGET_OBJECTS:onnxc_runtime_core> $<TARGET_OBJECTS:onnxc_runtime_${name}>)
  list(TRANSFORM ARGN PREPEND --undefined= OUTPUT_VARIABLE roots)
  list(TRANSFORM ARGN PREPEND --keep-global-symbol= OUTPUT_VARIABLE exports)
  add_custom_command(OUTPUT ${output_directory}/${name}.o
    COMMAND ${GNU_LD} --relocatable --gc-sections --force-group-allocation --strip-debug ${roots} ${unused}
            -o ${name}.o ${objects} ${STATIC_JPEG} ${STATIC_PNG} ${STATIC_ZLIB} ${static_libraries}
    COMMAND ${CMAKE_OBJCOPY} ${exports} --wildcard --weaken-symbol=__wrap_* --strip-unneeded
            --remove-section=.comment ${name}.o ${output_directory}/${name}.o
    DEPENDS ${objects} onnxc_runtime_core onnxc_runtime_${name}
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

file(READ api/onnxc.h header)
string(REGEX MATCHALL "onnxc_[a-z_]+\\(" functions "${header}")
list(TRANSFORM functions REPLACE "\\(" "")
prelink(library onnxc_cuda_executor ${functions})
prelink(trainer main onnxc_cuda_executor onnxc_all_reduce)
add_custom_target(onnxc_runtime DEPENDS ${output_directory}/library.o ${output_directory}/trainer.o)
if(CMAKE_CROSSCOMPILING)
  return()
endif()

foreach(name IN ITEMS onnxc.h onnxc.hpp)
  configure_file(api/${name} ${output_directory}/${name} COPYONLY)
endforeach()

# `--emit cpp` pastes these files.
file(GLOB pasted_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} abi/Abi.h portable/*)
foreach(name IN LISTS pasted_files)
  configure_file(${PROJECT_SOURCE_DIR}/${name} ${output_directory}/source/${name} COPYONLY)
endforeach()

# SentencePiece comes only as a shared library, which a trainer calls through this one.
find_library(SENTENCEPIECE sentencepiece REQUIRED)
find_path(SENTENCEPIECE_INCLUDE sentencepiece_processor.h REQUIRED)
add_library(onnxc_sentencepiece SHARED text/SentencePiece.cpp)
target_include_directories(onnxc_sentencepiece SYSTEM PRIVATE ${SENTENCEPIECE_INCLUDE})
target_link_libraries(onnxc_sentencepiece PRIVATE ${SENTENCEPIECE})
set_target_properties(onnxc_sentencepiece PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${output_directory}/host)
add_dependencies(onnxc_runtime onnxc_sentencepiece)

configure_file(api/onnxcConfig.cmake ${PROJECT_BINARY_DIR}/lib/cmake/onnxc/onnxcConfig.cmake COPYONLY)
configure_file(api/onnxc_op.h ${PROJECT_BINARY_DIR}/include/onnxc_op.h COPYONLY)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib ${PROJECT_BINARY_DIR}/include DESTINATION .)
