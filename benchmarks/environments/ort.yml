# ONNX Runtime Training imports torch, and needs the older onnx and numpy of its time.
channels: [conda-forge, nodefaults]
dependencies:
  - numpy=1.26
  - pip
  - python=3.11
  - pytorch-cpu
  - pip: [onnx==1.16.2, onnxruntime-training-cpu==1.19.2]
