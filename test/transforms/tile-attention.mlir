// RUN: onnxc-opt %s --layer-tile-attention=min-queries=2 | FileCheck %s \
// RUN:   --implicit-check-not layer.softmax

// Each pair of queries attends to the keys up to its own, and the division follows the matmul.
// CHECK-LABEL: func @predict
// CHECK:         layer.map exp {{.*}} -> tensor<2x2xf32>
// CHECK:         %[[OUTPUT:.+]] = layer.matmul {{.*}} -> tensor<2x3xf32>
// CHECK:         layer.map div %[[OUTPUT]]
// CHECK:         layer.map exp {{.*}} -> tensor<2x4xf32>
// CHECK:         layer.concat
func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %q = layer.read @q : tensor<4x3xf32>
  %k = layer.read @k : tensor<3x4xf32>
  %v = layer.read @v : tensor<4x3xf32>
  %query = layer.iota axis 0 : () -> tensor<4x4xf32>
  %key = layer.iota axis 1 : () -> tensor<4x4xf32>
  %past = layer.map lessequal %key, %query : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xi1>
  %masked = layer.constant dense<0xFF800000> : tensor<4x4xf32>
  %s = layer.matmul %q, %k : (tensor<4x3xf32>, tensor<3x4xf32>) -> tensor<4x4xf32>
  %m = layer.map select %past, %s, %masked : (tensor<4x4xi1>, tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %p = layer.softmax %m axis 1 : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = layer.matmul %p, %v : (tensor<4x4xf32>, tensor<4x3xf32>) -> tensor<4x3xf32>
  layer.write @y, %y : tensor<4x3xf32>
  return
}
