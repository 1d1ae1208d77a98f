# The benchmark's PyTorch, which also exports its models.
channels: [conda-forge, nodefaults]
dependencies:
  - numpy
  - pip
  - pytorch-cpu=2.14.1
  - pip: [onnx==1.22.0]
