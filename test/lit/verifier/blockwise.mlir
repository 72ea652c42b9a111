// RUN: rock-opt %s --verify-diagnostics

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x4 = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#row_each64x2 = [#rock.map<"(thread: 64, register: 2) -> (row: 64, column: 2)",
                           ["row, column = PassThrough(thread, register)"]>]

module attributes {rock.arch = "gfx90a"} {
  gpu.module @kernels {
    gpu.func @copies(%flat: memref<256xf32>, %any: memref<?xf32>, %bare: memref<64x4xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %shared_buffer = "rock.alloc"() : () -> memref<256xf32, #lds>
      %shared = "rock.transform"(%shared_buffer) {maps = #rows64x4} : (memref<256xf32, #lds>) -> memref<64x4xf32, #lds>
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %short_registers = "rock.alloc"() : () -> memref<2xf32, #reg>
      %short = "rock.distribute"(%short_registers) {maps = #row_each64x2}
          : (memref<2xf32, #reg>) -> memref<64x2xf32, #reg>
      %narrow_registers = "rock.alloc"() : () -> memref<4xf16, #reg>
      %narrow = "rock.distribute"(%narrow_registers) {maps = #row_each64x4}
          : (memref<4xf16, #reg>) -> memref<64x4xf16, #reg>
      %global = "rock.transform"(%flat) {maps = #rows64x4} : (memref<256xf32>) -> memref<64x4xf32>
      // expected-error @below {{copies a tile of shape [64, 4] to one of shape [64, 2]}}
      "rock.blockwise_load_tile"(%global, %short) : (memref<64x4xf32>, memref<64x2xf32, #reg>) -> ()
      // expected-error @below {{needs one element type for source and dest, not f32 and f16}}
      "rock.blockwise_load_tile"(%global, %narrow) : (memref<64x4xf32>, memref<64x4xf16, #reg>) -> ()
      // expected-error @below {{copies only between different address spaces}}
      "rock.blockwise_load_tile"(%shared, %shared) : (memref<64x4xf32, #lds>, memref<64x4xf32, #lds>) -> ()
      // expected-error @below {{needs 'dest' to come from rock.distribute}}
      "rock.blockwise_load_tile"(%global, %bare) : (memref<64x4xf32>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs a static shape for 'source'}}
      "rock.blockwise_load_tile"(%any, %tile) : (memref<?xf32>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{can be async only from global memory to LDS}}
      "rock.blockwise_load_tile"(%global, %tile) {async} : (memref<64x4xf32>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{cannot be async on gfx90a}}
      "rock.blockwise_load_tile"(%global, %shared) {async} : (memref<64x4xf32>, memref<64x4xf32, #lds>) -> ()
      // expected-error @below {{can store by 'add' only to global memory}}
      "rock.blockwise_store_tile"(%tile, %shared) {method = "add"}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #lds>) -> ()
      gpu.return
    }

    gpu.func @fills(%shared: memref<64xf32, #lds>, %any: memref<?xf32, #lds>, %x: f32, %triple: vector<3xf32>,
                    %matrix: vector<2x2xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs a buffer of static length}}
      "rock.blockwise_fill"(%any, %x) : (memref<?xf32, #lds>, f32) -> ()
      // expected-error @below {{has a vector of 3 elements, which does not divide 64}}
      "rock.blockwise_fill"(%shared, %triple) : (memref<64xf32, #lds>, vector<3xf32>) -> ()
      // expected-error @below {{takes a scalar or a vector, not vector<2x2xf32>}}
      "rock.blockwise_fill"(%shared, %matrix) : (memref<64xf32, #lds>, vector<2x2xf32>) -> ()
      %view = "rock.transform"(%shared) {maps = [#rock.map<"(i: 64) -> (j: 64)", ["j = PassThrough(i)"]>]}
          : (memref<64xf32, #lds>) -> memref<64xf32, #lds>
      // expected-error @below {{takes a buffer for 'dest', not a view of one}}
      "rock.blockwise_fill"(%view, %x) : (memref<64xf32, #lds>, f32) -> ()
      gpu.return
    }

    gpu.func @register_tiles() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each64x4}
          : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %short_registers = "rock.alloc"() : () -> memref<2xf32, #reg>
      %short = "rock.distribute"(%short_registers) {maps = #row_each64x2}
          : (memref<2xf32, #reg>) -> memref<64x2xf32, #reg>
      // expected-error @below {{has axis 2, but the tile has rank 2}}
      "rock.blockwise_iota"(%tile) {axis = 2} : (memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs a tile of i32, i64 or index}}
      "rock.blockwise_iota"(%tile) {axis = 0} : (memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{cannot broadcast the shape [64, 2] to [64, 4]}}
      "rock.convert_layout"(%short, %tile) : (memref<64x2xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      gpu.return
    }
  }
}
