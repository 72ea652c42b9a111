// Each op parses, verifies and prints, and what is printed parses again.
// RUN: rock-opt %s | rock-opt | FileCheck %s

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @synchronisation(
    gpu.func @synchronisation(%map: !llvm.ptr, %i: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: "rock.alloc"{{.*}} {synchronized}
      %shared = "rock.alloc"() {synchronized} : () -> memref<1024xf16, #lds>
      // CHECK: "rock.alloc"{{.*}} {synchronized}
      %barriers = "rock.alloc"() {synchronized} : () -> memref<2xi64, #lds>
      // CHECK: "rock.set_registers"{{.*}} {action = "increase", count = 232 : i64}
      "rock.set_registers"() {action = "increase", count = 232} : () -> ()
      // CHECK: "rock.await_launch"
      "rock.await_launch"() : () -> ()
      // CHECK: "rock.tma_prefetch"
      "rock.tma_prefetch"(%map) : (!llvm.ptr) -> ()
      // CHECK: "rock.elect"
      %one = "rock.elect"() : () -> i1
      // CHECK: "rock.mbarrier_init"{{.*}} {count = 1 : i64}
      "rock.mbarrier_init"(%barriers, %i) {count = 1} : (memref<2xi64, #lds>, index) -> ()
      // CHECK: "rock.async_fence"{{.*}} {kind = "mbarrier"}
      "rock.async_fence"() {kind = "mbarrier"} : () -> ()
      // CHECK: "rock.lds_barrier"{{.*}} {global, scope = "cluster"}
      "rock.lds_barrier"() {global, scope = "cluster"} : () -> ()
      // CHECK: "rock.mbarrier_arrive"{{.*}} {bytes = 2048 : i64}
      "rock.mbarrier_arrive"(%barriers, %i) {bytes = 2048} : (memref<2xi64, #lds>, index) -> ()
      // CHECK: "rock.tma_load"
      "rock.tma_load"(%map, %shared, %i, %barriers, %i, %i, %i)
          : (!llvm.ptr, memref<1024xf16, #lds>, index, memref<2xi64, #lds>, index, index, index) -> ()
      // CHECK: "rock.mbarrier_wait"
      "rock.mbarrier_wait"(%barriers, %i, %i) : (memref<2xi64, #lds>, index, index) -> ()
      // CHECK: "rock.tma_store"
      "rock.tma_store"(%map, %shared, %i, %i, %i) : (!llvm.ptr, memref<1024xf16, #lds>, index, index, index) -> ()
      // CHECK: "rock.async_commit"{{.*}} {kind = "store"}
      "rock.async_commit"() {kind = "store"} : () -> ()
      // CHECK: "rock.async_wait"{{.*}} {kind = "store", pending = 1 : i64}
      "rock.async_wait"() {kind = "store", pending = 1} : () -> ()
      gpu.return
    }

    // CHECK-LABEL: @matrices(
    gpu.func @matrices(%in: memref<1024xf16>, %i: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: "rock.alloc"
      %shared = "rock.alloc"() : () -> memref<1024xf16, #lds>
      %c = arith.constant dense<0.0> : vector<4xf32>
      // CHECK: "rock.async_copy"{{.*}} {width = 8 : i64}
      "rock.async_copy"(%in, %i, %shared, %i, %valid) {width = 8}
          : (memref<1024xf16>, index, memref<1024xf16, #lds>, index, i1) -> ()
      // CHECK: "rock.matrix_load"{{.*}} {transposed}
      %a = "rock.matrix_load"(%shared, %i) {transposed} : (memref<1024xf16, #lds>, index) -> vector<8xf16>
      // CHECK: "rock.matrix_store"
      "rock.matrix_store"(%a, %shared, %i) : (vector<8xf16>, memref<1024xf16, #lds>, index) -> ()
      // CHECK: "rock.matrix_descriptor"{{.*}} {leading = 16 : i64, stride = 1024 : i64, swizzle = 128 : i64}
      %b = "rock.matrix_descriptor"(%shared, %i) {leading = 16, stride = 1024, swizzle = 128}
          : (memref<1024xf16, #lds>, index) -> i64
      // CHECK: "rock.mma"{{.*}} {b_mn_major, instruction = "wgmma_64x8x16_f16"
      %d = "rock.mma"(%a, %b, %c)
          {b_mn_major, instruction = "wgmma_64x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (vector<8xf16>, i64, vector<4xf32>) -> vector<4xf32>
      // CHECK: "rock.pin"
      %pinned = "rock.pin"(%d) : (vector<4xf32>) -> vector<4xf32>
      gpu.return
    }
  }
}
