// RUN: onnxc-opt %s --layer-apply-optimizer | FileCheck %s
// RUN: onnxc-opt %s --layer-apply-optimizer=optimizer=sgd | FileCheck %s --check-prefix SGD

// The bias corrections come before the backward pass, and leave one square root and one division per element.
// CHECK:       layer.global hyperparameter @lr {initial = dense<1.000000e-03>
// CHECK:       layer.global optimizerstate @exp_avg.w {like = @w}
// CHECK:       layer.global optimizerstate @exp_avg_sq.w {like = @w}
// CHECK-LABEL: func @step.mse
// CHECK:         layer.write @step
// CHECK:         layer.map expm1
// CHECK:         layer.read @backward
// CHECK-NOT:     layer.map {{sqrt|div}}
// CHECK:         layer.map sqrt
// CHECK-NOT:     layer.map sqrt
// CHECK:         layer.map div
// CHECK-NOT:     layer.map {{sqrt|div}}
// CHECK:         layer.write @w
// CHECK-NEXT:    return

// SGD: layer.global hyperparameter @momentum {initial = dense<0.000000e+00>
// SGD: layer.write @momentum_buffer.w
// SGD: layer.write @w
layer.global parameter @w : tensor<3xf32>
layer.global gradient @gradient.w {like = @w} : tensor<3xf32>
layer.global constant @forward : tensor<f32>
layer.global constant @backward : tensor<3xf32>
layer.global runtime @loss : tensor<f32>
func.func @step.mse() attributes {layer.program = #layer.program<step, "mse">} {
  %loss = layer.read @forward : tensor<f32>
  layer.write @loss, %loss : tensor<f32>
  %gradient = layer.read @backward : tensor<3xf32>
  layer.write @gradient.w, %gradient : tensor<3xf32>
  return
}
