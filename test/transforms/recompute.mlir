// RUN: onnxc-opt %s --layer-recompute=includes-cheap | FileCheck %s

// The backward pass keeps x anyway, so it repeats the ReLU. The exponential is too expensive.
// CHECK:      %[[X:.+]] = layer.matmul
// CHECK:      %[[E:.+]] = layer.map exp
// CHECK:      layer.write @loss
// CHECK-NEXT: %[[Y:.+]] = layer.map relu %[[X]]
// CHECK-NEXT: %[[P:.+]] = layer.map mul %[[Y]], %[[X]]
// CHECK-NEXT: layer.map mul %[[P]], %[[E]]
!large = tensor<4096x4096xf32>
func.func @step() {
  %w = layer.read @w : !large
  %x = layer.matmul %w, %w : (!large, !large) -> !large
  %y = layer.map relu %x : (!large) -> !large
  %e = layer.map exp %y : (!large) -> !large
  %loss = layer.reduce add %e along [0, 1] : (!large) -> tensor<f32>
  layer.write @loss, %loss : tensor<f32>
  %p = layer.map mul %y, %x : (!large, !large) -> !large
  %g = layer.map mul %p, %e : (!large, !large) -> !large
  layer.write @w, %g : !large
  return
}
