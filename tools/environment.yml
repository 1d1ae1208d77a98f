# Tools whose dependencies conflict with those of ../environment.yml.
name: onnxc-tools
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0
  - clangxx=22.1.0 # precompiles the header that clang-tidy reads
  - cuda-nvcc-tools=13.2.51 # for ptxas
  - libstdcxx-devel_linux-64=16.2.0
  - sysroot_linux-64=2.28
