# Builds the dialect in `directory` from <Name>Ops.td and the given sources.
function(onnxc_dialect directory Name)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${directory})
  set(LLVM_TARGET_DEFINITIONS ${directory}/${Name}Ops.td)
  set(includes ${PROJECT_SOURCE_DIR} ${MLIR_INCLUDE_DIRS})
  foreach(part IN ITEMS Dialect:dialect Enums:enum Attrs:attrdef Ops:op)
    string(REPLACE ":" ";" part ${part})
    list(POP_FRONT part file generator)
    mlir_tablegen(${directory}/${Name}${file}.h.inc -gen-${generator}-decls EXTRA_INCLUDES ${includes})
    mlir_tablegen(${directory}/${Name}${file}.cpp.inc -gen-${generator}-defs EXTRA_INCLUDES ${includes})
  endforeach()
  onnxc_add_generated_headers(onnxc_${directory}_generated)
  onnxc_library(onnxc_${directory} ${ARGN})
endfunction()

onnxc_dialect(layer Layer layer/Evaluator.cpp layer/Layer.cpp layer/Math.cpp layer/Module.cpp
  layer/Simplify.cpp layer/Tensor.cpp layer/Verify.cpp)
onnxc_dialect(kernel Kernel kernel/Combine.cpp kernel/Index.cpp kernel/Kernel.cpp kernel/Limit.cpp
  kernel/Nest.cpp kernel/OpCost.cpp kernel/VectorLoop.cpp LINK onnxc_layer)
onnxc_dialect(onnx Onnx onnx/Onnx.cpp LINK onnxc_layer)

# GCC cannot see that a generated attribute parser sets every parameter before it succeeds.
set_source_files_properties(kernel/Kernel.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
