// RUN: onnxc-opt %s --split-input-file --verify-diagnostics

func.func @rank(%x: memref<4x4xf32>) {
  kernel.nest parallel [4] serial [] {
    // expected-error @below {{needs 2 indices, but has 1}}
    %0 = kernel.load %x[d0] : memref<4x4xf32>
  }
  return
}

// -----

func.func @no_such_loop(%x: memref<4xf32>) {
  kernel.nest parallel [4] serial [] {
    // expected-error @below {{uses d1 in a nest of 1 loops}}
    %0 = kernel.load %x[d1] : memref<4xf32>
  }
  return
}

// -----

func.func @no_such_symbol(%x: memref<4xf32>) {
  kernel.nest parallel [4] serial [] {
    // expected-error @below {{has no operand for s0}}
    %0 = kernel.load %x[s0] : memref<4xf32>
  }
  return
}

// -----

func.func @empty() {
  // expected-error @below {{has the extents [0]; each must be at least 1}}
  kernel.nest parallel [0] serial [] {
  ^body:
  }
  return
}

// -----

// expected-error @+1 {{expected 0 <= scratchOffset <= privateOffset <= bytes, but they are 64, 256 and 128}}
module attributes {kernel.arena = #kernel.arena<bytes = 128, scratchOffset = 64, privateOffset = 256>} {}

// -----

// expected-error @+1 {{has the attribute "kernel.arena" = 128 : i64; the key must be the name}}
module attributes {kernel.arena = 128} {}
