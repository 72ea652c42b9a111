// RUN: rock-opt %s --rock-sink-gemm-waits | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x8 = [#rock.map<"(row: 64, column: 8) -> (offset: 512)", ["offset = Unmerge{64, 8}(row, column)"]>]
#atoms = [#rock.map<"(row: 64, column: 16) -> (group: 8, line: 8, chunk: 2, e: 8)",
                    ["group, line = Merge{8, 8}(row)", "chunk, e = Merge{2, 8}(column)"]>,
          #rock.map<"(group: 8, line: 8, chunk: 2, e: 8) -> (offset: 1024)",
                    ["offset = Unmerge{8, 2, 8, 8}(group, chunk, line, e)"]>]
#rows16x8 = [#rock.map<"(row: 16, column: 8) -> (offset: 128)", ["offset = Unmerge{16, 8}(row, column)"]>]
#wgmma_c64x8 = [#rock.map<"(thread: 128, register: 4) -> (warp: 4, g: 8, q: 4, run: 1, half: 2, e: 2)",
                          ["warp, g, q = Merge{4, 8, 4}(thread)", "run, half, e = Merge{1, 2, 2}(register)"]>,
                #rock.map<"(warp: 4, g: 8, q: 4, run: 1, half: 2, e: 2) -> (row: 64, column: 8)",
                          ["row = Unmerge{4, 2, 8}(warp, half, g)", "column = Unmerge{1, 4, 2}(run, q, e)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // Two GEMMs chain on one accumulator, and the wait passes the unrelated fill.
    // CHECK-LABEL: @to_first_use(
    gpu.func @to_first_use(%flat: memref<512xf32>, %other: memref<4xf32, #reg>, %x: f32)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %out = "rock.transform"(%flat) {maps = #rows64x8} : (memref<512xf32>) -> memref<64x8xf32>
      %a_buffer = "rock.alloc"() : () -> memref<1024xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #atoms} : (memref<1024xf16, #lds>) -> memref<64x16xf16, #lds>
      %b_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #rows16x8} : (memref<128xf16, #lds>) -> memref<16x8xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x8} : (memref<4xf32, #reg>) -> memref<64x8xf32, #reg>
      // CHECK: rock.pin
      // CHECK: "rock.blockwise_gemm_accel"{{.*}} {async,
      // CHECK-NEXT: "rock.blockwise_gemm_accel"{{.*}} {async,
      // CHECK-NEXT: rock.fill
      // CHECK-NEXT: "rock.async_wait"() {kind = "gemm"}
      // CHECK: rock.pin
      // CHECK: rock.blockwise_store_tile
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "wgmma_64x8x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<64x16xf16, #lds>, memref<16x8xf16, #lds>, memref<64x8xf32, #reg>) -> ()
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "wgmma_64x8x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<64x16xf16, #lds>, memref<16x8xf16, #lds>, memref<64x8xf32, #reg>) -> ()
      "rock.fill"(%other, %x) : (memref<4xf32, #reg>, f32) -> ()
      "rock.blockwise_store_tile"(%c, %out) : (memref<64x8xf32, #reg>, memref<64x8xf32>) -> ()
      gpu.return
    }

    // CHECK-LABEL: @ahead_of_an_overwrite(
    gpu.func @ahead_of_an_overwrite(%x: f16) kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<1024xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #atoms} : (memref<1024xf16, #lds>) -> memref<64x16xf16, #lds>
      %b_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #rows16x8} : (memref<128xf16, #lds>) -> memref<16x8xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x8} : (memref<4xf32, #reg>) -> memref<64x8xf32, #reg>
      // CHECK: rock.blockwise_gemm_accel
      // CHECK-NEXT: "rock.async_wait"() {kind = "gemm"}
      // CHECK: rock.blockwise_fill
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "wgmma_64x8x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<64x16xf16, #lds>, memref<16x8xf16, #lds>, memref<64x8xf32, #reg>) -> ()
      "rock.blockwise_fill"(%a_buffer, %x) : (memref<1024xf16, #lds>, f16) -> ()
      gpu.return
    }

    // Each step waits only for the one before it.
    // CHECK-LABEL: @into_the_next_step(
    gpu.func @into_the_next_step(%steps: index) kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<1024xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #atoms} : (memref<1024xf16, #lds>) -> memref<64x16xf16, #lds>
      %b_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #rows16x8} : (memref<128xf16, #lds>) -> memref<16x8xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x8} : (memref<4xf32, #reg>) -> memref<64x8xf32, #reg>
      // CHECK: rock.blockwise_gemm_accel
      // CHECK-NEXT: "rock.async_wait"() {kind = "gemm", pending = 1 : i64}
      // CHECK: }) : (index) -> ()
      // CHECK-NEXT: "rock.async_wait"() {kind = "gemm"}
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        "rock.blockwise_gemm_accel"(%a, %b, %c)
            {instruction = "wgmma_64x8x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
            : (memref<64x16xf16, #lds>, memref<16x8xf16, #lds>, memref<64x8xf32, #reg>) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }
  }
}
