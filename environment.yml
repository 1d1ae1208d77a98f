# The toolchain that tools/dev installs.
name: onnxc
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Building
  - ccache=4.14
  - cmake=4.4.4
  - gxx=16.2.0
  - ninja=1.13.2
  - sysroot_linux-64=2.28
  # The compiler
  - libonnx=1.22.0
  - libprotobuf=7.35.1
  - libxml2-devel=2.15.4
  - lld=21.1.8
  - llvmdev=21.1.8
  - mlir=21.1.8
  - zstd=1.5.7
  # The runtime
  - cli11=2.7.2
  - cuda-cudart-dev_linux-64=13.2.75 # for cuda.h alone
  - fast_float=8.1.0
  - fmt=12.2.0
  - libjpeg-turbo=3.1.4.1 # the newest that has a static library
  - libpng=1.6.59
  - libsentencepiece=0.2.1
  - nlohmann_json=3.12.0
  - zlib=1.3.2
  # The runtime, for AArch64. The cross GCC is older than 16, so clang compiles it.
  - clangxx=21.1.8
  - ld_impl_linux-aarch64=2.45.1
  - libgcc-devel_linux-aarch64=16.2.0
  - libstdcxx-devel_linux-aarch64=16.2.0
  - sysroot_linux-aarch64=2.28
  # Tests and checks
  - gtest=1.18.0
  - lit=22.1.1
  - llvm-tools=21.1.8
  - mpich=5.0.2
  - mypy=2.3.0
  - numpy=2.4.6
  - onnx=1.22.0
  - onnxruntime=1.26.0=*cpu
  - pillow=12.3.0
  - pytest=9.1.1
  - python=3.11.17
  - qemu-execve-aarch64=10.2.2
  - ruff=0.16.9
