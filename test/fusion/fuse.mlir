// RUN: onnxc-opt %s --split-input-file --cpu-expand-contractions --layer-fuse | FileCheck %s

// The update is the weight gradient's epilogue. It waits for the other reader of the old weight.
// CHECK-LABEL: func @update_in_place
// CHECK:       %[[W:.+]] = kernel.buffer @w
// CHECK:       kernel.nest parallel [4, 3] serial [5]
// CHECK:         kernel.load %[[W]][d1, d2]
// CHECK:       kernel.nest parallel [3, 5] serial [4]
// CHECK:         %[[GRADIENT:.+]] = kernel.reduce add
// CHECK:         %[[OLD:.+]] = kernel.load %[[W]][d0, d1]
// CHECK:         %[[NEW:.+]] = arith.subf %[[OLD]], %[[GRADIENT]]
// CHECK:         kernel.store %[[NEW]], %[[W]][d0, d1]
// CHECK-NOT:   kernel.nest
func.func @update_in_place() {
  %x = layer.read @x : tensor<3x4xf32>
  %dy = layer.read @dy : tensor<4x5xf32>
  %w = layer.read @w : tensor<3x5xf32>
  %dw = layer.matmul %x, %dy : (tensor<3x4xf32>, tensor<4x5xf32>) -> tensor<3x5xf32>
  %new = layer.map sub %w, %dw : (tensor<3x5xf32>, tensor<3x5xf32>) -> tensor<3x5xf32>
  layer.write @w, %new : tensor<3x5xf32>
  %wt = layer.transpose %w [1, 0] : (tensor<3x5xf32>) -> tensor<5x3xf32>
  %dx = layer.matmul %dy, %wt : (tensor<4x5xf32>, tensor<5x3xf32>) -> tensor<4x3xf32>
  layer.write @dx, %dx : tensor<4x3xf32>
  return
}

// -----

// A write that would overwrite what it has yet to read goes through a temporary.
// CHECK-LABEL: func @transpose_in_place
// CHECK-DAG:   %[[W:.+]] = kernel.buffer @w
// CHECK-DAG:   %[[TEMPORARY:.+]] = kernel.buffer :
// CHECK:       kernel.load %[[W]][d1, d0]
// CHECK:       kernel.store %{{.+}}, %[[TEMPORARY]][d0, d1]
// CHECK:       kernel.nest
// CHECK:       kernel.store %{{.+}}, %[[W]][d0, d1]
func.func @transpose_in_place() {
  %w = layer.read @w : tensor<3x3xf32>
  %t = layer.transpose %w [1, 0] : (tensor<3x3xf32>) -> tensor<3x3xf32>
  layer.write @w, %t : tensor<3x3xf32>
  return
}

// -----

// CHECK-LABEL: func @softmax
// CHECK-NOT:   kernel.buffer :
// CHECK:       kernel.nest parallel [4] serial [10]
// CHECK:         kernel.reduce max
// CHECK:         kernel.reduce add
// CHECK:         kernel.store %{{.+}}[d0, d1]
// CHECK-NOT:   kernel.nest
func.func @softmax() {
  %x = layer.read @x : tensor<4x10xf32>
  %max = layer.reduce max %x along [1] : (tensor<4x10xf32>) -> tensor<4xf32>
  %maxes = layer.broadcast %max along [1] : (tensor<4xf32>) -> tensor<4x10xf32>
  %shifted = layer.map sub %x, %maxes : (tensor<4x10xf32>, tensor<4x10xf32>) -> tensor<4x10xf32>
  %e = layer.map exp %shifted : (tensor<4x10xf32>) -> tensor<4x10xf32>
  %sum = layer.reduce add %e along [1] : (tensor<4x10xf32>) -> tensor<4xf32>
  %sums = layer.broadcast %sum along [1] : (tensor<4xf32>) -> tensor<4x10xf32>
  %y = layer.map div %e, %sums : (tensor<4x10xf32>, tensor<4x10xf32>) -> tensor<4x10xf32>
  layer.write @y, %y : tensor<4x10xf32>
  return
}

// -----

// CHECK-LABEL: func @views_are_indices
// CHECK:       kernel.nest parallel [6] serial []
// CHECK-NEXT:    kernel.load %{{.+}}[d0 mod 2, -(d0 floordiv 2) + 2]
// CHECK-NEXT:    kernel.store
func.func @views_are_indices() {
  %x = layer.read @x : tensor<2x3xf32>
  %r = layer.reverse %x along [1] : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %t = layer.transpose %r [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %y = layer.reshape %t : (tensor<3x2xf32>) -> tensor<6xf32>
  layer.write @y, %y : tensor<6xf32>
  return
}
