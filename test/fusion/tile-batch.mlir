// RUN: onnxc-opt %s --cpu-tile-batch | FileCheck %s

kernel.global @x : memref<262144xf32> #layer.tensor_info<label = "x", role = input, type = tensor<262144xf32>>
kernel.global @y : memref<262144xf32> #layer.tensor_info<label = "y", role = output, type = tensor<262144xf32>>

// Each of 32 images is reversed on its own, so one image at a time passes from nest to nest.
// CHECK-LABEL: @within_images
// CHECK:         %[[ONE:.+]] = kernel.buffer : memref<8192xf32, 1>
// CHECK:         kernel.batch_tile 32
// CHECK:           kernel.nest parallel [32, 8192] serial [] attributes {sliced = 0
// CHECK:             kernel.store %{{.+}}, %[[ONE]][d1]
// CHECK:           kernel.nest parallel [32, 8192] serial [] attributes {sliced = 0
// CHECK:             kernel.load %[[ONE]][-d1 + 8191]
func.func @within_images() {
  %x = kernel.buffer @x : memref<262144xf32>
  %y = kernel.buffer @y : memref<262144xf32>
  %between = kernel.buffer : memref<262144xf32>
  kernel.nest parallel [262144] serial [] {
    %0 = kernel.load %x[d0] : memref<262144xf32>
    kernel.store %0, %between[d0] : memref<262144xf32>
  }
  kernel.nest parallel [32, 8192] serial [] {
    %0 = kernel.load %between[d0 * 8192 + 8191 - d1] : memref<262144xf32>
    kernel.store %0, %y[d0 * 8192 + d1] : memref<262144xf32>
  }
  return
}

// Here the last element of each slice comes from the next one.
// CHECK-LABEL: @across_images
// CHECK-NOT:     kernel.batch_tile
func.func @across_images() {
  %x = kernel.buffer @x : memref<262144xf32>
  %y = kernel.buffer @y : memref<262144xf32>
  %between = kernel.buffer : memref<262145xf32>
  kernel.nest parallel [262144] serial [] {
    %0 = kernel.load %x[d0] : memref<262144xf32>
    kernel.store %0, %between[d0] : memref<262145xf32>
  }
  kernel.nest parallel [262144] serial [] {
    %0 = kernel.load %between[d0 + 1] : memref<262145xf32>
    kernel.store %0, %y[d0] : memref<262144xf32>
  }
  return
}
