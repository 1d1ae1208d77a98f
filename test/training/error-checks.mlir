// RUN: onnxc-opt %s --layer-add-error-checks | FileCheck %s

// Indices that are an input are checked by the data loader. Computed ones are checked in the program.
// CHECK:       #layer.error_messages<"the loss is not finite", "computed: an index is outside [-5, 4]",
// CHECK-SAME:    "a running statistic is not finite">
// CHECK:       layer.global input @ids {index_limit = 7 : i64, index_user = "direct"}
// CHECK-LABEL: func @step.mse
// CHECK-NOT:     layer.write @seen
// CHECK:         layer.write @loss
// CHECK:         %[[OK:.+]] = layer.map equal %[[CODE:[0-9]+]], %{{.+}} {layer.materialize = #layer.materialize}
// CHECK:         %[[LIMIT:.+]] = layer.map select %[[OK]], {{.+}} -> tensor<f32>
// CHECK:         layer.write @fault, %[[CODE]]
// CHECK:         %[[ACCEPTED:.+]] = layer.map less %{{.+}}, %[[LIMIT]]
// CHECK-NEXT:    %[[OLD:.+]] = layer.read @seen
// CHECK-NEXT:    %[[NEW:.+]] = layer.map select %[[ACCEPTED]], %{{.+}}, %[[OLD]]
// CHECK-NEXT:    layer.write @seen, %[[NEW]]
// CHECK:         %[[REJECTED:.+]] = layer.map xor %[[ACCEPTED]]
// CHECK-NEXT:    layer.write @fault, %{{.+}} if %[[REJECTED]]
layer.global input @ids : tensor<i64>
layer.global statistic @seen : tensor<f32>
layer.global runtime @loss : tensor<f32>
func.func @step.mse() attributes {layer.program = #layer.program<step, "mse">} {
  %ids = layer.read @ids : tensor<i64>
  %a = layer.check %ids limit 7 : (tensor<i64>) -> tensor<i64> loc("direct")
  %twice = layer.map add %a, %a : (tensor<i64>, tensor<i64>) -> tensor<i64>
  %b = layer.check %twice limit 5 : (tensor<i64>) -> tensor<i64> loc("computed")
  %loss = layer.map cast %b : (tensor<i64>) -> tensor<f32>
  layer.write @seen, %loss : tensor<f32>
  layer.write @loss, %loss : tensor<f32>
  return
}
