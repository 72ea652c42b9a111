// RUN: rock-opt %s | rock-opt | FileCheck %s

#reg = #gpu.address_space<private>
#slabs = [#rock.map<"(slab: 3, row: 64, column: 4) -> (offset: 768)", ["offset = Unmerge{3, 64, 4}(slab, row, column)"]>]
#row_each = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                       ["row, column = PassThrough(thread, register)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @indexed(%array: memref<768xf32>, %index: i64, %length: index, %one: memref<1xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %view = "rock.transform"(%array) {maps = #slabs} : (memref<768xf32>) -> memref<3x64x4xf32>
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %index_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %indices = "rock.distribute"(%index_registers) {maps = #row_each}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      // CHECK: "rock.blockwise_gather"{{.*}} {run = 2 : i64, strict}
      "rock.blockwise_gather"(%view, %indices, %tile) {run = 2, strict}
          : (memref<3x64x4xf32>, memref<64x4xi32, #reg>, memref<64x4xf32, #reg>) -> ()
      // CHECK: "rock.blockwise_scatter"{{.*}} {method = "max"}
      "rock.blockwise_scatter"(%tile, %indices, %view) {method = "max"}
          : (memref<64x4xf32, #reg>, memref<64x4xi32, #reg>, memref<3x64x4xf32>) -> ()
      // CHECK: "rock.blockwise_atomic"{{.*}}method = "min"
      "rock.blockwise_atomic"(%tile, %view, %indices) {method = "min", operandSegmentSizes = array<i32: 1, 1, 0, 1, 0>}
          : (memref<64x4xf32, #reg>, memref<3x64x4xf32>, memref<64x4xi32, #reg>) -> ()
      // CHECK: %[[VALUE:.*]] = "rock.load_scalar"
      %value = "rock.load_scalar"(%one) : (memref<1xf32>) -> f32
      // CHECK: "rock.atomic"(%[[VALUE]], {{.*}} {method = "exchange"}
      %old = "rock.atomic"(%value, %array, %length) {method = "exchange"} : (f32, memref<768xf32>, index) -> f32
      // CHECK: "rock.check_index"
      "rock.check_index"(%index, %length) : (i64, index) -> ()
      gpu.return
    }
  }
}
