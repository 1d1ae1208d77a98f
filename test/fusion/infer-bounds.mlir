// RUN: onnxc-opt %s --cpu-expand-contractions --layer-fuse --kernel-infer-bounds=min-points=0 | FileCheck %s

layer.global runtime @count : tensor<i64>
layer.global input @x : tensor<64x8xf32>
layer.global parameter @w : tensor<8x8xf32>
layer.global gradient @g : tensor<8x8xf32>
layer.global statistic @kept : tensor<64x8xf32>

// xᵀ·dy stops at the count, since dy is zero beyond it. So nothing reads the later rows of dy.
// CHECK-LABEL: func.func @masked
// CHECK:       kernel.nest parallel [64, 8] serial [8]
// CHECK-NOT:     arith.select
// CHECK:         kernel.bound[d0] below
// CHECK:       kernel.nest parallel [8, 8] serial [64]
// CHECK:         kernel.bound masks[d2] below
func.func @masked() {
  %count = layer.read @count : tensor<i64>
  %x = layer.read @x : tensor<64x8xf32>
  %w = layer.read @w : tensor<8x8xf32>
  %y = layer.matmul %x, %w : (tensor<64x8xf32>, tensor<8x8xf32>) -> tensor<64x8xf32>
  %rows = layer.prefix_mask %count : (tensor<i64>) -> tensor<64xi1>
  %mask = layer.broadcast %rows along [1] : (tensor<64xi1>) -> tensor<64x8xi1>
  %zeros = layer.constant dense<0.0> : tensor<64x8xf32>
  %dy = layer.map select %mask, %y, %zeros : (tensor<64x8xi1>, tensor<64x8xf32>, tensor<64x8xf32>) -> tensor<64x8xf32>
  %t = layer.transpose %x [1, 0] : (tensor<64x8xf32>) -> tensor<8x64xf32>
  %g = layer.matmul %t, %dy : (tensor<8x64xf32>, tensor<64x8xf32>) -> tensor<8x8xf32>
  layer.write @g, %g : tensor<8x8xf32>
  return
}

// A global keeps every row, zeros included.
// CHECK-LABEL: func.func @read_in_full
// CHECK:       arith.select
// CHECK-NOT:   kernel.bound
func.func @read_in_full() {
  %count = layer.read @count : tensor<i64>
  %x = layer.read @x : tensor<64x8xf32>
  %rows = layer.prefix_mask %count : (tensor<i64>) -> tensor<64xi1>
  %mask = layer.broadcast %rows along [1] : (tensor<64xi1>) -> tensor<64x8xi1>
  %zeros = layer.constant dense<0.0> : tensor<64x8xf32>
  %y = layer.map select %mask, %x, %zeros : (tensor<64x8xi1>, tensor<64x8xf32>, tensor<64x8xf32>) -> tensor<64x8xf32>
  layer.write @kept, %y : tensor<64x8xf32>
  return
}
