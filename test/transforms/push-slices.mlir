// RUN: onnxc-opt %s --layer-push-slices | FileCheck %s

// The first matmul has another reader, so only the second one shrinks to the sliced row.
// CHECK:      %[[H:.+]] = layer.matmul {{.*}} -> tensor<9x4xf32>
// CHECK:      layer.slice {{.*}} from [0, 2, 0, 0]
// CHECK:      %[[ROW:.+]] = layer.matmul {{.*}} -> tensor<1x4xf32>
// CHECK-NEXT: %[[Y:.+]] = layer.map tanh %[[ROW]]
// CHECK-NEXT: layer.write @y, %[[Y]]
// CHECK-NEXT: layer.write @h, %[[H]]
func.func @predict() {
  %x = layer.read @x : tensor<9x4xf32>
  %w = layer.read @w : tensor<4x4xf32>
  %h = layer.matmul %x, %w : (tensor<9x4xf32>, tensor<4x4xf32>) -> tensor<9x4xf32>
  %p = layer.matmul %h, %w : (tensor<9x4xf32>, tensor<4x4xf32>) -> tensor<9x4xf32>
  %t = layer.map tanh %p : (tensor<9x4xf32>) -> tensor<9x4xf32>
  %y = layer.slice %t from [2, 0] by [1, 1] : (tensor<9x4xf32>) -> tensor<1x4xf32>
  layer.write @y, %y : tensor<1x4xf32>
  layer.write @h, %h : tensor<9x4xf32>
  return
}
