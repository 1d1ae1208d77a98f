// A matmul with a ReLU in its epilogue.
// RUN: onnxc-opt %s --cpu-pipeline | FileCheck %s --check-prefix=CPU
// RUN: onnxc-opt %s --cuda-pipeline | FileCheck %s --check-prefix=CUDA
// RUN: check-numbers %s

// A tile is 6 rows by 2 vectors, and K is unrolled twice.
// CPU:          kernel.launch {{.*}} @kernel_1 {{.*}} tasks {{[2-9]|[1-9][0-9]}}
// CPU-NOT:      kernel.launch
// CPU:          %{{.+}}:12 = scf.for
// CPU-COUNT-24:   llvm.intr.fmuladd{{.*}} vector<8xf32>
// CPU-NEXT:       scf.yield
// CPU-COUNT-12: llvm.store {{.*}} vector<8xf32>

// CUDA:     kernel.launch {{.*}} @fused_0
// CUDA-NOT: kernel.launch
// CUDA:     func @fused_0
// CUDA:     llvm.nvvm.griddepcontrol.wait
// CUDA:     llvm.nvvm.cp.async.cg.shared.global.16
// CUDA:     llvm.nvvm.barrier
// CUDA:     llvm.nvvm.mma.m16n8k8.row.col.tf32
layer.global input @x : tensor<192x100xf32>
layer.global parameter @w : tensor<100x64xf32>
layer.global output @y : tensor<192x64xf32>

func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %x = layer.read @x : tensor<192x100xf32>
  %w = layer.read @w : tensor<100x64xf32>
  %h = layer.matmul %x, %w : (tensor<192x100xf32>, tensor<100x64xf32>) -> tensor<192x64xf32>
  %y = layer.map relu %h : (tensor<192x64xf32>) -> tensor<192x64xf32>
  layer.write @y, %y : tensor<192x64xf32>
  return
}
