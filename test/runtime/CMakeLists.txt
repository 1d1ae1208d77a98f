find_package(nlohmann_json REQUIRED)
add_executable(runtime-tests CoreCountTest.cpp HostArrayTest.cpp SafetensorsTest.cpp
  ThreadPoolTest.cpp ${PROJECT_SOURCE_DIR}/runtime/data/Validation.cpp
  ${PROJECT_SOURCE_DIR}/runtime/formats/SafetensorsFile.cpp)
target_link_libraries(runtime-tests PRIVATE onnxc_runtime_core nlohmann_json::nlohmann_json GTest::gtest_main)
add_test(NAME runtime COMMAND runtime-tests)

# The pool and the C API under ThreadSanitizer. The test builds its own copy of them, which then
# overrides the one in the model's library.
set(model ${PROJECT_SOURCE_DIR}/examples/cartpole/policy.onnxtxt)
add_custom_command(OUTPUT libpolicy.a policy.hpp policy.h
  COMMAND onnxc ${model} --param "layer*" --loss mse --batch 512 --cpu native --emit static
          -o libpolicy.a
  DEPENDS onnxc onnxc_runtime ${model}
  VERBATIM)
get_target_property(core onnxc_runtime_core SOURCES)
get_target_property(library onnxc_runtime_library SOURCES)
set(sources ${core} ${library})
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/runtime/)
add_executable(thread-tests EXCLUDE_FROM_ALL
  ParallelApiTest.cpp ThreadPoolTest.cpp policy.hpp ${sources})
target_include_directories(thread-tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(thread-tests SYSTEM PRIVATE ${ONNXC_CUDA_INCLUDE})
target_compile_options(thread-tests PRIVATE -fsanitize=thread -O1 -g1)
target_link_options(thread-tests PRIVATE -fsanitize=thread)
target_link_libraries(thread-tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/libpolicy.a
  $<TARGET_PROPERTY:onnxc_runtime_core,LINK_LIBRARIES> GTest::gtest_main)
# Its header does not exist until the test runs, and clang-tidy has seen the rest already.
set_target_properties(thread-tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_custom_target(check-threads COMMAND thread-tests)
add_test(NAME threads COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target check-threads)

set_target_properties(runtime-tests thread-tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
