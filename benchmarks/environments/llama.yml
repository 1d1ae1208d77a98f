# What downloads llama.cpp's source, and writes its model files.
channels: [conda-forge, nodefaults]
dependencies:
  - gguf
  - pip
