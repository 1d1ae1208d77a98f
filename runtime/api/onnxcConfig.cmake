# find_package(onnxc) gives the program onnxc::onnxc, and:
#
#   onnxc_add_trainer(NAME MODEL model.onnx LOSS mse [SHARED] [BATCH 256] [OPTIMIZER sgd]
#                     [CPU x86-64-v3] [FLAGS more flags...] [DEPENDS more files...])
#
# which makes a library target NAME, with the headers NAME.h and NAME.hpp. It is built again when
# the model changes, or its external data, or whatever DEPENDS names.

find_package(Threads REQUIRED)
if(NOT TARGET onnxc::onnxc)
  add_executable(onnxc::onnxc IMPORTED GLOBAL)
  get_filename_component(_onnxc_program "${CMAKE_CURRENT_LIST_DIR}/../../../bin/onnxc" ABSOLUTE)
  set_target_properties(onnxc::onnxc PROPERTIES IMPORTED_LOCATION "${_onnxc_program}")
endif()

function(onnxc_add_trainer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg SHARED "MODEL;LOSS;BATCH;OPTIMIZER;CPU" "FLAGS;DEPENDS")
  if(NOT arg_MODEL OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: onnxc_add_trainer(NAME MODEL FILE LOSS LOSS [SHARED] [BATCH N] "
                        "[OPTIMIZER O] [CPU C] [FLAGS ...] [DEPENDS ...])")
  endif()
  foreach(option IN ITEMS LOSS OPTIMIZER)
    if(arg_${option} MATCHES "\\.onnx(txt)?$")
      get_filename_component(arg_${option} "${arg_${option}}" ABSOLUTE)
      list(APPEND arg_DEPENDS "${arg_${option}}")
    endif()
  endforeach()
  foreach(option IN ITEMS LOSS BATCH OPTIMIZER CPU)
    if(DEFINED arg_${option})
      string(TOLOWER ${option} flag)
      list(APPEND arg_FLAGS --${flag} ${arg_${option}})
    endif()
  endforeach()
  get_filename_component(model "${arg_MODEL}" ABSOLUTE)

  set(output_directory "${CMAKE_CURRENT_BINARY_DIR}/${name}.onnxc")
  set(kind static)
  set(library "${output_directory}/lib${name}.a")
  if(arg_SHARED)
    set(kind shared)
    set(library "${output_directory}/lib${name}.so")
  endif()
  file(MAKE_DIRECTORY "${output_directory}")
  # A makefile rule cannot name a path that contains =.
  set(depfile_arguments)
  if(NOT "${model}${library}" MATCHES "=")
    set(depfile_arguments --depfile "${library}.d" DEPFILE "${library}.d")
  endif()
  add_custom_command(OUTPUT "${library}" "${output_directory}/${name}.h" "${output_directory}/${name}.hpp"
    COMMAND onnxc::onnxc "${model}" --emit ${kind} -o "${library}" ${arg_FLAGS} ${depfile_arguments}
    DEPENDS "${model}" ${arg_DEPENDS} "$<TARGET_FILE:onnxc::onnxc>"
    COMMENT "Compiling the model ${arg_MODEL}"
    VERBATIM)
  add_custom_target(${name}_compile DEPENDS "${library}")

  add_library(${name} INTERFACE)
  add_dependencies(${name} ${name}_compile)
  target_include_directories(${name} INTERFACE "${output_directory}")
  target_link_libraries(${name} INTERFACE "${library}" Threads::Threads m ${CMAKE_DL_LIBS})
  if(CMAKE_CXX_COMPILER_LOADED)
    target_compile_features(${name} INTERFACE cxx_std_20)
  endif()
endfunction()
