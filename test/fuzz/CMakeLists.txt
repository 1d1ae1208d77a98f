# A libFuzzer program for each reader. tools/dev fuzz builds them, and all else, with sanitizers.
find_package(FastFloat REQUIRED)
set(runtime ${PROJECT_SOURCE_DIR}/runtime)
add_executable(fuzz-readers Readers.cpp
  ${runtime}/formats/ArrayFiles.cpp ${runtime}/formats/Compression.cpp ${runtime}/formats/Csv.cpp
  ${runtime}/formats/NumberParser.cpp ${runtime}/formats/RgbaImage.cpp ${runtime}/formats/ImageDecoders.cpp
  ${runtime}/formats/SafetensorsFile.cpp ${runtime}/formats/Zip.cpp ${runtime}/trainer/OnnxGraph.cpp)
target_link_libraries(fuzz-readers PRIVATE
  onnxc_runtime_core FastFloat::fast_float ${STATIC_JPEG} ${STATIC_PNG} ${STATIC_ZLIB})
target_link_options(fuzz-readers PRIVATE -fsanitize=fuzzer)

add_executable(fuzz-model Model.cpp)
target_link_libraries(fuzz-model PRIVATE onnxc_pipeline)
target_link_options(fuzz-model PRIVATE -fsanitize=fuzzer)

# The ordinary build's onnxc writes the model. This build's runtime overrides the library's.
find_program(ONNXC onnxc REQUIRED)
set(compile ${ONNXC} ${CMAKE_CURRENT_SOURCE_DIR}/tiny.onnxtxt --loss mse)
add_custom_command(OUTPUT tiny.cpp libtiny.a
  COMMAND ${compile} --emit cpp -o tiny.cpp
  COMMAND ${compile} --emit static -o libtiny.a
  DEPENDS ${ONNXC} tiny.onnxtxt
  VERBATIM)
add_custom_target(tiny DEPENDS tiny.cpp libtiny.a)
add_executable(fuzz-source Saved.cpp tiny.cpp)
add_executable(fuzz-library Saved.cpp)
target_link_libraries(fuzz-library PRIVATE
  onnxc_runtime_library onnxc_runtime_core ${CMAKE_CURRENT_BINARY_DIR}/libtiny.a)
foreach(name IN ITEMS source library)
  add_dependencies(fuzz-${name} tiny)
  target_include_directories(fuzz-${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
endforeach()
