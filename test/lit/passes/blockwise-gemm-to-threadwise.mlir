// RUN: rock-opt %s --split-input-file --rock-blockwise-gemm-to-threadwise | FileCheck %s

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows16x32 = [#rock.map<"(row: 16, column: 32) -> (offset: 512)", ["offset = Unmerge{16, 32}(row, column)"]>]
#columns32x16 = [#rock.map<"(row: 32, column: 16) -> (offset: 512)", ["offset = Unmerge{16, 32}(column, row)"]>]
#mfma_c = [#rock.map<"(thread: 64, register: 4) -> (group: 4, lane: 16, e: 4)",
                     ["group, lane = Merge{4, 16}(thread)", "e = PassThrough(register)"]>,
           #rock.map<"(group: 4, lane: 16, e: 4) -> (row: 16, column: 16)",
                     ["row = Unmerge{4, 4}(group, e)", "column = PassThrough(lane)"]>]
#rows4x8x2 = [#rock.map<"(k: 4, i: 8, pack: 2) -> (offset: 64)", ["offset = Unmerge{4, 8, 2}(k, i, pack)"]>]
#fma_c = [#rock.map<"(thread: 64, register: 1) -> (m_group: 2, n_group: 2, m: 4, n: 4)",
                    ["m_group, n_group, m, n = Merge{2, 2, 4, 4}(thread)", "AddDim{1}(register)"]>,
          #rock.map<"(m_group: 2, n_group: 2, m: 4, n: 4) -> (row: 8, column: 8)",
                    ["row = Unmerge{2, 4}(m_group, m)", "column = Unmerge{2, 4}(n_group, n)"]>]
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // Two steps of k, each with a fragment of A, one of B and one instruction.
    // CHECK-LABEL: @gemm_accel(
    gpu.func @gemm_accel() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<512xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows16x32} : (memref<512xf16, #lds>) -> memref<16x32xf16, #lds>
      %b_buffer = "rock.alloc"() : () -> memref<512xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #columns32x16} : (memref<512xf16, #lds>) -> memref<32x16xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #mfma_c} : (memref<4xf32, #reg>) -> memref<16x16xf32, #reg>
      // CHECK: affine.for %{{.*}} = 0 to 2
      // CHECK-COUNT-2: "rock.threadwise_read_into"{{.*}} memref<4xf16
      // CHECK: "rock.threadwise_gemm_accel"{{.*}}mfma_16x16x16_f16
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "mfma_16x16x16_f16", waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x32xf16, #lds>, memref<32x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      // With k packing, one read of 8 serves both instructions.
      // CHECK-COUNT-2: "rock.threadwise_read_into"{{.*}} memref<8xf16
      // CHECK: affine.for %{{.*}} = 0 to 2
      // CHECK: rock.threadwise_gemm_accel
      "rock.blockwise_gemm_accel"(%a, %b, %c)
          {instruction = "mfma_16x16x16_f16", k_pack = 8, waves = array<i64: 1, 1>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<16x32xf16, #lds>, memref<32x16xf16, #lds>, memref<16x16xf32, #reg>) -> ()
      gpu.return
    }

    // Slices go to registers, and are widened to C's type.
    // CHECK-LABEL: @gemm(
    gpu.func @gemm() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a_buffer = "rock.alloc"() : () -> memref<64xf16, #lds>
      %a = "rock.transform"(%a_buffer) {maps = #rows4x8x2} : (memref<64xf16, #lds>) -> memref<4x8x2xf16, #lds>
      %c_registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #fma_c} : (memref<1xf32, #reg>) -> memref<8x8xf32, #reg>
      // CHECK: scf.for
      // CHECK: rock.threadwise_read_into
      // CHECK: arith.extf %{{.*}} : vector<4xf16> to vector<4xf32>
      // CHECK: "rock.threadwise_gemm"{{.*}} (memref<2x1x2xf32
      "rock.blockwise_gemm"(%a, %a, %c) {k_step = 2, per_thread = array<i64: 1, 1>}
          : (memref<4x8x2xf16, #lds>, memref<4x8x2xf16, #lds>, memref<8x8xf32, #reg>) -> ()
      gpu.return
    }

    // 100 elements are 25 vectors, so the other threads are masked.
    // CHECK-LABEL: @fill(
    gpu.func @fill(%x: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() : () -> memref<100xf32, #lds>
      // CHECK: rock.transforming_for
      // CHECK-NEXT: ^bb0(%[[OFFSET:.*]]: index, %[[VALID:.*]]: i1)
      // CHECK-NEXT: scf.if %[[VALID]]
      // CHECK-NEXT: "rock.in_bounds_store"(%{{.*}}, %{{.*}}, %[[OFFSET]]) : (vector<4xf32>
      "rock.blockwise_fill"(%a, %x) : (memref<100xf32, #lds>, f32) -> ()
      gpu.return
    }

    // CHECK-LABEL: @iota(
    gpu.func @iota() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %tile_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      // CHECK: dense<[0, 1, 2, 3]> : vector<4xi32>
      // CHECK: vector.store
      "rock.blockwise_iota"(%tile) {axis = 1} : (memref<64x4xi32, #reg>) -> ()
      gpu.return
    }

    // CHECK-LABEL: @loop(
    gpu.func @loop(%steps: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: scf.for %{{.*}} = %{{.*}} to %arg0
      // CHECK-NEXT: rock.lds_barrier
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        "rock.lds_barrier"() : () -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#column_each1x64 = [#rock.map<"(thread: 64, register: 1) -> (row: 1, column: 64)",
                              ["column, row = PassThrough(thread, register)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @reduce_in_the_thread(
    gpu.func @reduce_in_the_thread() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      // CHECK-NOT: {{gpu.shuffle|workgroup}}
      // CHECK: arith.addf {{.*}} : vector<2xf32>
      // CHECK: arith.addf {{.*}} : vector<1xf32>
      // CHECK-NOT: {{gpu.shuffle|workgroup}}
      "rock.blockwise_broadcast_reduce"(%tile, %tile) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      gpu.return
    }

    // Five shuffles reduce a wave, and only the two waves' results meet in LDS.
    // CHECK-LABEL: @reduce_across_waves(
    gpu.func @reduce_across_waves() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %tile_registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #column_each1x64}
          : (memref<1xf32, #reg>) -> memref<1x64xf32, #reg>
      // CHECK-COUNT-5: gpu.shuffle xor
      // CHECK-NOT: gpu.shuffle
      // CHECK: "rock.alloc"() : () -> memref<2xf32, #gpu.address_space<workgroup>>
      // CHECK: rock.threadwise_write_all
      // CHECK: rock.threadwise_read_into
      // CHECK: arith.maximumf
      "rock.blockwise_broadcast_reduce"(%tile, %tile) ({})
          {axis = 1, method = "max", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<1x64xf32, #reg>, memref<1x64xf32, #reg>) -> ()
      gpu.return
    }

    // The region's scalar ops become vector ops.
    // CHECK-LABEL: @reduce_tuples(
    gpu.func @reduce_tuples() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %low_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %low = "rock.distribute"(%low_registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %count_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %count = "rock.distribute"(%count_registers) {maps = #row_each64x4}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      // CHECK: arith.minnumf {{.*}} : vector<2xf32>
      // CHECK: arith.addi {{.*}} : vector<2xi32>
      "rock.blockwise_broadcast_reduce"(%low, %low, %count, %count) ({
      ^bb0(%x: f32, %m: i32, %y: f32, %n: i32):
        %least = arith.minnumf %x, %y : f32
        %sum = arith.addi %m, %n : i32
        gpu.yield %least, %sum : f32, i32
      })
          {axis = 1, identities = [1.0e30, 0], method = "region", operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x4xi32, #reg>, memref<64x4xi32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#row_each32x1 = [#rock.map<"(thread: 32, register: 1) -> (row: 32, column: 1)",
                           ["row, column = PassThrough(thread, register)"]>]
#row_each32x2 = [#rock.map<"(thread: 32, register: 2) -> (row: 32, column: 2)",
                           ["row, column = PassThrough(thread, register)"]>]
#swapped = [#rock.map<"(thread: 32, register: 2) -> (high: 16, low: 2, column: 2)",
                      ["high, low = Merge{16, 2}(thread)", "column = PassThrough(register)"]>,
            #rock.map<"(high: 16, low: 2, column: 2) -> (row: 32, column: 2)",
                      ["row = Unmerge{2, 16}(low, high)", "column = PassThrough(column)"]>]
#row_each64x64 = [#rock.map<"(thread: 64, register: 64) -> (row: 64, column: 64)",
                            ["row, column = PassThrough(thread, register)"]>]
#column_each64x64 = [#rock.map<"(thread: 64, register: 64) -> (row: 64, column: 64)",
                               ["column, row = PassThrough(thread, register)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // Each thread already has what it needs, and the one column broadcasts.
    // CHECK-LABEL: @convert_for_free(
    gpu.func @convert_for_free() kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %source_registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %source = "rock.distribute"(%source_registers) {maps = #row_each32x1}
          : (memref<1xf32, #reg>) -> memref<32x1xf32, #reg>
      %dest_registers = "rock.alloc"() : () -> memref<2xf32, #reg>
      %dest = "rock.distribute"(%dest_registers) {maps = #row_each32x2}
          : (memref<2xf32, #reg>) -> memref<32x2xf32, #reg>
      // CHECK-NOT: {{gpu.shuffle|workgroup}}
      // CHECK: vector.store {{.*}} vector<2xf32>
      "rock.convert_layout"(%source, %dest) : (memref<32x1xf32, #reg>, memref<32x2xf32, #reg>) -> ()
      gpu.return
    }

    // CHECK-LABEL: @convert_by_shuffles(
    gpu.func @convert_by_shuffles() kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %source_registers = "rock.alloc"() : () -> memref<2xf32, #reg>
      %source = "rock.distribute"(%source_registers) {maps = #row_each32x2}
          : (memref<2xf32, #reg>) -> memref<32x2xf32, #reg>
      %dest_registers = "rock.alloc"() : () -> memref<2xf32, #reg>
      %dest = "rock.distribute"(%dest_registers) {maps = #swapped} : (memref<2xf32, #reg>) -> memref<32x2xf32, #reg>
      // CHECK-NOT: workgroup
      // CHECK-COUNT-2: gpu.shuffle idx
      "rock.convert_layout"(%source, %dest) : (memref<32x2xf32, #reg>, memref<32x2xf32, #reg>) -> ()
      gpu.return
    }

    // A transpose between waves.
    // CHECK-LABEL: @convert_through_lds(
    gpu.func @convert_through_lds() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %source_registers = "rock.alloc"() : () -> memref<64xf16, #reg>
      %source = "rock.distribute"(%source_registers) {maps = #row_each64x64}
          : (memref<64xf16, #reg>) -> memref<64x64xf16, #reg>
      %dest_registers = "rock.alloc"() : () -> memref<64xf16, #reg>
      %dest = "rock.distribute"(%dest_registers) {maps = #column_each64x64}
          : (memref<64xf16, #reg>) -> memref<64x64xf16, #reg>
      // CHECK: "rock.alloc"() : () -> memref<4096xf16, #gpu.address_space<workgroup>>
      // CHECK: Xor
      // CHECK: rock.threadwise_write_all
      // CHECK: rock.threadwise_read_into
      "rock.convert_layout"(%source, %dest) : (memref<64x64xf16, #reg>, memref<64x64xf16, #reg>) -> ()
      gpu.return
    }
  }
}
