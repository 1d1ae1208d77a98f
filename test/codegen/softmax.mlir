// A softmax is one kernel. On a CPU, the pass that sums the exponentials spills them to the result.
// RUN: onnxc-opt %s --layer-fuse --cpu-assign-layouts --kernel-plan --kernel-outline \
// RUN:   --kernel-to-cpu=keeps-calls | FileCheck %s --check-prefix=CPU
// RUN: onnxc-opt %s --cuda-pipeline | FileCheck %s --check-prefix=CUDA
// RUN: check-numbers %s

// CPU:     kernel.launch
// CPU-NOT: kernel.launch
// CPU:     math.exp
// CPU:     llvm.store
// CPU:     arith.divf
// CPU-NOT: math.exp

// CUDA:     kernel.launch {{.*}} @fused_0
// CUDA-NOT: kernel.launch
// CUDA:     llvm.nvvm.ex2.approx
// CUDA:     llvm.nvvm.shfl.sync.bfly
layer.global input @x : tensor<16x512xf32>
layer.global output @y : tensor<16x512xf32>

func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %x = layer.read @x : tensor<16x512xf32>
  %max = layer.reduce max %x along [1] : (tensor<16x512xf32>) -> tensor<16xf32>
  %maxes = layer.broadcast %max along [1] : (tensor<16xf32>) -> tensor<16x512xf32>
  %shifted = layer.map sub %x, %maxes : (tensor<16x512xf32>, tensor<16x512xf32>) -> tensor<16x512xf32>
  %e = layer.map exp %shifted : (tensor<16x512xf32>) -> tensor<16x512xf32>
  %sum = layer.reduce add %e along [1] : (tensor<16x512xf32>) -> tensor<16xf32>
  %sums = layer.broadcast %sum along [1] : (tensor<16xf32>) -> tensor<16x512xf32>
  %p = layer.map div %e, %sums : (tensor<16x512xf32>, tensor<16x512xf32>) -> tensor<16x512xf32>
  // Scaled to about 1, so that the tolerance is relative.
  %count = layer.constant dense<512.0> : tensor<16x512xf32>
  %y = layer.map mul %p, %count : (tensor<16x512xf32>, tensor<16x512xf32>) -> tensor<16x512xf32>
  layer.write @y, %y : tensor<16x512xf32>
  return
}
