# The conda package, for rattler-build. The versions follow ../environment.yml.
package:
  name: onnxc
  version: 0.1.0

source:
  path: ..

build:
  script:
    - >-
      cmake -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_LINKER_TYPE=LLD
      -DCMAKE_C_COMPILER=gcc -DCMAKE_CXX_COMPILER=g++
      -DCMAKE_PREFIX_PATH="$PREFIX" -DCMAKE_INSTALL_PREFIX="$PREFIX"
      -DBUILD_TESTING=OFF -DONNXC_BUNDLE_LIBRARIES=OFF
    - cmake --build build --target onnxc --parallel "$CPU_COUNT"
    - cmake --install build
  dynamic_linking:
    # The other binaries are what trainers are linked from and against, and must stay as they are.
    binary_relocation: [bin/onnxc, lib/onnxc/host/libonnxc_sentencepiece.so]

requirements:
  build:
    - cmake >=4.4
    - gxx 16.*
    - lld 21.1.8.*
    - ninja
    - sysroot_linux-64 2.28.*
  host:
    - cli11 2.7.*
    - cuda-cudart-dev_linux-64 13.2.*
    - fast_float 8.*
    - fmt 12.*
    - libjpeg-turbo 3.1.*
    - libonnx 1.22.0.*
    - libpng 1.6.*
    - libprotobuf 7.35.1.*
    - libsentencepiece 0.2.1.*
    - libxml2-devel
    - lld 21.1.8.*
    - llvmdev 21.1.8.*
    - mlir 21.1.8.*
    - nlohmann_json 3.12.*
    - zlib
    - zstd
  run:
    - __glibc >=2.28
    - libllvm21 21.1.8.*
    - libmlir21 21.1.8.*
    - libonnx 1.22.0.*
    - libsentencepiece 0.2.1.*
    - libstdcxx >=16
  ignore_run_exports:
    # These are headers only, or linked statically.
    from_package: [cuda-cudart-dev_linux-64, fmt, libjpeg-turbo, libpng]

tests:
  - script:
      - onnxc examples/cartpole/policy.onnxtxt --param 'layer*' --loss mse -o trainer
      - ./trainer profile
    files:
      source: [examples/cartpole/policy.onnxtxt]

about:
  summary: Compiles an ONNX model into a small program or library that trains it
  license: Apache-2.0
  license_file: LICENSE
