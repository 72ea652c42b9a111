// RUN: rock-opt %s --split-input-file --verify-diagnostics

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows16x16 = [#rock.map<"(row: 16, column: 16) -> (offset: 256)", ["offset = Unmerge{16, 16}(row, column)"]>]
#rows16x32 = [#rock.map<"(row: 16, column: 32) -> (offset: 512)", ["offset = Unmerge{16, 32}(row, column)"]>]
#mfma_c = [#rock.map<"(thread: 64, register: 4) -> (group: 4, lane: 16, e: 4)",
                     ["group, lane = Merge{4, 16}(thread)", "e = PassThrough(register)"]>,
           #rock.map<"(group: 4, lane: 16, e: 4) -> (row: 16, column: 16)",
                     ["row = Unmerge{4, 4}(group, e)", "column = PassThrough(lane)"]>]
#plain = [#rock.map<"(thread: 64, register: 4) -> (i: 256)", ["i = Unmerge{64, 4}(thread, register)"]>,
          #rock.map<"(i: 256) -> (row: 16, column: 16)", ["row, column = Merge{16, 16}(i)"]>]
#line = [#rock.map<"(thread: 64, register: 4) -> (i: 256)", ["i = Unmerge{64, 4}(thread, register)"]>]
#rows4x8x2 = [#rock.map<"(k: 4, i: 8, pack: 2) -> (offset: 64)", ["offset = Unmerge{4, 8, 2}(k, i, pack)"]>]
#rows8x8x2 = [#rock.map<"(k: 8, i: 8, pack: 2) -> (offset: 128)", ["offset = Unmerge{8, 8, 2}(k, i, pack)"]>]
#fma_c = [#rock.map<"(thread: 64, register: 1) -> (m_group: 2, n_group: 2, m: 4, n: 4)",
                    ["m_group, n_group, m, n = Merge{2, 2, 4, 4}(thread)", "AddDim{1}(register)"]>,
          #rock.map<"(m_group: 2, n_group: 2, m: 4, n: 4) -> (row: 8, column: 8)",
                    ["row = Unmerge{2, 4}(m_group, m)", "column = Unmerge{2, 4}(n_group, n)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @accel() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<256xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows16x16} : (memref<256xf16, #lds>) -> memref<16x16xf16, #lds>
      %long_buffer = "rock.alloc"() : () -> memref<512xf16, #lds>
      %long = "rock.transform"(%long_buffer) {maps = #rows16x32} : (memref<512xf16, #lds>) -> memref<16x32xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #mfma_c} : (memref<4xf32, #reg>) -> memref<16x16xf32, #reg>
      %plain_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %plain = "rock.distribute"(%plain_registers) {maps = #plain} : (memref<4xf32, #reg>) -> memref<16x16xf32, #reg>
      %line_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %line = "rock.distribute"(%line_registers) {maps = #line} : (memref<4xf32, #reg>) -> memref<256xf32, #reg>
      // expected-error @below {{which gfx942 lacks}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mma_16x8x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{needs no scales}}
      "rock.blockwise_gemm_accel"(%a, %a, %c, %a, %a)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>, memref<16x16xf16, #lds>, memref<16x16xf16, #lds>) -> ()
      // expected-error @below {{needs 'c' of rank 2, not 1}}
      "rock.blockwise_gemm_accel"(%a, %a, %line)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<256xf32, #reg>) -> ()
      // expected-error @below {{needs bf16 elements in 'a'}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mfma_16x16x16_bf16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{cannot add [16, 32] x [16, 16] to [16, 16]}}
      "rock.blockwise_gemm_accel"(%long, %a, %c)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x32xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{needs 'waves' along m and along n}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{m = 16 does not split into 2 waves}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 2, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{needs a k_pack that is a multiple of 4}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mfma_16x16x16_f16", k_pack = 6, waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{has k = 16, which is no multiple of its step of 32}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mfma_16x16x16_f16", k_pack = 8, waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{cannot be async with mfma}}
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {async, instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // expected-error @below {{needs 'c' in the distribution that its tiling gives}}
      "rock.blockwise_gemm_accel"(%a, %a, %plain)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      %held_registers = "rock.alloc"() : () -> memref<4xf16, #reg>
      %held = "rock.distribute"(%held_registers) {maps = #plain} : (memref<4xf16, #reg>) -> memref<16x16xf16, #reg>
      // expected-error @below {{needs 'b' in the distribution that its tiling gives}}
      "rock.blockwise_gemm_accel"(%a, %held, %c)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #reg>, memref<16x16xf32, #reg>) -> ()
      gpu.return
    }

    gpu.func @without_matrix_cores() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<64xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows4x8x2} : (memref<64xf16, #lds>) -> memref<4x8x2xf16, #lds>
      %long_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %long = "rock.transform"(%long_buffer) {maps = #rows8x8x2} : (memref<128xf16, #lds>) -> memref<8x8x2xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #fma_c} : (memref<1xf32, #reg>) -> memref<8x8xf32, #reg>
      %counts_registers = "rock.alloc"() : () -> memref<1xi32, #reg>
      %counts = "rock.distribute"(%counts_registers) {maps = #fma_c} : (memref<1xi32, #reg>) -> memref<8x8xi32, #reg>
      // expected-error @below {{cannot add [4, 8, 2] x [8, 8, 2] to [8, 8]}}
      "rock.blockwise_gemm"(%a, %long, %c) {per_thread = array<i64: 1, 1>}
          : (memref<4x8x2xf16, #lds>, memref<8x8x2xf16, #lds>, memref<8x8xf32, #reg>) -> ()
      // expected-error @below {{needs 'per_thread' along m and along n}}
      "rock.blockwise_gemm"(%a, %a, %c) {per_thread = array<i64: 1>}
          : (memref<4x8x2xf16, #lds>, memref<4x8x2xf16, #lds>, memref<8x8xf32, #reg>) -> ()
      // expected-error @below {{m = 8 is no multiple of 8 threads x 2}}
      "rock.blockwise_gemm"(%a, %a, %c) {per_thread = array<i64: 2, 1>}
          : (memref<4x8x2xf16, #lds>, memref<4x8x2xf16, #lds>, memref<8x8xf32, #reg>) -> ()
      // expected-error @below {{has k_step = 3, which does not divide 4}}
      "rock.blockwise_gemm"(%a, %a, %c) {k_step = 3, per_thread = array<i64: 1, 1>}
          : (memref<4x8x2xf16, #lds>, memref<4x8x2xf16, #lds>, memref<8x8xf32, #reg>) -> ()
      // expected-error @below {{cannot sum products of f16 in i32}}
      "rock.blockwise_gemm"(%a, %a, %counts) {per_thread = array<i64: 1, 1>}
          : (memref<4x8x2xf16, #lds>, memref<4x8x2xf16, #lds>, memref<8x8xi32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows64x16 = [#rock.map<"(row: 64, column: 16) -> (offset: 1024)", ["offset = Unmerge{64, 16}(row, column)"]>]
#columns16x8 = [#rock.map<"(row: 16, column: 8) -> (offset: 128)", ["offset = Unmerge{8, 16}(column, row)"]>]
#wgmma_c64x8 = [#rock.map<"(thread: 128, register: 4) -> (warp: 4, g: 8, q: 4, run: 1, half: 2, e: 2)",
                          ["warp, g, q = Merge{4, 8, 4}(thread)", "run, half, e = Merge{1, 2, 2}(register)"]>,
                #rock.map<"(warp: 4, g: 8, q: 4, run: 1, half: 2, e: 2) -> (row: 64, column: 8)",
                          ["row = Unmerge{4, 2, 8}(warp, half, g)", "column = Unmerge{1, 4, 2}(run, q, e)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    gpu.func @wgmma() kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<1024xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows64x16} : (memref<1024xf16, #lds>) -> memref<64x16xf16, #lds>
      %b_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #columns16x8} : (memref<128xf16, #lds>) -> memref<16x8xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x8} : (memref<4xf32, #reg>) -> memref<64x8xf32, #reg>
      // expected-error @below {{cannot pack k with wgmma}}
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "wgmma_64x8x16_f16", k_pack = 32, waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<64x16xf16, #lds>, memref<16x8xf16, #lds>, memref<64x8xf32, #reg>) -> ()
      // expected-error @below {{has waves for 32 threads, but the block has 128}}
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "mma_16x8x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<64x16xf16, #lds>, memref<16x8xf16, #lds>, memref<64x8xf32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows16x128 = [#rock.map<"(row: 16, column: 128) -> (offset: 2048)", ["offset = Unmerge{16, 128}(row, column)"]>]
#columns128x16 = [#rock.map<"(row: 128, column: 16) -> (offset: 2048)", ["offset = Unmerge{16, 128}(column, row)"]>]
#mfma_c = [#rock.map<"(thread: 64, register: 4) -> (group: 4, lane: 16, e: 4)",
                     ["group, lane = Merge{4, 16}(thread)", "e = PassThrough(register)"]>,
           #rock.map<"(group: 4, lane: 16, e: 4) -> (row: 16, column: 16)",
                     ["row = Unmerge{4, 4}(group, e)", "column = PassThrough(lane)"]>]
#rows16x4 = [#rock.map<"(row: 16, column: 4) -> (offset: 64)", ["offset = Unmerge{16, 4}(row, column)"]>]

module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    gpu.func @scales() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<2048xf8E4M3FN, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows16x128}
          : (memref<2048xf8E4M3FN, #lds>) -> memref<16x128xf8E4M3FN, #lds>
      %b_buffer = "rock.alloc"() : () -> memref<2048xf8E4M3FN, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #columns128x16}
          : (memref<2048xf8E4M3FN, #lds>) -> memref<128x16xf8E4M3FN, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #mfma_c} : (memref<4xf32, #reg>) -> memref<16x16xf32, #reg>
      %bytes_buffer = "rock.alloc"() : () -> memref<64xi8, #lds>
      %bytes = "rock.transform"(%bytes_buffer) {maps = #rows16x4} : (memref<64xi8, #lds>) -> memref<16x4xi8, #lds>
      // expected-error @below {{needs 'a_scale' of shape [16, 4]}}
      "rock.blockwise_gemm_accel"(%a, %b, %c, %a, %b)
          {instruction = "scaled_mfma_16x16x128_e4m3", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
          : (memref<16x128xf8E4M3FN, #lds>, memref<128x16xf8E4M3FN, #lds>, memref<16x16xf32, #reg>, memref<16x128xf8E4M3FN, #lds>, memref<128x16xf8E4M3FN, #lds>) -> ()
      // expected-error @below {{needs f8E8M0FNU elements in 'a_scale'}}
      "rock.blockwise_gemm_accel"(%a, %b, %c, %bytes, %b)
          {instruction = "scaled_mfma_16x16x128_e4m3", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
          : (memref<16x128xf8E4M3FN, #lds>, memref<128x16xf8E4M3FN, #lds>, memref<16x16xf32, #reg>, memref<16x4xi8, #lds>, memref<128x16xf8E4M3FN, #lds>) -> ()
      gpu.return
    }
  }
}
