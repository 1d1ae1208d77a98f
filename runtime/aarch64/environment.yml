# The libraries that a trainer for AArch64 links statically. They are installed for that platform.
name: onnxc-aarch64
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libjpeg-turbo=3.1.2
  - libpng=1.6.59
  - zlib=1.3.2
