onnxc_library(onnxc_differential Differential.cpp LINK onnxc_cpu onnxc_cuda)
onnxc_library(onnxc_random_programs RandomProgram.cpp LINK onnxc_differential)
onnxc_executable(check-numbers CheckNumbers.cpp LINK onnxc_differential)
onnxc_executable(codegen-tests AmxEmulator.cpp Bf16Test.cpp RandomProgramTest.cpp
  LINK onnxc_random_programs $<LINK_ONLY:GTest::gtest_main>)
target_link_options(codegen-tests PRIVATE LINKER:--wrap=syscall)
foreach(program IN ITEMS check-numbers codegen-tests)
  # Only the objects: the runtime's compile options would not match the precompiled header.
  target_sources(${program} PRIVATE $<TARGET_OBJECTS:onnxc_runtime_core>)
  # Nothing calls the emulator by name, but the runtime's dlopen must find it already loaded.
  target_link_libraries(${program} PRIVATE onnxc_cuda_emulator ${CMAKE_DL_LIBS})
  target_link_options(${program} PRIVATE LINKER:--no-as-needed)
endforeach()
set_target_properties(codegen-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME codegen COMMAND codegen-tests)
