// RUN: onnxc-opt %s --layer-decompose | FileCheck %s --implicit-check-not layer.detach \
// RUN:   --implicit-check-not layer.softmax --implicit-check-not layer.random

// CHECK:       layer.global runtime @seed
// CHECK-LABEL: func @predict
// CHECK:         layer.reduce max
// CHECK:         layer.map exp
// CHECK:         layer.reduce add
// CHECK:         layer.read @seed
// CHECK:         layer.read @step
// CHECK:         %[[SIZE:.+]] = layer.constant dense<3> : tensor<i64>
// CHECK:         layer.write @size, %[[SIZE]]
func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %x = layer.read @x : tensor<2x3xf32>
  %s = layer.softmax %x axis 1 : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %d = layer.detach %s proxy %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  %r = layer.random stream 0 : () -> tensor<2x3xf32>
  %n = layer.extent %x axis 1 : (tensor<2x3xf32>) -> tensor<i64>
  layer.write @y, %d : tensor<2x3xf32>
  layer.write @noise, %r : tensor<2x3xf32>
  layer.write @size, %n : tensor<i64>
  return
}
