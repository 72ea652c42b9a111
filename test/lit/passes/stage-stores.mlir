// RUN: rock-opt %s --rock-stage-stores | FileCheck %s

#reg = #gpu.address_space<private>
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]
#wgmma_c64x64 = [#rock.map<"(thread: 128, register: 32) -> (warp: 4, g: 8, q: 4, run: 8, half: 2, e: 2)",
                           ["warp, g, q = Merge{4, 8, 4}(thread)", "run, half, e = Merge{8, 2, 2}(register)"]>,
                 #rock.map<"(warp: 4, g: 8, q: 4, run: 8, half: 2, e: 2) -> (row: 64, column: 64)",
                           ["row = Unmerge{4, 2, 8}(warp, half, g)", "column = Unmerge{8, 4, 2}(run, q, e)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // Each thread holds pairs, so each wave writes its 16 rows to LDS and hands them to TMA.
    // CHECK-LABEL: @accumulator(
    gpu.func @accumulator(%out: memref<4096xf16> {rock.argument = {array = "out", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK-SAME: box = array<i64: 64, 16>
      // CHECK-SAME: swizzle_bytes = 128
      // CHECK: %[[STAGE:.*]] = "rock.alloc"() {synchronized}
      // CHECK: rock.threadwise_write_all
      // CHECK-NEXT: rock.async_fence
      // CHECK-NEXT: {scope = "wave"}
      // CHECK: "rock.tma_store"(%arg1, %[[STAGE]],
      // CHECK-NEXT: "rock.async_commit"() {kind = "store"}
      // CHECK: "rock.async_wait"() {kind = "store"}
      %dest = "rock.transform"(%out) {maps = #rows64x64} : (memref<4096xf16>) -> memref<64x64xf16>
      %c_registers = "rock.alloc"() : () -> memref<32xf16, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x64} : (memref<32xf16, #reg>) -> memref<64x64xf16, #reg>
      "rock.blockwise_store_tile"(%c, %dest) : (memref<64x64xf16, #reg>, memref<64x64xf16>) -> ()
      gpu.return
    }

    // TMA needs 16-byte alignment, so the wave reads its lines back and stores them. An atomic add is left alone.
    // CHECK-LABEL: @not_for_tma(
    gpu.func @not_for_tma(%unaligned: memref<4096xf32>,
                          %sums: memref<4096xf32> {rock.argument = {array = "sums", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: "rock.alloc"() {synchronized}
      // CHECK: rock.threadwise_write_all
      // CHECK-NEXT: {scope = "wave"}
      // CHECK: rock.threadwise_read_into
      // CHECK: rock.threadwise_write_all
      // CHECK-NOT: rock.tma_store
      // CHECK: "rock.blockwise_store_tile"({{.*}}) {method = "add"}
      %first = "rock.transform"(%unaligned) {maps = #rows64x64} : (memref<4096xf32>) -> memref<64x64xf32>
      %second = "rock.transform"(%sums) {maps = #rows64x64} : (memref<4096xf32>) -> memref<64x64xf32>
      %c_registers = "rock.alloc"() : () -> memref<32xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x64} : (memref<32xf32, #reg>) -> memref<64x64xf32, #reg>
      "rock.blockwise_store_tile"(%c, %first) : (memref<64x64xf32, #reg>, memref<64x64xf32>) -> ()
      "rock.blockwise_store_tile"(%c, %second) {method = "add"} : (memref<64x64xf32, #reg>, memref<64x64xf32>) -> ()
      gpu.return
    }
  }
}
