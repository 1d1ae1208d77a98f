// RUN: onnxc-opt %s --kernel-plan | FileCheck %s
// RUN: onnxc-opt %s --kernel-plan --kernel-outline | FileCheck %s --check-prefix=OUTLINE
// RUN: onnxc-opt %s --cuda-schedule-launches | FileCheck %s --check-prefix=OVERLAP

// CHECK: scratchOffset = 384
// CHECK: kernel.global @x at 128
kernel.global @x : memref<64xf32> #layer.tensor_info<label = "x", role = input, type = tensor<64xf32>>

// The third temporary reuses the offset of the first, which is dead by then.
// CHECK:      kernel.buffer @x at 128
// CHECK-NEXT: kernel.buffer at 384
// CHECK-NEXT: kernel.buffer at 640
// CHECK-NEXT: kernel.buffer at 384

// Nests that differ only in their buffers, and in where they start in them, share a function.
// OUTLINE:      kernel.launch "first" @kernel_1 [128, 384]
// OUTLINE-NEXT: kernel.launch "" @kernel_1 [384, 640]
// OUTLINE-NEXT: kernel.launch "" @kernel_1 [256, 768]
// OUTLINE-NEXT: kernel.launch "" @kernel_1 [640, 384]
// OUTLINE-NOT:  @kernel_2

// Each of these small nests continues in the block of those that it depends on: one launch.
// OVERLAP:         kernel.nest parallel [32] serial [] attributes {block_loops = array<i64>}
// OVERLAP-COUNT-3: kernel.nest overlaps parallel [32] serial [] attributes {block_loops = array<i64>, continues}
func.func @step() {
  %x = kernel.buffer @x : memref<64xf32>
  %a = kernel.buffer : memref<64xf32>
  %b = kernel.buffer : memref<64xf32>
  %c = kernel.buffer : memref<64xf32>
  kernel.nest parallel [32] serial [] {
    %0 = kernel.load %x[d0] : memref<64xf32>
    kernel.store %0, %a[d0] : memref<64xf32>
  } loc("first")
  kernel.nest parallel [32] serial [] {
    %0 = kernel.load %a[d0] : memref<64xf32>
    kernel.store %0, %b[d0] : memref<64xf32>
  }
  kernel.nest parallel [32] serial [] {
    %0 = kernel.load %x[d0 + 32] : memref<64xf32>
    kernel.store %0, %b[d0 + 32] : memref<64xf32>
  }
  kernel.nest parallel [32] serial [] {
    %0 = kernel.load %b[d0] : memref<64xf32>
    kernel.store %0, %c[d0] : memref<64xf32>
  }
  return
}
