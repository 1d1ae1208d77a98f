// RUN: onnxc-opt %s --onnx-to-layer='batch=4 dims=T=3' --layer-canonicalize | FileCheck %s

// Shapes are computed at compile time, and broadcasting becomes explicit.
// CHECK:       module attributes {layer.batch = #layer.batch<size = 4>}
// CHECK:       layer.global input @input.x {{.*}} : tensor<4x3x2xf32>
// CHECK:       layer.global output @output.y {{.*}} : tensor<4x6xf32>
// CHECK-LABEL: func @predict
// CHECK-NEXT:    %[[X:.+]] = layer.read @input.x
// CHECK-NEXT:    %[[FLAT:.+]] = layer.reshape %[[X]] : {{.*}} -> tensor<4x6xf32>
// CHECK-NEXT:    %[[B:.+]] = layer.read @bias
// CHECK-NEXT:    %[[WIDE:.+]] = layer.broadcast %[[B]] along [0]
// CHECK-NEXT:    %[[Y:.+]] = layer.map add %[[FLAT]], %[[WIDE]]
// CHECK-NEXT:    layer.write @output.y, %[[Y]]

// Dropout drops only in training.
// CHECK-LABEL: func @train
// CHECK:         layer.random stream 0 like
layer.global parameter @bias : tensor<6xf32>
func.func @graph() {
  %x = onnx.input "x" float ["N", "T", 2]
  %rows = onnx.node "Shape" version 15(%x) {end = 1} : !onnx.value
  %rest = onnx.node "Constant" version 13() {value_ints = array<i64: -1>} : !onnx.value
  %shape = onnx.node "Concat" version 13(%rows, %rest) {axis = 0} : !onnx.value
  %flat = onnx.node "Reshape" version 14(%x, %shape) {} : !onnx.value
  %bias = onnx.weight @bias
  %sum = onnx.node "Add" version 14(%flat, %bias) {} : !onnx.value
  %y = onnx.node "Dropout" version 13(%sum) {} : !onnx.value
  onnx.output "y" = %y ["N", 6]
  return
}
