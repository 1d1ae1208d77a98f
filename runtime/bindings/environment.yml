# The languages that `tools/dev test-bindings` installs.
name: onnxc-bindings
channels:
  - conda-forge
  - nodefaults
dependencies:
  - dotnet-sdk=10.0.401
  - kotlin=2.3.20
  - ocaml=5.3.0
  - ocaml-dune=3.22.2
  - openjdk=25.0.2
