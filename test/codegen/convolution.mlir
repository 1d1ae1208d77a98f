// A 3×3 convolution is Winograd's 36 matmuls on a CPU, and an implicit GEMM on a GPU.
// RUN: onnxc-opt %s --cpu-expand-contractions | FileCheck %s --check-prefix=CPU
// RUN: onnxc-opt %s --cuda-expand-contractions | FileCheck %s --check-prefix=CUDA
// RUN: check-numbers %s

// CPU:  layer.reduce add {{.*}} (tensor<3x36x3x3x32x32xf32>) -> tensor<3x36x3x3x32xf32>
// CUDA: layer.reduce add {{.*}} (tensor<3x12x12x1x32x3x3x32xf32>) -> tensor<3x12x12x1x32xf32>
layer.global input @x : tensor<3x32x12x12xf32>
layer.global parameter @w : tensor<32x32x3x3xf32>
layer.global output @y : tensor<3x32x12x12xf32>

func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %x = layer.read @x : tensor<3x32x12x12xf32>
  %w = layer.read @w : tensor<32x32x3x3xf32>
  %y = layer.conv forward %x, %w {strides = array<i64: 1, 1>, dilations = array<i64: 1, 1>, pads = array<i64: 1, 1>, groups = 1}
      : (tensor<3x32x12x12xf32>, tensor<32x32x3x3xf32>) -> tensor<3x32x12x12xf32>
  layer.write @y, %y : tensor<3x32x12x12xf32>
  return
}
