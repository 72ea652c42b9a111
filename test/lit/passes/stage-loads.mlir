// RUN: rock-opt %s --rock-stage-loads | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]
#wgmma_c64x64 = [#rock.map<"(thread: 128, register: 32) -> (warp: 4, g: 8, q: 4, run: 8, half: 2, e: 2)",
                           ["warp, g, q = Merge{4, 8, 4}(thread)", "run, half, e = Merge{8, 2, 2}(register)"]>,
                 #rock.map<"(warp: 4, g: 8, q: 4, run: 8, half: 2, e: 2) -> (row: 64, column: 64)",
                           ["row = Unmerge{4, 2, 8}(warp, half, g)", "column = Unmerge{8, 4, 2}(run, q, e)"]>]
!array = memref<4096xf16>
!view = memref<64x64xf16>
!tile = memref<64x64xf16, #reg>

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @epilogue(
    gpu.func @epilogue(%in: !array {rock.argument = {array = "in", alignment = 16}},
                       %residual: !array {rock.argument = {array = "residual", alignment = 16}},
                       %unaligned: !array,
                       %updated: !array {rock.argument = {array = "updated", alignment = 16}}, %steps: index)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // CHECK: rock.pipelined_loop
      // CHECK: {depth = 4 : i64}
      "rock.pipelined_loop"(%steps) ({
      ^bb0(%step: index):
        %source = "rock.transform"(%in) {maps = #rows64x64} : (!array) -> !view
        %buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
        %operand = "rock.transform"(%buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
        "rock.channel"() ({
          "rock.blockwise_load_tile"(%source, %operand) : (!view, memref<64x64xf16, #lds>) -> ()
          gpu.yield
        }) {depth = 4} : () -> ()
        gpu.yield
      }) : (index) -> ()
      %registers = "rock.alloc"() : () -> memref<32xf16, #reg>
      %tile = "rock.distribute"(%registers) {maps = #wgmma_c64x64} : (memref<32xf16, #reg>) -> !tile

      // The residual gets a channel, and the threads read it from LDS.
      // CHECK: rock.channel
      // CHECK-NEXT: "rock.blockwise_load_tile"(%{{\w+}}, %[[STAGED:\w+]])
      // CHECK: {depth = 2 : i64, mechanism = "tma"}
      // CHECK-NEXT: "rock.blockwise_load_tile"(%[[STAGED]],
      %first = "rock.transform"(%residual) {maps = #rows64x64} : (!array) -> !view
      "rock.blockwise_load_tile"(%first, %tile) : (!view, !tile) -> ()

      // TMA cannot read the one, and would read the other too early.
      // CHECK-NOT: rock.channel
      %second = "rock.transform"(%unaligned) {maps = #rows64x64} : (!array) -> !view
      "rock.blockwise_load_tile"(%second, %tile) : (!view, !tile) -> ()
      %third = "rock.transform"(%updated) {maps = #rows64x64} : (!array) -> !view
      "rock.blockwise_store_tile"(%tile, %third) : (!tile, !view) -> ()
      "rock.blockwise_load_tile"(%third, %tile) : (!view, !tile) -> ()
      "rock.blockwise_store_tile"(%tile, %third) : (!tile, !view) -> ()
      gpu.return
    }
  }
}
