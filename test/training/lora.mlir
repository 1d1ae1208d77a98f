// RUN: onnxc-opt %s --layer-add-lora --layer-merge-lora | FileCheck %s

// CHECK:       layer.global statistic @w : tensor<3x5xf32>
// CHECK:       layer.global parameter @lora_P.w {{.*}} : tensor<3x2xf32>
// CHECK:       layer.global parameter @lora_Q.w {{.*}} : tensor<2x5xf32>
layer.global statistic @w {lora_rank = 2} : tensor<3x5xf32>

// The factors are only in the proxy, so they add no work to the forward pass.
// CHECK-LABEL: func @train
// CHECK:         %[[Y:.+]] = layer.matmul
// CHECK:         %[[PROXY:.+]] = layer.map add %[[Y]]
// CHECK:         %[[RESULT:.+]] = layer.detach %[[Y]] proxy %[[PROXY]]
// CHECK:         layer.write @y, %[[RESULT]]
func.func @train() attributes {layer.program = #layer.program<train>} {
  %x = layer.read @x : tensor<4x3xf32>
  %w = layer.read @w : tensor<3x5xf32>
  %y = layer.matmul %x, %w : (tensor<4x3xf32>, tensor<3x5xf32>) -> tensor<4x5xf32>
  layer.write @y, %y : tensor<4x5xf32>
  return
}

// CHECK-LABEL: func @step.mse
// CHECK:         layer.matmul {{.*}} (tensor<3x4xf32>, tensor<4x5xf32>) -> tensor<3x5xf32>
// CHECK:         layer.write @w
func.func @step.mse() attributes {layer.program = #layer.program<step, "mse">} {
  %p = layer.read @p : tensor<3x2xf32>
  %q = layer.read @q : tensor<2x5xf32>
  layer.write @lora_P.w, %p : tensor<3x2xf32>
  layer.write @lora_Q.w, %q : tensor<2x5xf32>
  return
}
