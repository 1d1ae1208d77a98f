# What the full-size jobs are exported and trained with. torchvision decides PyTorch's version.
channels: [conda-forge, nodefaults]
dependencies:
  - onnx=1.22.0
  - pip
  - python=3.11
  - pytorch-cpu=2.13.0
  - torchvision
  - transformers=5.17
  - pip: [onnxscript==0.7.2, peft==0.22.0, timm==1.1.0]
