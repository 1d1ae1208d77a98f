// RUN: onnxc-opt %s --cpu-pack-bf16=panel-width=32 --cpu-pair-bf16 | FileCheck %s

// h is stored in bfloat16, and its pairs are read in place. The transposed copy of w is replaced by
// one that also rounds and interleaves.
// CHECK-LABEL: func @in_place
// CHECK:      kernel.nest parallel [4096] serial []
// CHECK:        kernel.store {{.*}} : memref<4096xbf16>
// CHECK-NEXT: }
// CHECK-NOT:  kernel.nest
// CHECK:      kernel.nest parallel [32, 32] serial []
// CHECK-NEXT:   kernel.load %[[W:.+]][d0 * 2 + d1 * 64]
// CHECK-NEXT:   kernel.load %[[W]][d0 * 2 + d1 * 64 + 1]
// CHECK:        kernel.store {{.*}}[d0 * 32 + d1] : memref<1024xi32>
// CHECK:      kernel.nest parallel [64, 32] serial [32]
// CHECK-NEXT:   %[[ROW:.+]] = kernel.load %{{.+}}[d0 * 32 + d2] : memref<2048xi32>
// CHECK-NEXT:   %[[COLUMN:.+]] = kernel.load %{{.+}}[d1 + d2 * 32] : memref<1024xi32>
// CHECK-NEXT:   kernel.dot %[[ROW]], %[[COLUMN]]
func.func @in_place() {
  %x = kernel.buffer @x : memref<4096xf32>
  %w = kernel.buffer @w : memref<2048xf32>
  %y = kernel.buffer @y : memref<2048xf32>
  %h = kernel.buffer : memref<4096xf32>
  %transposed = kernel.buffer : memref<2048xf32>
  kernel.nest parallel [4096] serial [] {
    %0 = kernel.load %x[d0] : memref<4096xf32>
    %1 = math.tanh %0 : f32
    kernel.store %1, %h[d0] : memref<4096xf32>
  }
  kernel.nest parallel [64, 32] serial [] {
    %0 = kernel.load %w[d0 + d1 * 64] : memref<2048xf32>
    kernel.store %0, %transposed[d0 * 32 + d1] : memref<2048xf32>
  }
  kernel.nest parallel [64, 32] serial [64] {
    %0 = kernel.load %h[d0 * 64 + d2] : memref<4096xf32>
    %1 = kernel.load %transposed[d2 * 32 + d1] : memref<2048xf32>
    %2 = arith.mulf %0, %1 : f32
    %3 = kernel.reduce add %2 : f32
    kernel.store %3, %y[d0 * 32 + d1] : memref<2048xf32>
  }
  return
}

// Both operands of an odd K are copied, with a zero at the end.
// CHECK-LABEL: func @odd_depth
// CHECK:      kernel.nest parallel [64, 34] serial []
// CHECK:        arith.select
// CHECK:      kernel.nest parallel [17, 32] serial []
// CHECK:        arith.select
// CHECK:      kernel.nest parallel [64, 32] serial [17]
// CHECK:        kernel.dot
func.func @odd_depth() {
  %x = kernel.buffer @x : memref<2112xf32>
  %w = kernel.buffer @w : memref<1056xf32>
  %y = kernel.buffer @y : memref<2048xf32>
  kernel.nest parallel [64, 32] serial [33] {
    %0 = kernel.load %x[d0 * 33 + d2] : memref<2112xf32>
    %1 = kernel.load %w[d2 * 32 + d1] : memref<1056xf32>
    %2 = arith.mulf %0, %1 : f32
    %3 = kernel.reduce add %2 : f32
    kernel.store %3, %y[d0 * 32 + d1] : memref<2048xf32>
  }
  return
}
