// RUN: rock-opt %s --split-input-file --rock-pipeline-loops | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#window64x64 = [#rock.map<"(row: 64, column: 64) -> (row: 512, column: 64)",
                          ["row = Slice{s0 * 64, s0 * 64 + 64}(row)", "column = PassThrough(column)"]>,
                #rock.map<"(row: 512, column: 64) -> (offset: 32768)", ["offset = Unmerge{512, 64}(row, column)"]>]
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // Two steps start ahead of the loop, in a ring of three. Each step waits for its own and starts another.
    // CHECK-LABEL: @cp_async(
    gpu.func @cp_async(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: "rock.alloc"() : () -> memref<12288xf16
      // CHECK: "rock.blockwise_load_tile"{{.*}} {async}
      // CHECK: rock.async_commit
      // CHECK: "rock.blockwise_load_tile"{{.*}} {async}
      // CHECK: rock.async_commit
      // CHECK: rock.pipelined_loop
      // CHECK: "rock.async_wait"() {pending = 1 : i64}
      // CHECK: scf.if
      // CHECK: "rock.blockwise_load_tile"{{.*}} {async}
      // CHECK: rock.async_commit
      // CHECK-NOT: rock.channel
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
        }) {depth = 3} : () -> ()
        "rock.threadwise_read_into"(%tile, %row, %c0) : (memref<64x64xf16, #lds>, memref<64xf16, #reg>, index) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    // With no steps to run ahead of, the loads are plain ones.
    // CHECK-LABEL: @not_in_a_loop(
    gpu.func @not_in_a_loop(%in: memref<4096xf16> {rock.argument = {array = "in", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK-NOT: {{rock.channel|async}}
      // CHECK: rock.blockwise_load_tile
      // CHECK-NEXT: gpu.return
      %source = "rock.transform"(%in) {maps = #rows64x64} : (memref<4096xf16>) -> memref<64x64xf16>
      %tile_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
      "rock.channel"() ({
        "rock.blockwise_load_tile"(%source, %tile) : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
        gpu.yield
      }) {depth = 2} : () -> ()
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#window64x64 = [#rock.map<"(row: 64, column: 64) -> (row: 512, column: 64)",
                          ["row = Slice{s0 * 64, s0 * 64 + 64}(row)", "column = PassThrough(column)"]>,
                #rock.map<"(row: 512, column: 64) -> (offset: 32768)", ["offset = Unmerge{512, 64}(row, column)"]>]
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // The next step is fetched ahead of this step's work, and put in the spare slot after it.
    // CHECK-LABEL: @through_registers(
    gpu.func @through_registers(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: "rock.alloc"() : () -> memref<8192xf16
      // CHECK: %[[HELD:.*]] = "rock.distribute"
      // CHECK: "rock.blockwise_load_tile"(%{{.*}}, %[[HELD]])
      // CHECK: "rock.blockwise_store_tile"(%[[HELD]],
      // CHECK: rock.pipelined_loop
      // CHECK: "rock.blockwise_load_tile"(%{{.*}}, %[[HELD]])
      // CHECK: rock.threadwise_read_into
      // CHECK: "rock.blockwise_store_tile"(%[[HELD]], %{{.*}}) {spare_slot}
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
        }) {depth = 3} : () -> ()
        "rock.threadwise_read_into"(%tile, %row, %c0) : (memref<64x64xf16, #lds>, memref<64xf16, #reg>, index) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    // AMD can wait only for all copies, so one step is in flight.
    // CHECK-LABEL: @direct_to_lds(
    gpu.func @direct_to_lds(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: "rock.alloc"() : () -> memref<8192xf16
      // CHECK: "rock.blockwise_load_tile"{{.*}} {async}
      // CHECK: rock.pipelined_loop
      // CHECK: "rock.async_wait"() :
      // CHECK: "rock.blockwise_load_tile"{{.*}} {async}
      // CHECK: rock.threadwise_read_into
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
        }) {depth = 3, mechanism = "async"} : () -> ()
        "rock.threadwise_read_into"(%tile, %row, %c0) : (memref<64x64xf16, #lds>, memref<64xf16, #reg>, index) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#window64x64 = [#rock.map<"(row: 64, column: 64) -> (row: 512, column: 64)",
                          ["row = Slice{s0 * 64, s0 * 64 + 64}(row)", "column = PassThrough(column)"]>,
                #rock.map<"(row: 512, column: 64) -> (offset: 32768)", ["offset = Unmerge{512, 64}(row, column)"]>]
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // The channel stays, with as many slots of 8 KiB as LDS can hold.
    // CHECK-LABEL: @left_for_tma(
    gpu.func @left_for_tma(%in: memref<32768xf16> {rock.argument = {array = "in", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: rock.channel
      // CHECK: {depth = 28 : i64}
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
        }) {depth = 32} : () -> ()
        "rock.threadwise_read_into"(%tile, %row, %c0) : (memref<64x64xf16, #lds>, memref<64xf16, #reg>, index) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }
  }
}
