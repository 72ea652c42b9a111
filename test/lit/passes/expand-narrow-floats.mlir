// RUN: rock-opt %s --split-input-file --verify-diagnostics --rock-expand-narrow-floats --canonicalize | FileCheck %s

// CHECK-LABEL: @widen
// CHECK: arith.bitcast %arg0 : vector<4xf8E4M3FN> to vector<4xi8>
// CHECK-NOT: arith.extf
// CHECK: arith.truncf %{{.*}} : vector<4xf32> to vector<4xbf16>

// An f64 does not pass through f32, which would round it twice.
// CHECK-LABEL: @narrow
// CHECK-NOT: f32
// CHECK: arith.bitcast %{{.*}} : i8 to f8E5M2FNUZ

// CHECK-LABEL: @compare
// CHECK: arith.cmpf olt, %{{.*}}, %{{.*}} : f32
// CHECK-NEXT: arith.select %{{.*}}, %arg0, %arg1 : f8E5M2
gpu.module @kernels {
  gpu.func @widen(%x: vector<4xf8E4M3FN>) -> vector<4xbf16> {
    %y = arith.extf %x : vector<4xf8E4M3FN> to vector<4xbf16>
    gpu.return %y : vector<4xbf16>
  }
  gpu.func @narrow(%x: f64) -> f8E5M2FNUZ {
    %y = arith.truncf %x : f64 to f8E5M2FNUZ
    gpu.return %y : f8E5M2FNUZ
  }
  gpu.func @compare(%x: f8E5M2, %y: f8E5M2) -> f8E5M2 {
    %less = arith.cmpf olt, %x, %y : f8E5M2
    %least = arith.select %less, %x, %y : f8E5M2
    gpu.return %least : f8E5M2
  }
}

// -----

gpu.module @kernels {
  gpu.func @other_rounding(%x: f32) -> f8E5M2 {
    %y = arith.truncf %x toward_zero : f32 to f8E5M2 // expected-error {{only to the nearest even}}
    gpu.return %y : f8E5M2
  }
}

// -----

gpu.module @kernels {
  gpu.func @other_format(%x: f8E3M4) -> f32 {
    %y = arith.extf %x : f8E3M4 to f32 // expected-error {{cannot convert from f8E3M4}}
    gpu.return %y : f32
  }
}
