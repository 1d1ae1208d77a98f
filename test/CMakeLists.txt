# Registers the three kinds of test with CTest: lit, GoogleTest and pytest.
find_package(Python REQUIRED COMPONENTS Interpreter)
find_program(LIT lit REQUIRED)

find_package(GTest REQUIRED)

add_test(NAME lit COMMAND ${LIT} --succinct --verbose ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME end_to_end COMMAND Python::Interpreter -m pytest WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME end_to_end_cuda COMMAND Python::Interpreter -m pytest --cuda
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(lit end_to_end end_to_end_cuda PROPERTIES
  ENVIRONMENT ONNXC_BUILD=${PROJECT_BINARY_DIR}
  ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${LLVM_INSTALL_PREFIX}/libexec/llvm)

add_subdirectory(runtime)
add_subdirectory(cuda_emulator)
add_subdirectory(codegen)
add_subdirectory(oracle)
