// RUN: onnxc-opt %s --layer-rematerialize | FileCheck %s

// The boundary falls between the two layers. The first one's inner value is recomputed, and the
// second one's is kept.
// CHECK:      %[[X:.+]] = layer.read @x
// CHECK:      %[[W:.+]] = layer.read @w
// CHECK:      %[[SECOND:.+]] = layer.map exp
// CHECK:      layer.write @loss
// CHECK-NEXT: %[[PRODUCT:.+]] = layer.matmul %[[X]], %[[W]]
// CHECK-NEXT: %[[AGAIN:.+]] = layer.map tanh %[[PRODUCT]]
// CHECK-NEXT: layer.map mul %[[AGAIN]], %[[SECOND]]
func.func @step() {
  %x = layer.read @x : tensor<4x4xf32>
  %w = layer.read @w : tensor<4x4xf32>
  %p = layer.matmul %x, %w : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %first = layer.map tanh %p : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %h = layer.slice %first from [0, 0] by [1, 1] : (tensor<4x4xf32>) -> tensor<4x2xf32>
  %v = layer.read @v : tensor<2x4xf32>
  %q = layer.matmul %h, %v : (tensor<4x2xf32>, tensor<2x4xf32>) -> tensor<4x4xf32>
  %second = layer.map exp %q : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %loss = layer.reduce add %second along [0, 1] : (tensor<4x4xf32>) -> tensor<f32>
  layer.write @loss, %loss : tensor<f32>
  %gradient = layer.map mul %first, %second : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  layer.write @w, %gradient : tensor<4x4xf32>
  return
}
