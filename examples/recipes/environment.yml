# What the recipes export their models with, and are compared with.
channels: [conda-forge, nodefaults]
dependencies:
  - onnx=1.22.0
  - onnxruntime=1.26=*cpu*
  - python=3.11
  - pytorch-cpu=2.13.0
  - timm
  - torchvision
  - transformers=5.17
