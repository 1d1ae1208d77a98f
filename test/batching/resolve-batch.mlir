// RUN: onnxc-opt %s --split-input-file --layer-resolve-batch=batch=6 | FileCheck %s

// A sum over rows masks the padding rows, and the valid row count is read at run time.
// CHECK-LABEL: module @combined attributes {layer.batch = #layer.batch<size = 6>}
// CHECK:         %[[X:.+]] = layer.read @x
// CHECK:         layer.read @rows
// CHECK:         %[[VALID:.+]] = layer.map select %{{.+}}, %[[X]], %
// CHECK:         layer.reduce add %[[VALID]] along [0]
// CHECK:         %[[ROWS:.+]] = layer.read @rows
// CHECK:         layer.write @count, %[[ROWS]]
module @combined attributes {layer.batch = #layer.batch<size = 6>} {
  layer.global input @x : tensor<6x3xf32>
  layer.global statistic @total : tensor<3xf32>
  layer.global statistic @count : tensor<i64>
  func.func @train() attributes {layer.program = #layer.program<train>} {
    %x = layer.read @x : tensor<6x3xf32>
    %s = layer.reduce add %x along [0] : (tensor<6x3xf32>) -> tensor<3xf32>
    %n = layer.extent %x axis 0 : (tensor<6x3xf32>) -> tensor<i64>
    layer.write @total, %s : tensor<3xf32>
    layer.write @count, %n : tensor<i64>
    return
  }
}

// -----

// Only the 2 that is the batch grows, and the output gets its batch axis first.
// CHECK-LABEL: module @fixed attributes {layer.batch = #layer.batch<size = 6>}
// CHECK:         layer.global output @y : tensor<6x2xf32>
// CHECK:         layer.broadcast %{{.+}} along [1] : (tensor<2xf32>) -> tensor<2x6xf32>
module @fixed attributes {layer.batch = #layer.batch<size = 2, isFixed = true>} {
  layer.global input @x : tensor<2x2xf32>
  layer.global parameter @b : tensor<2xf32>
  layer.global output @y : tensor<2x2xf32>
  func.func @train() attributes {layer.program = #layer.program<train>} {
    %x = layer.read @x : tensor<2x2xf32>
    %t = layer.transpose %x [1, 0] : (tensor<2x2xf32>) -> tensor<2x2xf32>
    %b = layer.read @b : tensor<2xf32>
    %w = layer.broadcast %b along [1] : (tensor<2xf32>) -> tensor<2x2xf32>
    %y = layer.map add %t, %w : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
    layer.write @y, %y : tensor<2x2xf32>
    return
  }
}

// -----

// A graph for one row applies to each, even where it sums over its axis of size 1.
// CHECK-LABEL: module @single
// CHECK:         layer.reduce add %{{.+}} along [1, 2] : (tensor<6x1x3xf32>) -> tensor<6xf32>
module @single attributes {layer.batch = #layer.batch<size = 1, isFixed = true>} {
  layer.global input @x : tensor<1x3xf32>
  layer.global output @y : tensor<f32>
  func.func @train() attributes {layer.program = #layer.program<train>} {
    %x = layer.read @x : tensor<1x3xf32>
    %y = layer.reduce add %x along [0, 1] : (tensor<1x3xf32>) -> tensor<f32>
    layer.write @y, %y : tensor<f32>
    return
  }
}

// -----

// CHECK-LABEL: module @mixed attributes {layer.batch = #layer.batch<size = 6, crossBatchNode = "flip">}
module @mixed attributes {layer.batch = #layer.batch<size = 6>} {
  layer.global input @x : tensor<6xf32>
  layer.global output @y : tensor<6xf32>
  func.func @train() attributes {layer.program = #layer.program<train>} {
    %x = layer.read @x : tensor<6xf32>
    %y = layer.reverse %x along [0] : (tensor<6xf32>) -> tensor<6xf32> loc("flip")
    layer.write @y, %y : tensor<6xf32>
    return
  }
}
