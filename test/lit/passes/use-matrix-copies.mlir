// RUN: rock-opt %s --split-input-file --rock-use-matrix-copies | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows16x16 = [#rock.map<"(row: 16, column: 16) -> (offset: 256)", ["offset = Unmerge{16, 16}(row, column)"]>]
#mma_c16x16 = [#rock.map<"(thread: 32, register: 8) -> (warp: 1, g: 8, q: 4, run: 2, half: 2, e: 2)",
                         ["warp, g, q = Merge{1, 8, 4}(thread)", "run, half, e = Merge{2, 2, 2}(register)"]>,
               #rock.map<"(warp: 1, g: 8, q: 4, run: 2, half: 2, e: 2) -> (row: 16, column: 16)",
                         ["row = Unmerge{1, 2, 8}(warp, half, g)", "column = Unmerge{2, 4, 2}(run, q, e)"]>]
#columns16x16 = [#rock.map<"(row: 16, column: 16) -> (offset: 256)", ["offset = Unmerge{16, 16}(column, row)"]>]
#rows32x8 = [#rock.map<"(row: 32, column: 8) -> (offset: 256)", ["offset = Unmerge{32, 8}(row, column)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @fragments(
    gpu.func @fragments(%registers: memref<8xf16, #reg>) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %thread = gpu.thread_id x
      %tile_buffer = "rock.alloc"() : () -> memref<256xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows16x16} : (memref<256xf16, #lds>) -> memref<16x16xf16, #lds>
      %fragment = "rock.transform"(%tile) {maps = #mma_c16x16} : (memref<16x16xf16, #lds>) -> memref<32x8xf16, #lds>
      // CHECK: "rock.matrix_load"({{.*}}) : {{.*}} -> vector<8xf16>
      // CHECK: "rock.matrix_store"({{.*}}) : (vector<8xf16>
      "rock.threadwise_read_into"(%fragment, %registers, %thread)
          : (memref<32x8xf16, #lds>, memref<8xf16, #reg>, index) -> ()
      "rock.threadwise_write_all"(%registers, %fragment, %thread)
          : (memref<8xf16, #reg>, memref<32x8xf16, #lds>, index) -> ()
      gpu.return
    }

    // CHECK-LABEL: @transposed(
    gpu.func @transposed(%registers: memref<8xf16, #reg>)
        kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %thread = gpu.thread_id x
      %tile_buffer = "rock.alloc"() : () -> memref<256xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #columns16x16} : (memref<256xf16, #lds>) -> memref<16x16xf16, #lds>
      %fragment = "rock.transform"(%tile) {maps = #mma_c16x16} : (memref<16x16xf16, #lds>) -> memref<32x8xf16, #lds>
      // CHECK: "rock.matrix_load"({{.*}}) {transposed}
      "rock.threadwise_read_into"(%fragment, %registers, %thread)
          : (memref<32x8xf16, #lds>, memref<8xf16, #reg>, index) -> ()
      gpu.return
    }

    // A thread that reads its own row is served by one plain vector.
    // CHECK-LABEL: @no_matrix(
    gpu.func @no_matrix(%registers: memref<8xf16, #reg>) kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %thread = gpu.thread_id x
      %tile_buffer = "rock.alloc"() : () -> memref<256xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows32x8} : (memref<256xf16, #lds>) -> memref<32x8xf16, #lds>
      // CHECK-NOT: rock.matrix_load
      // CHECK: rock.threadwise_read_into
      "rock.threadwise_read_into"(%tile, %registers, %thread)
          : (memref<32x8xf16, #lds>, memref<8xf16, #reg>, index) -> ()
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows16x16 = [#rock.map<"(row: 16, column: 16) -> (offset: 256)", ["offset = Unmerge{16, 16}(row, column)"]>]
#mfma_c = [#rock.map<"(thread: 64, register: 4) -> (group: 4, lane: 16, e: 4)",
                     ["group, lane = Merge{4, 16}(thread)", "e = PassThrough(register)"]>,
           #rock.map<"(group: 4, lane: 16, e: 4) -> (row: 16, column: 16)",
                     ["row = Unmerge{4, 4}(group, e)", "column = PassThrough(lane)"]>]

module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    // CHECK-LABEL: @transposing_read(
    gpu.func @transposing_read(%registers: memref<4xf16, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      %tile_buffer = "rock.alloc"() : () -> memref<256xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows16x16} : (memref<256xf16, #lds>) -> memref<16x16xf16, #lds>
      %fragment = "rock.transform"(%tile) {maps = #mfma_c} : (memref<16x16xf16, #lds>) -> memref<64x4xf16, #lds>
      // CHECK: "rock.matrix_load"({{.*}}) {transposed} : {{.*}} -> vector<4xf16>
      "rock.threadwise_read_into"(%fragment, %registers, %thread)
          : (memref<64x4xf16, #lds>, memref<4xf16, #reg>, index) -> ()
      gpu.return
    }
  }
}
