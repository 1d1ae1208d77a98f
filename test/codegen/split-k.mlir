// A weight gradient with a long K and few results is split along K on both targets.
// RUN: onnxc-opt %s --cpu-expand-contractions | FileCheck %s
// RUN: onnxc-opt %s --cuda-expand-contractions | FileCheck %s
// RUN: check-numbers %s

// CHECK: %[[PARTIAL:.+]] = layer.reduce add {{.*}} along [1] : {{.*}} -> tensor<{{[0-9]+}}x16x24xf32>
// CHECK: layer.reduce add %[[PARTIAL]] along [0]
layer.global input @x : tensor<8192x16xf32>
layer.global input @dy : tensor<8192x24xf32>
layer.global output @dw : tensor<16x24xf32>

func.func @predict() attributes {layer.program = #layer.program<predict>} {
  %x = layer.read @x : tensor<8192x16xf32>
  %dy = layer.read @dy : tensor<8192x24xf32>
  %xt = layer.transpose %x [1, 0] : (tensor<8192x16xf32>) -> tensor<16x8192xf32>
  %dw = layer.matmul %xt, %dy : (tensor<16x8192xf32>, tensor<8192x24xf32>) -> tensor<16x24xf32>
  layer.write @dw, %dw : tensor<16x24xf32>
  return
}
