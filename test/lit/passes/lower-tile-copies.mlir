// RUN: rock-opt %s --rock-lower-tile-copies | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x4 = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#rows64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(row, column)"]>]
#columns64x64 = [#rock.map<"(row: 64, column: 64) -> (offset: 4096)", ["offset = Unmerge{64, 64}(column, row)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @to_and_from_registers(
    gpu.func @to_and_from_registers(%in: memref<256xf32> {rock.argument = {array = "in", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %view = "rock.transform"(%in) {maps = #rows64x4} : (memref<256xf32>) -> memref<64x4xf32>
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      // CHECK: %[[REGISTERS:.*]] = "rock.alloc"
      // CHECK: "rock.threadwise_read_into"(%{{.*}}, %[[REGISTERS]], %thread_id_x{{.*}}) {cache = "stream", padding = -1.0
      // CHECK: "rock.threadwise_write_all"(%[[REGISTERS]], {{.*}}) {method = "add"}
      "rock.blockwise_load_tile"(%view, %tile) {cache = "stream", padding = -1.0}
          : (memref<64x4xf32>, memref<64x4xf32, #reg>) -> ()
      "rock.blockwise_store_tile"(%tile, %view) {method = "add"} : (memref<64x4xf32, #reg>, memref<64x4xf32>) -> ()
      gpu.return
    }

    // CHECK-LABEL: @to_lds(
    gpu.func @to_lds(%in: memref<4096xf16> {rock.argument = {array = "in", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %view = "rock.transform"(%in) {maps = #rows64x64} : (memref<4096xf16>) -> memref<64x64xf16>
      %tile_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows64x64} : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
      // CHECK: "rock.threadwise_read_into"(%{{\w+}}, %[[STAGING:\w+]], {{.*}}memref<64xf16
      // CHECK: "rock.threadwise_write_all"(%[[STAGING]], {{.*}}workgroup
      "rock.blockwise_load_tile"(%view, %tile) : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
      // An async copy needs no registers, and moves 16 bytes at a time.
      // CHECK-NOT: private
      // CHECK: "rock.threadwise_copy_async"{{.*}} {width = 8 : i64}
      "rock.blockwise_load_tile"(%view, %tile) {async} : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
      gpu.return
    }

    // Each thread transposes a small block, so that both sides move vectors.
    // CHECK-LABEL: @transposing(
    gpu.func @transposing(%in: memref<4096xf16> {rock.argument = {array = "in", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %view = "rock.transform"(%in) {maps = #rows64x64} : (memref<4096xf16>) -> memref<64x64xf16>
      %tile_buffer = "rock.alloc"() : () -> memref<4096xf16, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #columns64x64}
          : (memref<4096xf16, #lds>) -> memref<64x64xf16, #lds>
      // CHECK: rock.threadwise_read_into
      // CHECK: vector.shuffle {{.*}} [0, 8, 16, 24, 32, 40, 48, 56, 1, 9,
      // CHECK: rock.threadwise_write_all
      "rock.blockwise_load_tile"(%view, %tile) : (memref<64x64xf16>, memref<64x64xf16, #lds>) -> ()
      gpu.return
    }
  }
}
