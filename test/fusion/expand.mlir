// RUN: onnxc-opt %s --split-input-file --cpu-expand-contractions | FileCheck %s

// CHECK-LABEL: func @matmul
// CHECK-DAG:   %[[A:.+]] = layer.broadcast %{{.+}} along [1] : (tensor<2x3xf32>) -> tensor<2x5x3xf32>
// CHECK-DAG:   %[[B:.+]] = layer.broadcast %{{.+}} along [0] : (tensor<5x3xf32>) -> tensor<2x5x3xf32>
// CHECK:       %[[P:.+]] = layer.map mul %[[A]], %[[B]]
// CHECK:       layer.reduce add %[[P]] along [2]
func.func @matmul() {
  %a = layer.read @a : tensor<2x3xf32>
  %b = layer.read @b : tensor<3x5xf32>
  %c = layer.matmul %a, %b : (tensor<2x3xf32>, tensor<3x5xf32>) -> tensor<2x5xf32>
  layer.write @c, %c : tensor<2x5xf32>
  return
}

// -----

// A convolution and its weight gradient share one padded input, and both sum channels last.
// CHECK-LABEL: func @convolution
// CHECK:       layer.pad {{.*}} -> tensor<2x4x10xf32>
// CHECK:       layer.reduce add {{.*}} -> tensor<2x8x1x6xf32>
// CHECK-NOT:   layer.pad
// CHECK:       layer.reduce add {{.*}} -> tensor<3x1x4x6xf32>
func.func @convolution() {
  %x = layer.read @x : tensor<2x4x8xf32>
  %w = layer.read @w : tensor<6x4x3xf32>
  %y = layer.conv forward %x, %w {strides = array<i64: 1>, dilations = array<i64: 1>, pads = array<i64: 1>, groups = 1}
      : (tensor<2x4x8xf32>, tensor<6x4x3xf32>) -> tensor<2x6x8xf32>
  %dw = layer.conv weightgradient %x, %y {strides = array<i64: 1>, dilations = array<i64: 1>, pads = array<i64: 1>, groups = 1}
      : (tensor<2x4x8xf32>, tensor<2x6x8xf32>) -> tensor<6x4x3xf32>
  layer.write @w, %dw : tensor<6x4x3xf32>
  return
}

// -----

// CHECK-LABEL: func @long_sum
// CHECK:       %[[PARTS:.+]] = layer.reduce add {{.*}} (tensor<64x1024x32xf32>) -> tensor<64x32xf32>
// CHECK:       layer.reduce add %[[PARTS]] along [0]
func.func @long_sum() {
  %x = layer.read @x : tensor<65536x32xf32>
  %y = layer.reduce add %x along [0] : (tensor<65536x32xf32>) -> tensor<32xf32>
  layer.write @y, %y : tensor<32xf32>
  return
}
