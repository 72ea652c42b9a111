// RUN: rock-opt %s --rock-pack-bytes --canonicalize | FileCheck %s

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @one_amount
    // CHECK: arith.shrui {{.*}} : vector<2xi32>
    // CHECK: arith.andi {{.*}} : vector<2xi32>
    // CHECK-NOT: arith.trunci
    gpu.func @one_amount(%x: vector<8xi8>, %amount: i16) -> vector<8xi8> {
      %wide = arith.extui %x : vector<8xi8> to vector<8xi16>
      %amounts = vector.broadcast %amount : i16 to vector<8xi16>
      %shifted = arith.shrsi %wide, %amounts : vector<8xi16>
      %bytes = arith.trunci %shifted : vector<8xi16> to vector<8xi8>
      gpu.return %bytes : vector<8xi8>
    }

    // CHECK-LABEL: @an_amount_for_each
    // CHECK: arith.shrsi {{.*}} : vector<8xi16>
    gpu.func @an_amount_for_each(%x: vector<8xi8>, %amounts: vector<8xi16>) -> vector<8xi8> {
      %wide = arith.extui %x : vector<8xi8> to vector<8xi16>
      %shifted = arith.shrsi %wide, %amounts : vector<8xi16>
      %bytes = arith.trunci %shifted : vector<8xi16> to vector<8xi8>
      gpu.return %bytes : vector<8xi8>
    }

    // CHECK-LABEL: @widened_again
    // CHECK-NOT: arith.sitofp
    // CHECK: %[[FLOATS:.*]] = arith.subf {{.*}} : vector<4xf32>
    // CHECK-NEXT: gpu.return %[[FLOATS]]
    gpu.func @widened_again(%x: vector<4xi8>) -> vector<4xf32> {
      %narrow = arith.sitofp %x : vector<4xi8> to vector<4xbf16>
      %wide = arith.extf %narrow : vector<4xbf16> to vector<4xf32>
      gpu.return %wide : vector<4xf32>
    }

    // CHECK-LABEL: @nibbles_in_pairs
    // CHECK: %[[BASE:.*]] = arith.constant dense<-1.360000e+02> : vector<4xbf16>
    // CHECK: %[[CENTRED:.*]] = arith.addf %{{.*}}, %[[BASE]]
    // CHECK-NEXT: gpu.return %[[CENTRED]]
    gpu.func @nibbles_in_pairs(%x: vector<4xi8>) -> vector<4xbf16> {
      %mask = arith.constant dense<15> : vector<4xi8>
      %middle = arith.constant dense<8.0> : vector<4xbf16>
      %codes = arith.andi %x, %mask : vector<4xi8>
      %floats = arith.uitofp %codes : vector<4xi8> to vector<4xbf16>
      %centred = arith.subf %floats, %middle : vector<4xbf16>
      gpu.return %centred : vector<4xbf16>
    }

    // A whole byte does not fit the mantissa of bf16.
    // CHECK-LABEL: @whole_bytes
    // CHECK: arith.subf {{.*}} : vector<4xf32>
    gpu.func @whole_bytes(%x: vector<4xi8>) -> vector<4xbf16> {
      %floats = arith.uitofp %x : vector<4xi8> to vector<4xbf16>
      gpu.return %floats : vector<4xbf16>
    }
  }
}
