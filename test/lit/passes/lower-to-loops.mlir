// RUN: rock-opt %s --rock-lower-to-loops | FileCheck %s

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @masked_load(
    gpu.func @masked_load(%in: memref<64xf32>, %i: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[PADDING:.*]] = arith.constant dense<-1.000000e+00>
      // CHECK: scf.if %arg2
      // CHECK-NEXT: vector.load %arg0[%arg1] {alignment = 16 : i64, nontemporal = true}
      // CHECK: else
      // CHECK-NEXT: scf.yield %[[PADDING]]
      %x = "rock.global_load"(%in, %i, %valid) {cache = "stream", padding = -1.0}
          : (memref<64xf32>, index, i1) -> vector<4xf32>
      gpu.return
    }

    // CHECK-LABEL: @stores(
    gpu.func @stores(%out: memref<64xf32>, %i: index, %valid: i1, %x: vector<2xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: scf.if %arg2
      // CHECK-NEXT: vector.store %arg3, %arg0[%arg1] {alignment = 8 : i64}
      "rock.global_store"(%x, %out, %i, %valid) : (vector<2xf32>, memref<64xf32>, index, i1) -> ()
      // CHECK: scf.if %arg2
      // CHECK-COUNT-2: "rock.atomic"
      "rock.global_store"(%x, %out, %i, %valid) {method = "add"} : (vector<2xf32>, memref<64xf32>, index, i1) -> ()
      gpu.return
    }

    // CHECK-LABEL: @unchecked(
    gpu.func @unchecked(%shared: memref<64xf32, #lds>, %registers: memref<4xf32, #reg>, %i: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-NOT: scf.if
      // CHECK: vector.load %arg0[%arg2] {alignment = 4 : i64}
      // CHECK: vector.store %{{.*}}, %arg1[%arg2] :
      %x = "rock.in_bounds_load"(%shared, %i) : (memref<64xf32, #lds>, index) -> f32
      "rock.in_bounds_store"(%x, %registers, %i) : (f32, memref<4xf32, #reg>, index) -> ()
      gpu.return
    }
  }
}
