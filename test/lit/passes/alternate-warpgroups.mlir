// RUN: rock-opt %s --rock-alternate-warpgroups | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows128x16 = [#rock.map<"(row: 128, column: 16) -> (offset: 2048)", ["offset = Unmerge{128, 16}(row, column)"]>]
#rows16x8 = [#rock.map<"(row: 16, column: 8) -> (offset: 128)", ["offset = Unmerge{16, 8}(row, column)"]>]
#wgmma_c128x8 = [#rock.map<"(thread: 256, register: 4) -> (warp: 8, g: 8, q: 4, half: 2, e: 2)",
                           ["warp, g, q = Merge{8, 8, 4}(thread)", "half, e = Merge{2, 2}(register)"]>,
                 #rock.map<"(warp: 8, g: 8, q: 4, half: 2, e: 2) -> (row: 128, column: 8)",
                           ["row = Unmerge{8, 2, 8}(warp, half, g)", "column = Unmerge{4, 2}(q, e)"]>]
!a = memref<128x16xf16, #lds>
!b = memref<16x8xf16, #lds>
!c = memref<128x8xf32, #reg>

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @two_turns(
    gpu.func @two_turns() kernel attributes {known_block_size = array<i32: 256, 1, 1>, rock.alternates} {
      // Each warpgroup has a barrier, at which the four waves of the other arrive.
      // CHECK: %[[TURNS:\w+]] = "rock.alloc"() {synchronized} : () -> memref<2xi64
      // CHECK: "rock.mbarrier_init"(%[[TURNS]], %{{.*}}) {count = 4 : i64}
      // CHECK: "rock.mbarrier_init"(%[[TURNS]], %{{.*}}) {count = 4 : i64}
      %c0 = arith.constant 0 : index
      %full = "rock.alloc"() {synchronized} : () -> memref<1xi64, #lds>
      "rock.mbarrier_init"(%full, %c0) {count = 1} : (memref<1xi64, #lds>, index) -> ()
      %a_buffer = "rock.alloc"() {synchronized} : () -> memref<2048xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows128x16} : (memref<2048xf16, #lds>) -> !a
      %b_buffer = "rock.alloc"() {synchronized} : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #rows16x8} : (memref<128xf16, #lds>) -> !b
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c128x8} : (memref<4xf32, #reg>) -> !c

      // Two GEMMs share a turn, which is passed on before they finish.
      // CHECK: "rock.mbarrier_wait"(%[[TURNS]],
      // CHECK: rock.blockwise_gemm_accel
      // CHECK-NEXT: rock.blockwise_gemm_accel
      // CHECK: "rock.mbarrier_arrive"(%[[TURNS]],
      // CHECK: rock.async_wait
      "rock.blockwise_gemm_accel"(%a, %b, %c) {async, instruction = "wgmma_64x8x16_f16", waves = array<i64: 2, 1>,
                                               operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!a, !b, !c) -> ()
      "rock.blockwise_gemm_accel"(%a, %b, %c) {async, instruction = "wgmma_64x8x16_f16", waves = array<i64: 2, 1>,
                                               operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!a, !b, !c) -> ()
      "rock.async_wait"() {kind = "gemm"} : () -> ()

      // CHECK: "rock.mbarrier_wait"(%[[TURNS]],
      // CHECK: rock.blockwise_gemm_accel
      // CHECK: "rock.mbarrier_arrive"(%[[TURNS]],
      "rock.blockwise_gemm_accel"(%a, %b, %c) {async, instruction = "wgmma_64x8x16_f16", waves = array<i64: 2, 1>,
                                               operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!a, !b, !c) -> ()
      "rock.async_wait"() {kind = "gemm"} : () -> ()

      // This one may get a barrier, so it takes no turn.
      // CHECK-NOT: rock.mbarrier
      // CHECK: gpu.return
      %own_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %own = "rock.transform"(%own_buffer) {maps = #rows16x8} : (memref<128xf16, #lds>) -> !b
      "rock.blockwise_gemm_accel"(%a, %own, %c) {async, instruction = "wgmma_64x8x16_f16", waves = array<i64: 2, 1>,
                                                 operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!a, !b, !c) -> ()
      "rock.async_wait"() {kind = "gemm"} : () -> ()
      gpu.return
    }
  }
}
