// RUN: onnxc-opt %s --split-input-file --cpu-expand-contractions --layer-fuse --cpu-assign-layouts | FileCheck %s

// Inputs stay row-major. The weight becomes panels of 16 columns, and its momentum follows it.
// CHECK: kernel.global @x layout [16384, 1]
// CHECK: kernel.global @w layout [8, 4096, 16, 1, 256, 16]
// CHECK: kernel.global @momentum layout [8, 4096, 16, 1, 256, 16]
layer.global input @x : tensor<64x256xf32>
layer.global parameter @w : tensor<128x256xf32>
layer.global optimizerstate @momentum {like = @w} : tensor<128x256xf32>
layer.global output @y : tensor<64x256xf32>

// The hidden rows get 16 floats of padding. The second matmul needs the weight transposed.
// CHECK-LABEL: func @step
// CHECK:       kernel.nest parallel [64, 8, 16] serial [256]
// CHECK:         kernel.store %{{.+}}[d0 * 144 + d1 * 16 + d2]
// CHECK:       kernel.nest parallel [16, 16, 8, 16] serial []
// CHECK:       kernel.nest parallel [64, 16, 16] serial [128]
func.func @step() {
  %x = layer.read @x : tensor<64x256xf32>
  %w = layer.read @w : tensor<128x256xf32>
  %wt = layer.transpose %w [1, 0] : (tensor<128x256xf32>) -> tensor<256x128xf32>
  %h = layer.matmul %x, %wt : (tensor<64x256xf32>, tensor<256x128xf32>) -> tensor<64x128xf32>
  %y = layer.matmul %h, %w : (tensor<64x128xf32>, tensor<128x256xf32>) -> tensor<64x256xf32>
  layer.write @y, %y : tensor<64x256xf32>
  return
}

// -----

// A large table that is also a matmul's operand goes in panels, a cache line further apart than
// they are long, although its look-up comes first.
// CHECK: kernel.global @table layout [8192, 16, 8, 131088, 16, 1]
layer.global input @ids : tensor<64xi64>
layer.global input @dy : tensor<64x8192xf32>
layer.global frozen @table : tensor<8192x128xf32>
layer.global output @y : tensor<64x128xf32>
layer.global output @dx : tensor<64x128xf32>
func.func @step() {
  %ids = layer.read @ids : tensor<64xi64>
  %dy = layer.read @dy : tensor<64x8192xf32>
  %table = layer.read @table : tensor<8192x128xf32>
  %y = layer.gather %table[%ids] axis 0 : (tensor<8192x128xf32>, tensor<64xi64>) -> tensor<64x128xf32>
  layer.write @y, %y : tensor<64x128xf32>
  %dx = layer.matmul %dy, %table : (tensor<64x8192xf32>, tensor<8192x128xf32>) -> tensor<64x128xf32>
  layer.write @dx, %dx : tensor<64x128xf32>
  return
}

// -----

// A long row of odd length is padded to whole cache lines.
// CHECK: kernel.global @w layout [50, 112, 100, 1]
layer.global input @x : tensor<64x50xf32>
layer.global parameter @w : tensor<50x100xf32>
layer.global output @y : tensor<64x100xf32>
func.func @step() {
  %x = layer.read @x : tensor<64x50xf32>
  %w = layer.read @w : tensor<50x100xf32>
  %y = layer.matmul %x, %w : (tensor<64x50xf32>, tensor<50x100xf32>) -> tensor<64x100xf32>
  layer.write @y, %y : tensor<64x100xf32>
  return
}
