// RUN: rock-opt %s --rock-pack-arithmetic --canonicalize | FileCheck %s

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @rounded_at_once
    // CHECK-NEXT: arith.mulf %arg0, %arg1 : vector<4xbf16>
    // CHECK-NEXT: gpu.return
    gpu.func @rounded_at_once(%x: vector<4xbf16>, %y: vector<4xbf16>) -> vector<4xbf16> {
      %wide_x = arith.extf %x : vector<4xbf16> to vector<4xf32>
      %wide_y = arith.extf %y : vector<4xbf16> to vector<4xf32>
      %product = arith.mulf %wide_x, %wide_y : vector<4xf32>
      %rounded = arith.truncf %product : vector<4xf32> to vector<4xbf16>
      gpu.return %rounded : vector<4xbf16>
    }

    // The product is not rounded, so both ops stay in f32.
    // CHECK-LABEL: @rounded_later
    // CHECK: arith.mulf {{.*}} : vector<4xf32>
    // CHECK: arith.addf {{.*}} : vector<4xf32>
    gpu.func @rounded_later(%x: vector<4xf16>) -> vector<4xf16> {
      %wide = arith.extf %x : vector<4xf16> to vector<4xf32>
      %square = arith.mulf %wide, %wide : vector<4xf32>
      %sum = arith.addf %square, %wide : vector<4xf32>
      %rounded = arith.truncf %sum : vector<4xf32> to vector<4xf16>
      gpu.return %rounded : vector<4xf16>
    }

    // CHECK-LABEL: @relu
    // CHECK: arith.maximumf %arg0, {{.*}} : vector<2xbf16>
    gpu.func @relu(%x: vector<2xbf16>) -> vector<2xbf16> {
      %zero = arith.constant dense<0.0> : vector<2xf32>
      %wide = arith.extf %x : vector<2xbf16> to vector<2xf32>
      %larger = arith.maximumf %wide, %zero : vector<2xf32>
      %rounded = arith.truncf %larger : vector<2xf32> to vector<2xbf16>
      gpu.return %rounded : vector<2xbf16>
    }

    // CHECK-LABEL: @compare
    // CHECK-NEXT: arith.cmpf olt, %arg0, %arg1 : vector<2xf16>
    gpu.func @compare(%x: vector<2xf16>, %y: vector<2xf16>) -> vector<2xi1> {
      %wide_x = arith.extf %x : vector<2xf16> to vector<2xf32>
      %wide_y = arith.extf %y : vector<2xf16> to vector<2xf32>
      %less = arith.cmpf olt, %wide_x, %wide_y : vector<2xf32>
      gpu.return %less : vector<2xi1>
    }
  }
}
