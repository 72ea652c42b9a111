// RUN: rock-opt %s --split-input-file --rock-lower-to-target | FileCheck %s

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    // CHECK-LABEL: @cdna(
    gpu.func @cdna(%in: memref<256xf16>, %i: index, %valid: i1, %c: vector<4xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: gpu.dynamic_shared_memory
      // CHECK: memref.view %{{.*}}[%c512]
      %shared = "rock.alloc"() {offset = 512} : () -> memref<256xf16, #lds>
      // CHECK: amdgpu.gather_to_lds
      "rock.async_copy"(%in, %i, %shared, %i, %valid) {width = 8}
          : (memref<256xf16>, index, memref<256xf16, #lds>, index, i1) -> ()
      // CHECK: amdgpu.memory_counter_wait load(0)
      "rock.async_commit"() : () -> ()
      "rock.async_wait"() : () -> ()
      // CHECK-NEXT: amdgpu.lds_barrier
      "rock.lds_barrier"() : () -> ()
      // CHECK-NEXT: amdgpu.transpose_load
      %a = "rock.matrix_load"(%shared, %i) {transposed} : (memref<256xf16, #lds>, index) -> vector<4xf16>
      // CHECK-NEXT: amdgpu.mfma 16x16x16
      %d = "rock.mma"(%a, %a, %c) {instruction = "mfma_16x16x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (vector<4xf16>, vector<4xf16>, vector<4xf32>) -> vector<4xf32>
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "gfx1100"} {
  gpu.module @kernels {
    // CHECK-LABEL: @rdna(
    gpu.func @rdna(%a: vector<16xf16>, %c: vector<8xf32>)
        kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      // CHECK: amdgpu.wmma 16x16x16
      %d = "rock.mma"(%a, %a, %c) {instruction = "wmma_16x16x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (vector<16xf16>, vector<16xf16>, vector<8xf32>) -> vector<8xf32>
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @ampere(
    gpu.func @ampere(%in: memref<256xf16>, %i: index, %valid: i1, %b: vector<4xf16>, %c: vector<4xf32>)
        kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %shared = "rock.alloc"() {offset = 0} : () -> memref<256xf16, #lds>
      // CHECK: nvvm.cp.async.shared.global {{.*}}, 16, cache = cg
      // CHECK: nvvm.cp.async.commit.group
      // CHECK: nvvm.cp.async.wait.group 2
      "rock.async_copy"(%in, %i, %shared, %i, %valid) {width = 8}
          : (memref<256xf16>, index, memref<256xf16, #lds>, index, i1) -> ()
      "rock.async_commit"() : () -> ()
      "rock.async_wait"() {pending = 2} : () -> ()
      // CHECK: gpu.barrier
      "rock.lds_barrier"() : () -> ()
      // CHECK: nvvm.ldmatrix {{.*}} num = 4
      %a = "rock.matrix_load"(%shared, %i) : (memref<256xf16, #lds>, index) -> vector<8xf16>
      // CHECK: nvvm.mma.sync {{.*}}m = 16, n = 8, k = 16
      %d = "rock.mma"(%a, %b, %c) {instruction = "mma_16x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (vector<8xf16>, vector<4xf16>, vector<4xf32>) -> vector<4xf32>
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @tma(
    gpu.func @tma(%map: !llvm.ptr, %i: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>, rock.cluster = 2} {
      %shared = "rock.alloc"() {offset = 0} : () -> memref<1024xf16, #lds>
      %barriers = "rock.alloc"() {offset = 2048} : () -> memref<2xi64, #lds>
      // CHECK: nvvm.prefetch
      "rock.tma_prefetch"(%map) : (!llvm.ptr) -> ()
      // CHECK: nvvm.griddepcontrol wait
      // CHECK-NEXT: nvvm.griddepcontrol launch_dependents
      "rock.await_launch"() : () -> ()
      // CHECK: nvvm.elect.sync
      %one = "rock.elect"() : () -> i1
      // CHECK: nvvm.mbarrier.init
      // CHECK: nvvm.fence.mbarrier.init
      "rock.mbarrier_init"(%barriers, %i) {count = 1} : (memref<2xi64, #lds>, index) -> ()
      "rock.async_fence"() {kind = "mbarrier"} : () -> ()
      // CHECK: nvvm.cluster.arrive
      // CHECK: nvvm.cluster.wait
      "rock.lds_barrier"() {scope = "cluster"} : () -> ()
      // CHECK: nvvm.cluster.arrive.relaxed
      "rock.lds_barrier"() {relaxed, scope = "cluster"} : () -> ()
      // CHECK: nvvm.mapa
      // CHECK: llvm.store {{.*}} {alignment = 16 : i64} : vector<8xf16>
      %ones = arith.constant dense<1.0> : vector<8xf16>
      "rock.peer_store"(%ones, %shared, %i, %i) : (vector<8xf16>, memref<1024xf16, #lds>, index, index) -> ()
      // CHECK: nvvm.mbarrier.arrive.expect_tx
      "rock.mbarrier_arrive"(%barriers, %i) {bytes = 2048} : (memref<2xi64, #lds>, index) -> ()
      // CHECK: nvvm.cp.async.bulk.tensor.shared.cluster.global {{.*}} multicast_mask
      "rock.tma_load"(%map, %shared, %i, %barriers, %i, %i, %i) {multicast}
          : (!llvm.ptr, memref<1024xf16, #lds>, index, memref<2xi64, #lds>, index, index, index) -> ()
      // CHECK: nvvm.mbarrier.try_wait.parity
      "rock.mbarrier_wait"(%barriers, %i, %i) : (memref<2xi64, #lds>, index, index) -> ()
      // CHECK: nvvm.mapa
      // CHECK: nvvm.mbarrier.arrive
      "rock.mbarrier_arrive"(%barriers, %i, %i) : (memref<2xi64, #lds>, index, index) -> ()
      // CHECK: nvvm.fence.proxy
      // CHECK: nvvm.cp.async.bulk.tensor.global.shared.cta
      // CHECK: nvvm.cp.async.bulk.commit.group
      "rock.async_fence"() : () -> ()
      "rock.tma_store"(%map, %shared, %i, %i, %i) : (!llvm.ptr, memref<1024xf16, #lds>, index, index, index) -> ()
      "rock.async_commit"() {kind = "store"} : () -> ()
      gpu.return
    }

    // CHECK-LABEL: @wgmma(
    gpu.func @wgmma(%i: index, %c: vector<4xf32>, %halves: vector<4xf16>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %shared = "rock.alloc"() {offset = 0} : () -> memref<4096xf16, #lds>
      // CHECK: nvvm.setmaxregister increase 232
      "rock.set_registers"() {action = "increase", count = 232} : () -> ()
      %tile = "rock.matrix_descriptor"(%shared, %i) {leading = 16, stride = 1024, swizzle = 128}
          : (memref<4096xf16, #lds>, index) -> i64
      // CHECK: nvvm.wgmma.mma_async {{.*}}m = 64, n = 8, k = 16
      // CHECK: nvvm.wgmma.wait.group.sync.aligned 0
      // CHECK: llvm.inline_asm has_side_effects "", "=f,0"
      %d = "rock.mma"(%tile, %tile, %c)
          {instruction = "wgmma_64x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (i64, i64, vector<4xf32>) -> vector<4xf32>
      "rock.async_wait"() {kind = "gemm"} : () -> ()
      %pinned = "rock.pin"(%d) : (vector<4xf32>) -> vector<4xf32>
      // CHECK: nvvm.stmatrix
      "rock.matrix_store"(%halves, %shared, %i) : (vector<4xf16>, memref<4096xf16, #lds>, index) -> ()
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "gfx90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @atomics(
    gpu.func @atomics(%ours: memref<8xf32> {rock.argument = {array = "ours", coarse_grained}}, %any: memref<8xf32>,
                      %i: index, %x: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: llvm.atomicrmw fadd {{.*}} syncscope("agent") monotonic {{.*}}rocdl.no_fine_grained_memory
      %first = "rock.atomic"(%x, %ours, %i) : (f32, memref<8xf32>, index) -> f32
      // CHECK: llvm.atomicrmw fadd {{.*}} syncscope("agent") monotonic : !llvm.ptr<1>
      %second = "rock.atomic"(%x, %any, %i) : (f32, memref<8xf32>, index) -> f32
      gpu.return
    }
  }
}
