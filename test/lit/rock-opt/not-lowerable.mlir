// IR that the pipeline would leave as it is must not come out marked as lowered.

// RUN: rock-opt %s --split-input-file --verify-diagnostics --arch gfx942 --lower-to=target
// RUN: rock-opt %s --split-input-file --verify-diagnostics --lower-to=threadwise

func.func @product(%a: memref<4x4xf32>, %c: memref<4x4xf32>) {
  // expected-error @below {{'linalg.matmul' op cannot be lowered, since Rockwise has no passes for the linalg dialect}}
  linalg.matmul ins(%a, %a : memref<4x4xf32>, memref<4x4xf32>) outs(%c : memref<4x4xf32>)
  return
}

// -----

gpu.module @kernels {
  gpu.func @copy(%a: memref<4xf32>, %b: memref<4xf32>) kernel {
    // expected-error @below {{'linalg.copy' op cannot be lowered}}
    linalg.copy ins(%a : memref<4xf32>) outs(%b : memref<4xf32>)
    gpu.return
  }
}

// -----

gpu.module @kernels {
  gpu.func @double(%a: tensor<4xf32>) kernel {
    // expected-error @below {{'arith.addf' op cannot be lowered, since it gives a tensor}}
    %b = arith.addf %a, %a : tensor<4xf32>
    gpu.return
  }
}

// -----

// expected-error @below {{holds no kernel gpu.func}}
module attributes {rock.stage = "target"} {
  func.func @host() {
    return
  }
}
