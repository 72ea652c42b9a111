// relu(x @ w + bias), as a front end writes it. Rockwise makes one kernel of it: see linear_relu.py, or run
//   rock-opt linear_relu.mlir --arch gfx942 --lower-to=asm

#each = affine_map<(m, n) -> (m, n)>
#column = affine_map<(m, n) -> (n)>

// The number of rows is known only at each call.
func.func @linear_relu(%x: tensor<?x128xbf16>, %w: tensor<128x256xbf16>, %bias: tensor<256xf32>)
    -> tensor<?x256xbf16> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x128xbf16>

  // These take no memory: they become the GEMM's accumulator, in f32.
  %empty = tensor.empty(%rows) : tensor<?x256xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x256xf32>) -> tensor<?x256xf32>
  %product = linalg.matmul ins(%x, %w : tensor<?x128xbf16>, tensor<128x256xbf16>)
                           outs(%zeros : tensor<?x256xf32>) -> tensor<?x256xf32>

  // This becomes its epilogue.
  %init = tensor.empty(%rows) : tensor<?x256xbf16>
  %result = linalg.generic {indexing_maps = [#each, #column, #each], iterator_types = ["parallel", "parallel"]}
      ins(%product, %bias : tensor<?x256xf32>, tensor<256xf32>) outs(%init : tensor<?x256xbf16>) {
  ^bb0(%p: f32, %b: f32, %unused: bf16):
    %sum = arith.addf %p, %b : f32
    %positive = arith.maximumf %sum, %zero : f32
    %rounded = arith.truncf %positive : f32 to bf16
    linalg.yield %rounded : bf16
  } -> tensor<?x256xbf16>
  return %result : tensor<?x256xbf16>
}
