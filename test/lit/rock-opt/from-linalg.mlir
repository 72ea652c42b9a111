// RUN: rock-opt %s --arch gfx942 --rock-from-linalg > %t.mlir && FileCheck %s < %t.mlir
// RUN: rock-opt %s --arch gfx942 --lower-to=threadwise | FileCheck %s --check-prefix=LOWERED
// RUN: not rock-opt %t.mlir --rock-from-linalg 2>&1 | FileCheck %s --check-prefix=AGAIN

// CHECK: rock.arch = "gfx942"
// CHECK-SAME: rock.name = "layer"
// CHECK: gpu.func @layer_0_gemm
// CHECK: "rock.blockwise_gemm
// CHECK: math.exp
// CHECK-NOT: gpu.func
// CHECK-NOT: linalg.

// LOWERED: rock.stage = "threadwise"
// LOWERED: gpu.func @layer_0_gemm

// AGAIN: holds no func.func with a body

func.func @layer(%a: tensor<32x32xf16>, %b: tensor<32x32xf16>, %c: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<32x32xf16>, tensor<32x32xf16>) outs(%c : tensor<32x32xf32>) -> tensor<32x32xf32>
  %1 = linalg.exp ins(%0 : tensor<32x32xf32>) outs(%c : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %1 : tensor<32x32xf32>
}
