// RUN: onnxc-opt %s --layer-add-loss 2>&1 | FileCheck %s
// CHECK:       loss: cross-entropy, since the graph ends in a softmax
// CHECK:       loss = "cross-entropy", target = @"target.cross-entropy", classCount = 3>
// CHECK:       layer.global target @"target.cross-entropy" {{.*}} : tensor<4x5xi64>
// CHECK-NOT:   func @train
// CHECK-LABEL: func @"evaluate.cross-entropy"
// CHECK-NOT:     layer.softmax
// CHECK:         layer.write @correct
// CHECK:         layer.write @loss_weight
// CHECK:         layer.write @loss,
// CHECK-LABEL: func @"gradients.cross-entropy"
// CHECK-NOT:     layer.write @seen
// CHECK-LABEL: func @"step.cross-entropy"
// CHECK:         layer.write @seen

// Other losses take the output as it is.
// RUN: onnxc-opt %s --layer-add-loss=loss=mse | FileCheck %s --check-prefix MSE
// MSE-LABEL: func @step.mse
// MSE:         layer.softmax

// RUN: not onnxc-opt %s --layer-add-loss=class-axis=0 2>&1 | FileCheck %s --check-prefix AXIS
// AXIS: error: axis 0 of the output [4, 3, 5] cannot hold classes; see --class-axis
module attributes {layer.batch = #layer.batch<size = 4>} {
  layer.global input @x : tensor<4x3x5xf32>
  layer.global statistic @seen : tensor<4x3x5xf32>
  layer.global output @y : tensor<4x3x5xf32>
  func.func @predict() attributes {layer.program = #layer.program<predict>} {
    %x = layer.read @x : tensor<4x3x5xf32>
    %y = layer.softmax %x axis 1 : (tensor<4x3x5xf32>) -> tensor<4x3x5xf32>
    layer.write @y, %y : tensor<4x3x5xf32>
    return
  }
  func.func @train() attributes {layer.program = #layer.program<train>} {
    %x = layer.read @x : tensor<4x3x5xf32>
    %y = layer.softmax %x axis 1 : (tensor<4x3x5xf32>) -> tensor<4x3x5xf32>
    layer.write @seen, %x : tensor<4x3x5xf32>
    layer.write @y, %y : tensor<4x3x5xf32>
    return
  }
}
