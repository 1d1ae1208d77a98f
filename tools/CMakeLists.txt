onnxc_executable(onnxc-opt onnxc-opt/OptMain.cpp LINK onnxc_cpu onnxc_cuda onnxc_pipeline)

find_package(nlohmann_json REQUIRED CONFIG)
onnxc_library(onnxc_reports onnxc/Reports.cpp
  LINK onnxc_driver $<LINK_ONLY:nlohmann_json::nlohmann_json>)
add_executable(onnxc onnxc/CompilerMain.cpp)
target_compile_definitions(onnxc PRIVATE ONNXC_VERSION="${PROJECT_VERSION}")
target_compile_options(onnxc PRIVATE -O0)  # CLI11 takes long to optimize, and runs once.
target_link_libraries(onnxc PRIVATE onnxc_reports CLI11::CLI11)
set_target_properties(onnxc PROPERTIES ONNXC_STATIC_LLVM ${ONNXC_BUNDLE_LIBRARIES} LINKER_TYPE LLD)
target_link_options(onnxc PRIVATE LINKER:--gc-sections,--as-needed)

if(NOT ONNXC_BUNDLE_LIBRARIES)
  install(TARGETS onnxc)
  return()
endif()

# An installed tree carries the shared libraries that onnxc needs, other than glibc's.
install(TARGETS onnxc RUNTIME_DEPENDENCY_SET needed)
install(RUNTIME_DEPENDENCY_SET needed DESTINATION lib/onnxc/host
  PRE_EXCLUDE_REGEXES "^(ld-linux|lib(c|dl|m|pthread|rt)\\.so)")
install(CODE [[
  set(tree "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
  file(RPATH_SET FILE "${tree}/bin/onnxc" NEW_RPATH "$ORIGIN/../lib/onnxc/host")
  file(RPATH_SET FILE "${tree}/lib/onnxc/host/libonnxc_sentencepiece.so" NEW_RPATH "$ORIGIN")
]])
