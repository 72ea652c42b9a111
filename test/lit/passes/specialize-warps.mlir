// RUN: rock-opt %s --rock-specialize-warps | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#window64x64 = [#rock.map<"(row: 64, column: 64) -> (row: 512, column: 64)",
                          ["row = Slice{s0 * 64, s0 * 64 + 64}(row)", "column = PassThrough(column)"]>,
                #rock.map<"(row: 512, column: 64) -> (offset: 32768)", ["offset = Unmerge{512, 64}(row, column)"]>]
#entry = [#rock.map<"(entry: 1) -> (offset: 9)", ["offset = Slice{s0, s0 + 1}(entry)"]>]
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]
#columns64x8 = [#rock.map<"(row: 64, column: 8) -> (offset: 512)", ["offset = Unmerge{8, 64}(column, row)"]>]
#wgmma_c64x8 = [#rock.map<"(thread: 128, register: 4) -> (warp: 4, g: 8, q: 4, half: 2, e: 2)",
                          ["warp, g, q = Merge{4, 8, 4}(thread)", "half, e = Merge{2, 2}(register)"]>,
                #rock.map<"(warp: 4, g: 8, q: 4, half: 2, e: 2) -> (row: 64, column: 8)",
                          ["row = Unmerge{4, 2, 8}(warp, half, g)", "column = Unmerge{4, 2}(q, e)"]>]
!a = memref<64x64xf16, #lds>
!b = memref<64x8xf16, #lds>
!c = memref<64x8xf32, #reg>

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @producer_and_consumer(
    gpu.func @producer_and_consumer(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}},
                                    %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK-SAME: tensor_map = {array = "in", box = array<i64: 64, 64>
      // CHECK-SAME: known_block_size = array<i32: 256, 1, 1>, rock.threads = 128
      // One TMA thread fills a slot, and four waves empty it.
      // CHECK: "rock.mbarrier_init"(%[[FULL:\w+]], %{{.*}}) {count = 1 : i64}
      // CHECK: "rock.mbarrier_init"(%[[EMPTY:\w+]], %{{.*}}) {count = 4 : i64}
      // CHECK: {kind = "mbarrier"}
      // CHECK: rock.pipelined_loop
      // CHECK: "rock.mbarrier_wait"(%[[FULL]],
      // CHECK: rock.threadwise_read_into
      // CHECK: "rock.mbarrier_arrive"(%[[EMPTY]],
      // CHECK: } else {
      // CHECK: rock.elect
      // CHECK: rock.pipelined_loop
      // CHECK-NOT: rock.threadwise_read_into
      // CHECK: "rock.mbarrier_wait"(%[[EMPTY]],
      // CHECK: "rock.mbarrier_arrive"(%[[FULL]], %{{.*}}) {bytes = 8192 : i64}
      // CHECK: "rock.tma_load"({{.*}}) :
      %c0 = arith.constant 0 : index
      %row = "rock.alloc"() : () -> memref<64xf16, #reg>
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        %source = "rock.transform"(%in, %step) {maps = #window64x64} : (memref<32768xf16>, index) -> memref<64x64xf16>
        %tile_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
        %tile = "rock.transform"(%tile_buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
        "rock.channel"() ({
          "rock.blockwise_load_tile"(%source, %tile) : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
          gpu.yield
        }) {depth = 2} : () -> ()
        "rock.threadwise_read_into"(%tile, %row, %c0) : (memref<64x64xf16, #lds>, memref<64xf16, #reg>, index) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    // The trip count and each tile's origin come from memory, and the producer reads them for itself.
    // CHECK-LABEL: @loaded_scalars(
    gpu.func @loaded_scalars(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}},
                             %table: memref<9xi32>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: memref.load
      // CHECK: rock.pipelined_loop
      // CHECK-NOT: rock.load_scalar
      // CHECK: rock.elect
      // CHECK: memref.load
      // CHECK: rock.pipelined_loop
      // CHECK: rock.load_scalar
      // CHECK: rock.tma_load
      %c8 = arith.constant 8 : index
      %count = memref.load %table[%c8] : memref<9xi32>
      %steps = arith.index_cast %count : i32 to index
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        %entry = "rock.transform"(%table, %step) {maps = #entry} : (memref<9xi32>, index) -> memref<1xi32>
        %word = "rock.load_scalar"(%entry) : (memref<1xi32>) -> i32
        %page = arith.index_cast %word : i32 to index
        %source = "rock.transform"(%in, %page) {maps = #window64x64} : (memref<32768xf16>, index) -> memref<64x64xf16>
        %tile_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
        %tile = "rock.transform"(%tile_buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
        "rock.channel"() ({
          "rock.blockwise_load_tile"(%source, %tile) : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
          gpu.yield
        }) {depth = 2} : () -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    // The second wait is for a GEMM that the first left running. The slot is waited for again, before its release.
    // CHECK-LABEL: @pinned_waits(
    gpu.func @pinned_waits(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>, rock.pins_waits} {
      // CHECK: "rock.mbarrier_wait"([[SLOT:[^)]*]])
      // CHECK-COUNT-2: rock.blockwise_gemm_accel
      // CHECK-NEXT: "rock.async_wait"() {kind = "gemm", pending = 1
      // CHECK-NEXT: "rock.mbarrier_wait"([[SLOT]])
      // CHECK-NEXT: "rock.async_wait"() {kind = "gemm"}
      // CHECK: rock.mbarrier_arrive
      %b_buffer = "rock.alloc"() : () -> memref<512xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #columns64x8} : (memref<512xf16, #lds>) -> !b
      %c_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %c = "rock.distribute"(%c_registers) {maps = #wgmma_c64x8} : (memref<4xf32, #reg>) -> !c
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        %source = "rock.transform"(%in, %step) {maps = #window64x64} : (memref<32768xf16>, index) -> memref<64x64xf16>
        %a_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
        %a = "rock.transform"(%a_buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> !a
        "rock.channel"() ({
          "rock.blockwise_load_tile"(%source, %a) : (memref<64x64xf16>, !a) -> ()
          gpu.yield
        }) {depth = 2} : () -> ()
        "rock.blockwise_gemm_accel"(%a, %b, %c) {async, instruction = "wgmma_64x8x16_f16", waves = array<i64: 1, 1>,
                                                 operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!a, !b, !c) -> ()
        "rock.blockwise_gemm_accel"(%a, %b, %c) {async, instruction = "wgmma_64x8x16_f16", waves = array<i64: 1, 1>,
                                                 operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>} : (!a, !b, !c) -> ()
        "rock.async_wait"() {kind = "gemm", pending = 1} : () -> ()
        "rock.async_wait"() {kind = "gemm"} : () -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    // Both blocks want the same tile, so each sends half of it to both. All 16 waves must release a slot.
    // CHECK-LABEL: @multicast(
    gpu.func @multicast(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 256, 1, 1>, rock.cluster = 2} {
      // CHECK-SAME: box = array<i64: 64, 32>
      // CHECK: {count = 16 : i64}
      // CHECK: "rock.lds_barrier"() {relaxed, scope = "cluster"}
      // CHECK: "rock.set_registers"() {action = "increase", count = 232 : i64}
      // CHECK: "rock.mbarrier_arrive"(%{{\w+}}, %{{\w+}}, %{{\w+}})
      // CHECK: "rock.set_registers"() {count = 40 : i64}
      // CHECK: "rock.tma_load"({{.*}}) {multicast}
      // The producer stays until every block has released both slots, so no barrier ends the kernel.
      // CHECK-COUNT-2: "rock.mbarrier_wait"
      // CHECK-NOT: rock.lds_barrier
      // CHECK: gpu.return
      %c0 = arith.constant 0 : index
      %row = "rock.alloc"() : () -> memref<64xf16, #reg>
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        %source = "rock.transform"(%in, %step) {maps = #window64x64} : (memref<32768xf16>, index) -> memref<64x64xf16>
        %tile_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
        %tile = "rock.transform"(%tile_buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
        "rock.channel"() ({
          "rock.blockwise_load_tile"(%source, %tile) : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
          gpu.yield
        }) {depth = 2} : () -> ()
        "rock.threadwise_read_into"(%tile, %row, %c0) : (memref<64x64xf16, #lds>, memref<64xf16, #reg>, index) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }
  }
}
