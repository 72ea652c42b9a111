// Each op parses, verifies and prints, and what is printed parses again.
// RUN: rock-opt %s --split-input-file | rock-opt --split-input-file | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x4 = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#row_each64x1 = [#rock.map<"(thread: 64, register: 1) -> (row: 64, column: 1)",
                           ["row, column = PassThrough(thread, register)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @tiles(
    gpu.func @tiles(%in: memref<256xf32>, %out: memref<256xf32>, %x: f32, %steps: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: "rock.transform"(%arg0) {maps = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]}
      %global = "rock.transform"(%in) {maps = #rows64x4} : (memref<256xf32>) -> memref<64x4xf32>
      // CHECK: "rock.distribute"{{.*}}PassThrough(thread, register)
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %totals_registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %totals = "rock.distribute"(%totals_registers) {maps = #row_each64x1}
          : (memref<1xf32, #reg>) -> memref<64x1xf32, #reg>
      %columns_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %columns = "rock.distribute"(%columns_registers) {maps = #row_each64x4}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      // CHECK: "rock.alloc"{{.*}} {offset = 0 : i64, synchronized}
      %scratch = "rock.alloc"() {offset = 0, synchronized} : () -> memref<64xf32, #lds>
      // CHECK: "rock.blockwise_fill"
      "rock.blockwise_fill"(%scratch, %x) : (memref<64xf32, #lds>, f32) -> ()
      // CHECK: "rock.blockwise_iota"{{.*}} {axis = 1 : i64}
      "rock.blockwise_iota"(%columns) {axis = 1} : (memref<64x4xi32, #reg>) -> ()
      // CHECK: "rock.pipelined_loop"
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        %shared_buffer = "rock.alloc"() : () -> memref<256xf32, #lds>
        %shared = "rock.transform"(%shared_buffer) {maps = #rows64x4}
            : (memref<256xf32, #lds>) -> memref<64x4xf32, #lds>
        // CHECK: "rock.channel"
        "rock.channel"() ({
          // CHECK: "rock.blockwise_load_tile"{{.*}} {cache = "stream"}
          "rock.blockwise_load_tile"(%global, %shared) {cache = "stream"}
              : (memref<64x4xf32>, memref<64x4xf32, #lds>) -> ()
          gpu.yield
        }) {depth = 2, mechanism = "registers", ring = "tiles"} : () -> ()
        // CHECK: }) {depth = 2 : i64, mechanism = "registers", ring = "tiles"}
        // CHECK: "rock.blockwise_load_tile"
        "rock.blockwise_load_tile"(%shared, %tile) : (memref<64x4xf32, #lds>, memref<64x4xf32, #reg>) -> ()
        gpu.yield
      }) : (index) -> ()
      // CHECK: "rock.blockwise_broadcast_reduce"
      // CHECK-NEXT: {axis = 1 : i64, method = "maxnum"
      "rock.blockwise_broadcast_reduce"(%tile, %tile, %totals) ({})
          {axis = 1, method = "maxnum", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x1xf32, #reg>) -> ()
      // CHECK: "rock.convert_layout"
      "rock.convert_layout"(%totals, %tile) : (memref<64x1xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      %result = "rock.transform"(%out) {maps = #rows64x4} : (memref<256xf32>) -> memref<64x4xf32>
      // CHECK: "rock.blockwise_store_tile"{{.*}} {method = "add"}
      "rock.blockwise_store_tile"(%tile, %result) {method = "add"} : (memref<64x4xf32, #reg>, memref<64x4xf32>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows16x16 = [#rock.map<"(row: 16, column: 16) -> (offset: 256)", ["offset = Unmerge{16, 16}(row, column)"]>]
#mfma_c = [#rock.map<"(thread: 64, register: 4) -> (group: 4, lane: 16, e: 4)",
                     ["group, lane = Merge{4, 16}(thread)", "e = PassThrough(register)"]>,
           #rock.map<"(group: 4, lane: 16, e: 4) -> (row: 16, column: 16)",
                     ["row = Unmerge{4, 4}(group, e)", "column = PassThrough(lane)"]>]
#rows4x8x2 = [#rock.map<"(k: 4, i: 8, pack: 2) -> (offset: 64)", ["offset = Unmerge{4, 8, 2}(k, i, pack)"]>]
#fma_c = [#rock.map<"(thread: 64, register: 1) -> (m_group: 2, n_group: 2, m: 4, n: 4)",
                    ["m_group, n_group, m, n = Merge{2, 2, 4, 4}(thread)", "AddDim{1}(register)"]>,
          #rock.map<"(m_group: 2, n_group: 2, m: 4, n: 4) -> (row: 8, column: 8)",
                    ["row = Unmerge{2, 4}(m_group, m)", "column = Unmerge{2, 4}(n_group, n)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @gemms(
    gpu.func @gemms(%zero: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<256xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows16x16} : (memref<256xf16, #lds>) -> memref<16x16xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #mfma_c} : (memref<4xf32, #reg>) -> memref<16x16xf32, #reg>
      // CHECK: "rock.fill"
      "rock.fill"(%c_registers, %zero) : (memref<4xf32, #reg>, f32) -> ()
      // CHECK: "rock.blockwise_gemm_accel"{{.*}} {instruction = "mfma_16x16x16_f16", k_pack = 4 : i64
      "rock.blockwise_gemm_accel"(%a, %a, %c)
          {instruction = "mfma_16x16x16_f16", k_pack = 4, waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x16xf16, #lds>, memref<16x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      %slices_buffer = "rock.alloc"() : () -> memref<64xf16, #lds>
      %slices = "rock.transform"(%slices_buffer) {maps = #rows4x8x2} : (memref<64xf16, #lds>) -> memref<4x8x2xf16, #lds>
      %sums_registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %sums = "rock.distribute"(%sums_registers) {maps = #fma_c} : (memref<1xf32, #reg>) -> memref<8x8xf32, #reg>
      // CHECK: "rock.fill"
      "rock.fill"(%sums_registers, %zero) : (memref<1xf32, #reg>, f32) -> ()
      // CHECK: "rock.blockwise_gemm"{{.*}} {k_step = 2 : i64, per_thread = array<i64: 1, 1>}
      "rock.blockwise_gemm"(%slices, %slices, %sums) {k_step = 2, per_thread = array<i64: 1, 1>}
          : (memref<4x8x2xf16, #lds>, memref<4x8x2xf16, #lds>, memref<8x8xf32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @cluster(
    gpu.func @cluster(%i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>, rock.cluster = 2} {
      %tile_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      // CHECK: "rock.iota_buffer"
      %numbers = "rock.iota_buffer"() : () -> memref<?xi32>
      %view = "rock.transform"(%numbers) {maps = [#rock.map<"(i: 64, j: 4) -> (n: ?)", ["n = Embed{4, 1}(i, j)"]>]}
          : (memref<?xi32>) -> memref<64x4xi32>
      "rock.blockwise_load_tile"(%view, %tile) : (memref<64x4xi32>, memref<64x4xi32, #reg>) -> ()
      // CHECK: {across_cluster, axis = 0 : i64
      "rock.blockwise_broadcast_reduce"(%tile, %tile) ({})
          {across_cluster, axis = 0, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xi32, #reg>, memref<64x4xi32, #reg>) -> ()
      %shared = "rock.alloc"() : () -> memref<64xi32, #lds>
      %ones = arith.constant dense<1> : vector<4xi32>
      // CHECK: "rock.peer_store"
      "rock.peer_store"(%ones, %shared, %i, %i) : (vector<4xi32>, memref<64xi32, #lds>, index, index) -> ()
      gpu.return
    }
  }
}
