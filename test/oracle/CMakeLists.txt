add_executable(oracle Main.cpp)
target_link_libraries(oracle PRIVATE onnxc_layer)
set_target_properties(oracle PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
