// RUN: onnxc-opt %s --kernel-prepack | FileCheck %s

kernel.global @frozen : memref<8xf32> #layer.tensor_info<label = "frozen", role = frozen, type = tensor<8xf32>>
kernel.global @trained : memref<8xf32> #layer.tensor_info<label = "trained", role = parameter, type = tensor<8xf32>>

// CHECK:     kernel.global @prepared.1
// CHECK-NOT: kernel.global

// CHECK-LABEL: @step
// CHECK:         kernel.buffer @prepared.1
// CHECK-NOT:     math.sqrt
func.func @step() {
  %frozen = kernel.buffer @frozen : memref<8xf32>
  %trained = kernel.buffer @trained : memref<8xf32>
  %root = kernel.buffer : memref<8xf32>
  kernel.nest parallel [8] serial [] {
    %0 = kernel.load %frozen[d0] : memref<8xf32>
    %1 = math.sqrt %0 : f32
    kernel.store %1, %root[d0] : memref<8xf32>
  }
  kernel.nest parallel [8] serial [] {
    %0 = kernel.load %root[d0] : memref<8xf32>
    kernel.store %0, %trained[d0] : memref<8xf32>
  }
  return
}

// The same work is shared. Work on a weight that the step writes stays.
// CHECK-LABEL: @predict
// CHECK:         kernel.buffer @prepared.1
// CHECK-NOT:     math.sqrt
// CHECK:         math.exp
func.func @predict() {
  %frozen = kernel.buffer @frozen : memref<8xf32>
  %trained = kernel.buffer @trained : memref<8xf32>
  %root = kernel.buffer : memref<8xf32>
  %power = kernel.buffer : memref<8xf32>
  kernel.nest parallel [8] serial [] {
    %0 = kernel.load %frozen[d0] : memref<8xf32>
    %1 = math.sqrt %0 : f32
    kernel.store %1, %root[d0] : memref<8xf32>
  }
  kernel.nest parallel [8] serial [] {
    %0 = kernel.load %trained[d0] : memref<8xf32>
    %1 = kernel.load %root[d0] : memref<8xf32>
    %2 = math.exp %0 : f32
    %3 = arith.mulf %1, %2 : f32
    kernel.store %3, %power[d0] : memref<8xf32>
  }
  return
}

// CHECK-LABEL: @prepare(
// CHECK:         math.sqrt
// CHECK-NOT:     kernel.nest
