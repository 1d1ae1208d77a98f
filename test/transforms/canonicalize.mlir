// RUN: onnxc-opt %s --layer-canonicalize | FileCheck %s

// CHECK-LABEL: func @views_cancel
// CHECK-NEXT:    %[[X:.+]] = layer.read @x
// CHECK-NEXT:    layer.write @y, %[[X]]
func.func @views_cancel() {
  %x = layer.read @x : tensor<2x3xf32>
  %t = layer.transpose %x [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %u = layer.transpose %t [1, 0] : (tensor<3x2xf32>) -> tensor<2x3xf32>
  %c = layer.concat %x, %u axis 0 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<4x3xf32>
  %s = layer.slice %c from [2, 0] by [1, 1] : (tensor<4x3xf32>) -> tensor<2x3xf32>
  layer.write @y, %s : tensor<2x3xf32>
  return
}

// CHECK-LABEL: func @constants_fold
// CHECK-NEXT:    layer.constant dense<[true, false, false]>
// CHECK-NEXT:    layer.write
func.func @constants_fold() {
  %a = layer.constant dense<[1, 2, 3]> : tensor<3xi64>
  %b = layer.constant dense<2> : tensor<3xi64>
  %c = layer.map less %a, %b : (tensor<3xi64>, tensor<3xi64>) -> tensor<3xi1>
  layer.write @y, %c : tensor<3xi1>
  return
}

// A function of a broadcast is computed once, and the large result is never stored.
// CHECK-LABEL: func @broadcasts_stay_views
// CHECK-NEXT:    %[[C:.+]] = layer.constant dense<[-1.0{{.*}}, -2.0{{.*}}]> : tensor<2xf32>
// CHECK-NEXT:    layer.broadcast %[[C]] along [0]
func.func @broadcasts_stay_views() {
  %a = layer.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %b = layer.broadcast %a along [0] : (tensor<2xf32>) -> tensor<1000x2xf32>
  %c = layer.map neg %b : (tensor<1000x2xf32>) -> tensor<1000x2xf32>
  layer.write @y, %c : tensor<1000x2xf32>
  return
}

// CHECK-LABEL: func @last_step_drops_concat
// CHECK-NOT:     layer.concat
// CHECK:         layer.transpose {{.*}} (tensor<1x3xf32>) -> tensor<3x1xf32>
func.func @last_step_drops_concat() {
  %a = layer.read @x : tensor<2x3xf32>
  %b = layer.map neg %a : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %c = layer.concat %a, %b axis 0 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<4x3xf32>
  %t = layer.transpose %c [1, 0] : (tensor<4x3xf32>) -> tensor<3x4xf32>
  %s = layer.slice %t from [0, 3] by [1, 1] : (tensor<3x4xf32>) -> tensor<3x1xf32>
  layer.write @y, %s : tensor<3x1xf32>
  return
}
