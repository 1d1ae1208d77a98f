// RUN: onnxc-opt %s --split-input-file --verify-diagnostics

func.func @no_implicit_broadcasting(%x: tensor<2x3xf32>, %y: tensor<3xf32>) {
  // expected-error @+1 {{expected the shape [2, 3], not [3]}}
  %0 = layer.map add %x, %y : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @elements(%x: tensor<3xi64>) {
  // expected-error @+1 {{expected float elements, not integer}}
  %0 = layer.map exp %x : (tensor<3xi64>) -> tensor<3xi64>
  return
}

// -----

func.func @arity(%x: tensor<3xf32>) {
  // expected-error @+1 {{mul takes 2 operands}}
  %0 = layer.map mul %x : (tensor<3xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @permutation(%x: tensor<2x2xf32>) {
  // expected-error @+1 {{[0, 0] is not a permutation of the axes of [2, 2]}}
  %0 = layer.transpose %x [0, 0] : (tensor<2x2xf32>) -> tensor<2x2xf32>
  return
}

// -----

func.func @axes(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{the axes [1, 0] must be distinct and ascending}}
  %0 = layer.reduce add %x along [1, 0] : (tensor<2x3xf32>) -> tensor<f32>
  return
}

// -----

func.func @slice(%x: tensor<5xf32>) {
  // expected-error @+1 {{the slice [3] at offsets [1] with steps [2] does not fit in [5]}}
  %0 = layer.slice %x from [1] by [2] : (tensor<5xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @windows(%x: tensor<5xf32>) {
  // expected-error @+1 {{the windows [3, 2] do not fit in [5]}}
  %0 = layer.unfold %x strides [2] dilations [1] : (tensor<5xf32>) -> tensor<3x2xf32>
  return
}

// -----

func.func @matmul(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{cannot multiply [2, 3] by [2, 3]: 3 ≠ 2}}
  %0 = layer.matmul %x, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

// expected-error @+1 {{has the attribute "layer.bacth" = #layer.batch<size = 4>; the key must be the name}}
module attributes {layer.bacth = #layer.batch<size = 4>} {}

// -----

// expected-error @+1 {{has the attribute "layer.batch" = 4 : i64; the key must be the name}}
module attributes {layer.batch = 4} {}

// -----

// expected-error @+1 {{the batch size -1 is negative}}
module attributes {layer.batch = #layer.batch<size = -1>} {}

// -----

// expected-error @+1 {{a program of kind step needs a loss}}
func.func private @step() attributes {layer.program = #layer.program<step>}

// -----

// expected-error @+1 {{a program of kind predict cannot have a loss}}
func.func private @predict() attributes {layer.program = #layer.program<predict, "mse">}

// -----

// expected-error @+1 {{the layout has 1 values; expected (size, stride) pairs}}
#entry = #layer.state_entry<key = "w", shape = [2], offsets = [0], layout = [2]>

// -----

// expected-error @+1 {{has batch_axis 2, but rank 2}}
layer.global input @x {batch_axis = 2} : tensor<4x3xf32>

// -----

// expected-error @+1 {{holds labels, but has no index_limit}}
layer.global target @t {domain = 1 : i32} : tensor<4xi64>
