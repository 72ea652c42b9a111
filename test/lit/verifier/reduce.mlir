// RUN: rock-opt %s --split-input-file --verify-diagnostics

#reg = #gpu.address_space<private>
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#row_each64x2 = [#rock.map<"(thread: 64, register: 2) -> (row: 64, column: 2)",
                           ["row, column = PassThrough(thread, register)"]>]
#turned = [#rock.map<"(thread: 64, register: 4) -> (i: 256)", ["i = Unmerge{4, 64}(register, thread)"]>,
           #rock.map<"(i: 256) -> (row: 64, column: 4)", ["row, column = Merge{64, 4}(i)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @operands() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %x_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %x = "rock.distribute"(%x_registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %short_registers = "rock.alloc"() : () -> memref<2xf32, #reg>
      %short = "rock.distribute"(%short_registers) {maps = #row_each64x2}
          : (memref<2xf32, #reg>) -> memref<64x2xf32, #reg>
      %turned_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %turned = "rock.distribute"(%turned_registers) {maps = #turned} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %small_registers = "rock.alloc"() : () -> memref<4xf8E5M2, #reg>
      %small = "rock.distribute"(%small_registers) {maps = #row_each64x4}
          : (memref<4xf8E5M2, #reg>) -> memref<64x4xf8E5M2, #reg>
      // expected-error @below {{has axis -1, but the tile has rank 2}}
      "rock.blockwise_broadcast_reduce"(%x, %x) ({})
          {axis = -1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs 'dest' of shape [64, 4] or [64, 1]}}
      "rock.blockwise_broadcast_reduce"(%x, %short) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x2xf32, #reg>) -> ()
      // expected-error @below {{cannot reduce f8E5M2}}
      "rock.blockwise_broadcast_reduce"(%small, %small) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf8E5M2, #reg>, memref<64x4xf8E5M2, #reg>) -> ()
      // expected-error @below {{needs both 'source1' and 'dest1'}}
      "rock.blockwise_broadcast_reduce"(%x, %x, %x) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 1, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs 'source1' of shape [64, 4]}}
      "rock.blockwise_broadcast_reduce"(%x, %x, %short, %short) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x2xf32, #reg>, memref<64x2xf32, #reg>) -> ()
      // expected-error @below {{needs 'source1' in the distribution of 'source'}}
      "rock.blockwise_broadcast_reduce"(%x, %x, %turned, %x) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{reduces tuples, or takes a region, only by 'region'}}
      "rock.blockwise_broadcast_reduce"(%x, %x, %x, %x) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      gpu.return
    }

    gpu.func @regions() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %x_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %x = "rock.distribute"(%x_registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      // expected-error @below {{needs a region whose arguments are the members of two tuples}}
      "rock.blockwise_broadcast_reduce"(%x, %x) ({})
          {axis = 1, method = "region", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{must yield one tuple}}
      "rock.blockwise_broadcast_reduce"(%x, %x) ({
      ^bb0(%p: f32, %q: f32):
        gpu.yield %p, %q : f32, f32
      }) {axis = 1, method = "region", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{takes only arithmetic in its region}}
      "rock.blockwise_broadcast_reduce"(%x, %x) ({
      ^bb0(%p: f32, %q: f32):
        gpu.barrier
        gpu.yield %p : f32
      }) {axis = 1, method = "region", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      // expected-error @below {{needs an identity for each member}}
      "rock.blockwise_broadcast_reduce"(%x, %x) ({
      ^bb0(%p: f32, %q: f32):
        gpu.yield %p : f32
      }) {axis = 1, method = "region", operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    gpu.func @across_a_cluster() kernel attributes {known_block_size = array<i32: 64, 1, 1>, rock.cluster = 2} {
      %x_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %x = "rock.distribute"(%x_registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %block = gpu.block_id x
      "rock.pipelined_loop"(%block) ({
      ^bb0(%step: index):
        // expected-error @below {{must be reached by the whole cluster}}
        "rock.blockwise_broadcast_reduce"(%x, %x) ({})
            {across_cluster, axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
            : (memref<64x4xf32, #reg>, memref<64x4xf32, #reg>) -> ()
        gpu.yield
      }) : (index) -> ()
      gpu.return
    }
  }
}
