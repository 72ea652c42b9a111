// RUN: rock-opt %s --split-input-file --verify-diagnostics --arch sm_80 --rock-from-linalg

func.func @halves(%x: tensor<3xf32>, %y: tensor<6xf32>) -> tensor<6xf32> {
  // expected-error @below {{(d0) -> (d0 floordiv 2) must be a sum of a constant and of multiples of dimensions}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i floordiv 2)>, affine_map<(i) -> (i)>],
                       iterator_types = ["parallel"]} ins(%x : tensor<3xf32>) outs(%y : tensor<6xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<6xf32>
  return %0 : tensor<6xf32>
}

// -----

func.func @spread(%x: tensor<3xf32>, %y: tensor<6xf32>) -> tensor<6xf32> {
  // expected-error @below {{(d0) -> (d0 * 2) of an output is no projected permutation}}
  %0 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i * 2)>],
                       iterator_types = ["parallel"]} ins(%x : tensor<3xf32>) outs(%y : tensor<6xf32>) {
  ^bb0(%a: f32, %b: f32):
    linalg.yield %a : f32
  } -> tensor<6xf32>
  return %0 : tensor<6xf32>
}

// -----

func.func @horner(%x: tensor<8xf32>, %y: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{a reduction must combine its accumulator, once,}}
  %0 = linalg.reduce ins(%x : tensor<8xf32>) outs(%y : tensor<f32>) dimensions = [0] (%a: f32, %total: f32) {
    %1 = arith.mulf %total, %a : f32
    %2 = arith.addf %1, %a : f32
    linalg.yield %2 : f32
  }
  return %0 : tensor<f32>
}

// -----

func.func @alternating(%x: tensor<8xf32>, %y: tensor<f32>) -> tensor<f32> {
  // expected-error @below {{a reduction must combine its accumulator, once,}}
  %0 = linalg.reduce ins(%x : tensor<8xf32>) outs(%y : tensor<f32>) dimensions = [0] (%a: f32, %total: f32) {
    %1 = arith.subf %a, %total : f32
    linalg.yield %1 : f32
  }
  return %0 : tensor<f32>
}

// -----

#each = affine_map<(i) -> (i)>
func.func @scan(%x: tensor<8xf32>, %y: tensor<f32>) -> tensor<8xf32> {
  // expected-error @below {{a result depends on the partial results of a reduction}}
  %0:2 = linalg.generic {indexing_maps = [#each, #each, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
      ins(%x : tensor<8xf32>) outs(%x, %y : tensor<8xf32>, tensor<f32>) {
  ^bb0(%a: f32, %unused: f32, %total: f32):
    %1 = arith.addf %total, %a : f32
    linalg.yield %1, %1 : f32, f32
  } -> (tensor<8xf32>, tensor<f32>)
  return %0#0 : tensor<8xf32>
}

// -----

func.func @branch(%x: tensor<8xf32>, %flag: i1) -> tensor<8xf32> {
  // expected-error @below {{'scf.if' op cannot be imported: Rockwise has no such op on tensors}}
  %0 = scf.if %flag -> tensor<8xf32> {
    scf.yield %x : tensor<8xf32>
  } else {
    scf.yield %x : tensor<8xf32>
  }
  return %0 : tensor<8xf32>
}

// -----

func.func private @inner(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}
func.func @outer(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @below {{run --inline first}}
  %0 = call @inner(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

func.func @first(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}
// expected-error @below {{is a second entry point}}
func.func @second(%x: tensor<8xf32>) -> tensor<8xf32> {
  return %x : tensor<8xf32>
}

// -----

// expected-error @below {{it must return its results}}
func.func @on_buffers(%x: memref<8xf32>) {
  linalg.copy ins(%x : memref<8xf32>) outs(%x : memref<8xf32>)
  return
}

// -----

// expected-error @below {{only scalars and ranked tensors are supported, unlike tensor<*xf32>}}
func.func @unranked(%x: tensor<*xf32>) -> tensor<*xf32> {
  return %x : tensor<*xf32>
}

// -----

func.func @odd_width(%x: tensor<8xi8>) -> tensor<8xi4> {
  // expected-error @below {{i4 is none of the supported element types}}
  %0 = arith.trunci %x : tensor<8xi8> to tensor<8xi4>
  return %0 : tensor<8xi4>
}

// -----

func.func @rounding(%x: tensor<8xf32>) -> tensor<8xf16> {
  // expected-error @below {{the only rounding mode is to_nearest_even}}
  %0 = arith.truncf %x toward_zero : tensor<8xf32> to tensor<8xf16>
  return %0 : tensor<8xf16>
}

// -----

func.func @sized_by_data(%x: tensor<index>) -> tensor<?xf32> {
  %n = tensor.extract %x[] : tensor<index>
  // expected-error @below {{a size must be computed from constants and tensor.dim}}
  %0 = tensor.empty(%n) : tensor<?xf32>
  return %0 : tensor<?xf32>
}

// -----

func.func @contradiction(%x: tensor<?xf32>) -> (tensor<4xf32>, tensor<8xf32>) {
  %0 = tensor.cast %x : tensor<?xf32> to tensor<4xf32>
  // expected-error @below {{the sizes 4 and 8 must be equal}}
  %1 = tensor.cast %x : tensor<?xf32> to tensor<8xf32>
  return %0, %1 : tensor<4xf32>, tensor<8xf32>
}

// -----

func.func @outside(%x: tensor<8xf32>) -> tensor<4xf32> {
  %c6 = arith.constant 6 : index
  // expected-error @below {{4 elements from 6, in steps of 1, are not within an axis of length 8}}
  %0 = tensor.extract_slice %x[%c6] [4] [1] : tensor<8xf32> to tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @weights() -> tensor<8xf32> {
  // expected-error @below {{must be written as dense<...>, or be made an argument}}
  %0 = arith.constant dense_resource<__elided__> : tensor<8xf32>
  return %0 : tensor<8xf32>
}
