// RUN: rock-opt %s --verify-diagnostics

#reg = #gpu.address_space<private>
#slabs = [#rock.map<"(slab: 3, row: 64, column: 4) -> (offset: 768)", ["offset = Unmerge{3, 64, 4}(slab, row, column)"]>]
#row_each = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                       ["row, column = PassThrough(thread, register)"]>]
#column_each = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                          ["column, row = PassThrough(register, thread)"]>,
                #rock.map<"(row: 64, column: 4) -> (flat: 256)", ["flat = Unmerge{4, 64}(column, row)"]>,
                #rock.map<"(flat: 256) -> (row: 64, column: 4)", ["row, column = Merge{64, 4}(flat)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @indexed(%array: memref<768xf32>, %index: i64, %length: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %view = "rock.transform"(%array) {maps = #slabs} : (memref<768xf32>) -> memref<3x64x4xf32>
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %index_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %indices = "rock.distribute"(%index_registers) {maps = #row_each}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      %others = "rock.distribute"(%index_registers) {maps = #column_each}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      // expected-error @below {{needs 'source' to have one axis to index, and then the shape [64, 4]}}
      "rock.blockwise_gather"(%array, %indices, %tile)
          : (memref<768xf32>, memref<64x4xi32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs one element type for source and dest, not f32 and i32}}
      "rock.blockwise_gather"(%view, %indices, %indices)
          : (memref<3x64x4xf32>, memref<64x4xi32, #reg>, memref<64x4xi32, #reg>) -> ()
      // expected-error @below {{needs 'indices' of i32 or i64}}
      "rock.blockwise_gather"(%view, %tile, %tile)
          : (memref<3x64x4xf32>, memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs 'indices' in the distribution of 'source'}}
      "rock.blockwise_scatter"(%tile, %others, %view)
          : (memref<64x4xf32, #reg>, memref<64x4xi32, #reg>, memref<3x64x4xf32>) -> ()
      // expected-error @below {{has run = 3, but it must be a power of two that divides 4}}
      "rock.blockwise_scatter"(%tile, %indices, %view) {run = 3}
          : (memref<64x4xf32, #reg>, memref<64x4xi32, #reg>, memref<3x64x4xf32>) -> ()
      // expected-error @below {{can be async only to LDS}}
      "rock.blockwise_gather"(%view, %indices, %tile) {async = true}
          : (memref<3x64x4xf32>, memref<64x4xi32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{takes only integers for 'xor'}}
      "rock.blockwise_atomic"(%tile, %view, %indices) {method = "xor", operandSegmentSizes = array<i32: 1, 1, 0, 1, 0>}
          : (memref<64x4xf32, #reg>, memref<3x64x4xf32>, memref<64x4xi32, #reg>) -> ()
      // expected-error @below {{needs 'dest' of the shape [64, 4]}}
      "rock.blockwise_atomic"(%tile, %view) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<3x64x4xf32>) -> ()
      %one = arith.constant 1.0 : f32
      // expected-error @below {{takes 'expected' exactly if it compares and swaps}}
      %old = "rock.atomic"(%one, %array, %length) {method = "compare_and_swap"} : (f32, memref<768xf32>, index) -> f32
      // expected-error @below {{takes a view of one element, not of the shape [3, 64, 4]}}
      %scalar = "rock.load_scalar"(%view) : (memref<3x64x4xf32>) -> f32
      gpu.return
    }
  }
}
