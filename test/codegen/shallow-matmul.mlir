// The input gradient of a two-class head has a K of 2, which is one pair of bfloat16.
// RUN: onnxc-opt %s --cpu-expand-contractions --layer-fuse --cpu-assign-layouts --cpu-pack-bf16 \
// RUN:   --cpu-pair-bf16 | FileCheck %s
// RUN: check-numbers %s

// CHECK:     kernel.nest parallel {{.*}} serial [2]
// CHECK-NOT: kernel.dot
layer.global input @dy : tensor<32x2xf32>
layer.global parameter @w : tensor<2x768xf32>
layer.global output @dx : tensor<32x768xf32>

func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %dy = layer.read @dy : tensor<32x2xf32>
  %w = layer.read @w : tensor<2x768xf32>
  %dx = layer.matmul %dy, %w : (tensor<32x2xf32>, tensor<2x768xf32>) -> tensor<32x768xf32>
  layer.write @dx, %dx : tensor<32x768xf32>
  return
}
