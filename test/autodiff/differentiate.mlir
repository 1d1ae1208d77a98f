// RUN: onnxc-opt %s --split-input-file --layer-differentiate --layer-canonicalize \
// RUN:   --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s

// Tanh's derivative comes from its output, and an input's gradient before the weight's.
// CHECK:       layer.global frozen @unread
// CHECK:       layer.global gradient @gradient.w {label = "w", like = @w}
// CHECK-LABEL: func @gradients.chain
// CHECK:         %[[H:.+]] = layer.map tanh
// CHECK:         layer.write @loss
// CHECK:         layer.matmul {{.*}} -> tensor<5x3xf32> loc("dense (gradient)"(fused<#layer.backward>
// CHECK:         %[[DW:.+]] = layer.matmul {{.*}} -> tensor<3x2xf32> loc("dense (gradient)"(fused<#layer.backward>
// CHECK:         layer.write @gradient.w, %[[DW]]
// CHECK:         layer.map mul %[[H]], %[[H]]
layer.global parameter @v : tensor<5x3xf32>
layer.global parameter @w : tensor<3x2xf32>
layer.global parameter @unread : tensor<f32>
func.func @gradients.chain() attributes {layer.program = #layer.program<gradients, "chain">} {
  %v = layer.read @v : tensor<5x3xf32>
  %h = layer.map tanh %v : (tensor<5x3xf32>) -> tensor<5x3xf32>
  %w = layer.read @w : tensor<3x2xf32>
  %y = layer.matmul %h, %w : (tensor<5x3xf32>, tensor<3x2xf32>) -> tensor<5x2xf32> loc("dense")
  %l = layer.reduce add %y along [0, 1] : (tensor<5x2xf32>) -> tensor<f32>
  layer.write @loss, %l : tensor<f32>
  return
}

// -----

// The gradients of slices are concatenated, not padded and added.
// CHECK-LABEL: func @gradients.slices
// CHECK-NOT:     layer.pad
// CHECK:         layer.concat {{.*}} (tensor<2xf32>, tensor<1xf32>, tensor<2xf32>) -> tensor<5xf32>
layer.global parameter @w : tensor<5xf32>
func.func @gradients.slices() attributes {layer.program = #layer.program<gradients, "slices">} {
  %w = layer.read @w : tensor<5xf32>
  %a = layer.slice %w from [0] by [1] : (tensor<5xf32>) -> tensor<2xf32>
  %b = layer.slice %w from [3] by [1] : (tensor<5xf32>) -> tensor<2xf32>
  %y = layer.map mul %a, %b : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %l = layer.reduce add %y along [0] : (tensor<2xf32>) -> tensor<f32>
  layer.write @loss, %l : tensor<f32>
  return
}

// -----

// A recurrence's weight gets one matmul over all steps.
// CHECK-LABEL: func @gradients.recurrence
// CHECK:         %[[DW:.+]] = layer.matmul {{.*}} (tensor<3x20xf32>, tensor<20x3xf32>) -> tensor<3x3xf32>
// CHECK-NEXT:    layer.write @gradient.w, %[[DW]]
layer.global input @x : tensor<5x3xf32>
layer.global parameter @w : tensor<3x3xf32>
func.func @gradients.recurrence() attributes {layer.program = #layer.program<gradients, "recurrence">} {
  %w = layer.read @w : tensor<3x3xf32>
  %0 = layer.read @x : tensor<5x3xf32>
  %1 = layer.matmul %0, %w : (tensor<5x3xf32>, tensor<3x3xf32>) -> tensor<5x3xf32>
  %2 = layer.matmul %1, %w : (tensor<5x3xf32>, tensor<3x3xf32>) -> tensor<5x3xf32>
  %3 = layer.matmul %2, %w : (tensor<5x3xf32>, tensor<3x3xf32>) -> tensor<5x3xf32>
  %4 = layer.matmul %3, %w : (tensor<5x3xf32>, tensor<3x3xf32>) -> tensor<5x3xf32>
  %l = layer.reduce add %4 along [0, 1] : (tensor<5x3xf32>) -> tensor<f32>
  layer.write @loss, %l : tensor<f32>
  return
}

// -----

// An activation's derivative is computed in the forward pass, and its gradient is then one multiplication.
// CHECK-LABEL: func @gradients.activation
// CHECK:         layer.map sigmoid
// CHECK:         %[[DERIVATIVE:.+]] = layer.map add {{.*}}layer.materialize
// CHECK:         layer.write @loss
// CHECK:         %[[DX:.+]] = layer.map mul %{{.+}}, %[[DERIVATIVE]]
// CHECK:         layer.matmul %{{.+}}, %[[DX]]
layer.global input @x : tensor<5x3xf32>
layer.global input @t : tensor<5x2xf32>
layer.global parameter @w : tensor<3x2xf32>
func.func @gradients.activation() attributes {layer.program = #layer.program<gradients, "activation">} {
  %x = layer.read @x : tensor<5x3xf32>
  %w = layer.read @w : tensor<3x2xf32>
  %t = layer.read @t : tensor<5x2xf32>
  %h = layer.matmul %x, %w : (tensor<5x3xf32>, tensor<3x2xf32>) -> tensor<5x2xf32>
  %s = layer.map sigmoid %h : (tensor<5x2xf32>) -> tensor<5x2xf32>
  %y = layer.map mul %h, %s : (tensor<5x2xf32>, tensor<5x2xf32>) -> tensor<5x2xf32>
  %e = layer.map mul %y, %t : (tensor<5x2xf32>, tensor<5x2xf32>) -> tensor<5x2xf32>
  %l = layer.reduce add %e along [0, 1] : (tensor<5x2xf32>) -> tensor<f32>
  layer.write @loss, %l : tensor<f32>
  return
}
