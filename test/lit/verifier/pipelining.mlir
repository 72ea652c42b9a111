// RUN: rock-opt %s --verify-diagnostics

#lds = #gpu.address_space<workgroup>
#rows8x8 = [#rock.map<"(row: 8, column: 8) -> (offset: 64)", ["offset = Unmerge{8, 8}(row, column)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @loops() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      // expected-error @below {{needs a count that is the same in every thread}}
      "rock.pipelined_loop"(%thread) ({
      ^bb0(%step: index):
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    gpu.func @contents(%in: memref<64xf32>, %n: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %source = "rock.transform"(%in) {maps = #rows8x8} : (memref<64xf32>) -> memref<8x8xf32>
      %tile_buffer = "rock.alloc"() : () -> memref<64xf32, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows8x8} : (memref<64xf32, #lds>) -> memref<8x8xf32, #lds>
      // expected-error @below {{needs a depth from 1 to 32, not 0}}
      "rock.channel"() ({
        gpu.yield
      }) {depth = 0} : () -> ()
      // expected-error @below {{holds loads from global memory to LDS, and nothing else}}
      "rock.channel"() ({
        "rock.lds_barrier"() : () -> ()
        gpu.yield
      }) {depth = 2} : () -> ()
      // expected-error @below {{needs a buffer for each of its loads}}
      "rock.channel"() ({
        "rock.blockwise_load_tile"(%source, %tile) : (memref<8x8xf32>, memref<8x8xf32, #lds>) -> ()
        "rock.blockwise_load_tile"(%source, %tile) : (memref<8x8xf32>, memref<8x8xf32, #lds>) -> ()
        gpu.yield
      }) {depth = 2} : () -> ()
      "rock.pipelined_loop"(%n) ({
      ^bb0(%step: index):
        // expected-error @below {{needs its buffers to be allocated in its own block}}
        "rock.channel"() ({
          "rock.blockwise_load_tile"(%source, %tile) : (memref<8x8xf32>, memref<8x8xf32, #lds>) -> ()
          gpu.yield
        }) {depth = 2} : () -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }

    gpu.func @buffer_without_a_view(%in: memref<64xf32>) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %buffer = "rock.alloc"() : () -> memref<64xf32, #lds>
      // expected-error @below {{needs its buffers to be used only through rock.transform}}
      "rock.channel"() ({
        "rock.blockwise_load_tile"(%in, %buffer) : (memref<64xf32>, memref<64xf32, #lds>) -> ()
        gpu.yield
      }) {depth = 2} : () -> ()
      gpu.return
    }

    gpu.func @other_writers(%in: memref<64xf32>, %other: memref<64xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %source = "rock.transform"(%in) {maps = #rows8x8} : (memref<64xf32>) -> memref<8x8xf32>
      %constant = "rock.transform"(%other) {maps = #rows8x8} : (memref<64xf32>) -> memref<8x8xf32>
      %first_buffer = "rock.alloc"() : () -> memref<64xf32, #lds>
      %first = "rock.transform"(%first_buffer) {maps = #rows8x8} : (memref<64xf32, #lds>) -> memref<8x8xf32, #lds>
      %second_buffer = "rock.alloc"() : () -> memref<64xf32, #lds>
      %second = "rock.transform"(%second_buffer) {maps = #rows8x8} : (memref<64xf32, #lds>) -> memref<8x8xf32, #lds>
      // expected-error @below {{has a buffer that 'rock.blockwise_load_tile' also writes}}
      "rock.channel"() ({
        "rock.blockwise_load_tile"(%constant, %first) : (memref<8x8xf32>, memref<8x8xf32, #lds>) -> ()
        gpu.yield
      }) {depth = 2} : () -> ()
      "rock.blockwise_load_tile"(%constant, %first) : (memref<8x8xf32>, memref<8x8xf32, #lds>) -> ()
      // expected-error @below {{loads early from an array that 'rock.blockwise_store_tile' writes}}
      "rock.channel"() ({
        "rock.blockwise_load_tile"(%source, %second) : (memref<8x8xf32>, memref<8x8xf32, #lds>) -> ()
        gpu.yield
      }) {depth = 2} : () -> ()
      "rock.blockwise_store_tile"(%second, %source) : (memref<8x8xf32, #lds>, memref<8x8xf32>) -> ()
      gpu.return
    }
  }
}
