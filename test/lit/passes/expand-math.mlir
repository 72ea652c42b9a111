// RUN: rock-opt %s --split-input-file --verify-diagnostics --rock-expand-math --canonicalize | FileCheck %s

// CHECK-LABEL: @approximate
// CHECK-NEXT: %[[POWER:.*]] = llvm.call_intrinsic "llvm.nvvm.ex2.approx.ftz.f32"(%arg0) : (vector<4xf32>)
// CHECK-NEXT: %[[INVERSE:.*]] = llvm.call_intrinsic "llvm.nvvm.rcp.approx.ftz.f"(%[[POWER]])
// CHECK-NEXT: arith.mulf %arg0, %[[INVERSE]]
// CHECK-NEXT: arith.divf

// CHECK-LABEL: @sixteen_bits
// CHECK-NEXT: %[[WIDE:.*]] = arith.extf %arg0 : bf16 to f32
// CHECK-NEXT: %[[ROOT:.*]] = llvm.call_intrinsic "llvm.sqrt"(%[[WIDE]])
// CHECK-NEXT: arith.truncf %[[ROOT]] : f32 to bf16

// CHECK-LABEL: @huge_angles
// CHECK: %[[ANY:.*]] = vector.reduction <or>
// CHECK: scf.if %[[ANY]]
// CHECK: arith.mului_extended
// CHECK-NOT: math.
// CHECK: gpu.return
module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    gpu.func @approximate(%x: vector<4xf32>) -> vector<4xf32> {
      %power = math.exp2 %x fastmath<afn> : vector<4xf32>
      %rough = arith.divf %x, %power fastmath<afn> : vector<4xf32>
      %exact = arith.divf %x, %rough : vector<4xf32>
      gpu.return %exact : vector<4xf32>
    }
    gpu.func @sixteen_bits(%x: bf16) -> bf16 {
      %root = math.sqrt %x : bf16
      gpu.return %root : bf16
    }
    gpu.func @huge_angles(%x: vector<2x2xf32>) -> vector<2x2xf32> {
      %sine = math.sin %x : vector<2x2xf32>
      gpu.return %sine : vector<2x2xf32>
    }
  }
}

// -----

// CHECK-LABEL: @erf_on_amd
// CHECK-NOT: {{scf.if|arith.divf|math.erf}}
// CHECK: llvm.call_intrinsic "llvm.amdgcn.exp2.f32"
// CHECK-NOT: {{scf.if|arith.divf|math.erf}}
// CHECK: gpu.return

// CHECK-LABEL: @square
// CHECK-NEXT: %[[SQUARE:.*]] = arith.mulf %arg0, %arg0
// CHECK-NEXT: gpu.return %[[SQUARE]]
module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @erf_on_amd(%x: f32) -> f32 {
      %y = math.erf %x : f32
      gpu.return %y : f32
    }
    gpu.func @square(%x: f32) -> f32 {
      %two = arith.constant 2.0 : f32
      %y = math.powf %x, %two : f32
      gpu.return %y : f32
    }
  }
}

// -----

gpu.module @kernels {
  gpu.func @unknown(%x: f32) -> i1 {
    %y = math.isnormal %x : f32 // expected-error {{is not in the math library}}
    gpu.return %y : i1
  }
}

// -----

gpu.module @kernels {
  gpu.func @too_wide(%x: f128) -> f128 {
    %y = math.exp %x : f128 // expected-error {{floats of up to 64 bits}}
    gpu.return %y : f128
  }
}
