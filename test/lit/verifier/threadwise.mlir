// RUN: rock-opt %s --split-input-file --verify-diagnostics

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x4 = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]
#rows1x4x2 = [#rock.map<"(k: 1, i: 4, pack: 2) -> (offset: 8)", ["offset = Unmerge{1, 4, 2}(k, i, pack)"]>]
#rows2x2 = [#rock.map<"(row: 2, column: 2) -> (offset: 4)", ["offset = Unmerge{2, 2}(row, column)"]>]
#rows2x2x2 = [#rock.map<"(k: 2, i: 2, pack: 2) -> (offset: 8)", ["offset = Unmerge{2, 2, 2}(k, i, pack)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @copies(%in: memref<256xf32>, %four: memref<4xf32, #reg>, %two: memref<2xf32, #reg>,
                     %halves: memref<4xf16>, %x: f16, %i: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %global = "rock.transform"(%in) {maps = #rows64x4} : (memref<256xf32>) -> memref<64x4xf32>
      %shared_buffer = "rock.alloc"() : () -> memref<256xf32, #lds>
      %shared = "rock.transform"(%shared_buffer) {maps = #rows64x4} : (memref<256xf32, #lds>) -> memref<64x4xf32, #lds>
      // expected-error @below {{needs 1 indices, not 0}}
      "rock.threadwise_read_into"(%global, %four) : (memref<64x4xf32>, memref<4xf32, #reg>) -> ()
      // expected-error @below {{moves 2 registers, but the last axis of 'dest' has length 4}}
      "rock.threadwise_write_all"(%two, %global, %i) : (memref<2xf32, #reg>, memref<64x4xf32>, index) -> ()
      // expected-error @below {{needs two views of one static shape}}
      "rock.threadwise_copy_async"(%in, %shared) {width = 1} : (memref<256xf32>, memref<64x4xf32, #lds>) -> ()
      // expected-error @below {{needs 1 indices, not 0}}
      "rock.threadwise_copy_async"(%global, %shared) {width = 1} : (memref<64x4xf32>, memref<64x4xf32, #lds>) -> ()
      // expected-error @below {{copies 12 bytes at once, but sm_80 can copy [4, 8, 16]}}
      "rock.threadwise_copy_async"(%global, %shared, %i) {width = 3}
          : (memref<64x4xf32>, memref<64x4xf32, #lds>, index) -> ()
      // expected-error @below {{has width 4, but its views allow only 1}}
      "rock.threadwise_copy_async"(%global, %shared, %i) {width = 4}
          : (memref<64x4xf32>, memref<64x4xf32, #lds>, index) -> ()
      // expected-error @below {{copies 32 bytes at once}}
      "rock.async_copy"(%in, %i, %shared_buffer, %i, %valid) {width = 8}
          : (memref<256xf32>, index, memref<256xf32, #lds>, index, i1) -> ()
      // expected-error @below {{reads f16 from a buffer of f32}}
      %0 = "rock.in_bounds_load"(%four, %i) : (memref<4xf32, #reg>, index) -> f16
      // expected-error @below {{can store by 'max' only the types}}
      "rock.global_store"(%x, %halves, %i, %valid) {method = "max"} : (f16, memref<4xf16>, index, i1) -> ()
      gpu.return
    }

    gpu.func @gemms(%eight: memref<8xf16, #reg>, %four: memref<4xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.transform"(%eight) {maps = #rows1x4x2} : (memref<8xf16, #reg>) -> memref<1x4x2xf16, #reg>
      %c = "rock.transform"(%four) {maps = #rows2x2} : (memref<4xf32, #reg>) -> memref<2x2xf32, #reg>
      // expected-error @below {{cannot add [1, 4, 2] x [1, 4, 2] to [2, 2]}}
      "rock.threadwise_gemm"(%a, %a, %c)
          : (memref<1x4x2xf16, #reg>, memref<1x4x2xf16, #reg>, memref<2x2xf32, #reg>) -> ()
      %pairs = "rock.transform"(%eight) {maps = #rows2x2x2} : (memref<8xf16, #reg>) -> memref<2x2x2xf16, #reg>
      // expected-error @below {{needs one element type for a and b and c}}
      "rock.threadwise_gemm"(%pairs, %pairs, %c)
          : (memref<2x2x2xf16, #reg>, memref<2x2x2xf16, #reg>, memref<2x2xf32, #reg>) -> ()
      // expected-error @below {{needs 'b' of shape [4] for mma_16x8x16_f16, not [8]}}
      "rock.threadwise_gemm_accel"(%eight, %eight, %four)
          {instruction = "mma_16x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<8xf16, #reg>, memref<8xf16, #reg>, memref<4xf32, #reg>) -> ()
      gpu.return
    }

    gpu.func @transforming_for(%i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs a positive bound and a positive stride}}
      "rock.transforming_for"() ({
        gpu.yield
      }) {bounds = array<i64: 0>, stacks = [], strides = array<i64: 1>, operandSegmentSizes = array<i32: 0, 0>}
          : () -> ()
      // expected-error @below {{would unroll 100000 trips}}
      "rock.transforming_for"() ({
        gpu.yield
      }) {bounds = array<i64: 100000>, stacks = [], strides = array<i64: 1>, operandSegmentSizes = array<i32: 0, 0>}
          : () -> ()
      // expected-error @below {{needs 1 starts for each stack}}
      "rock.transforming_for"() ({
        gpu.yield
      }) {bounds = array<i64: 4>, stacks = [[]], strides = array<i64: 1>, operandSegmentSizes = array<i32: 0, 0>}
          : () -> ()
      // expected-error @below {{has 1 dimensions, but a stack has 2}}
      "rock.transforming_for"(%i) ({
        gpu.yield
      }) {bounds = array<i64: 4>, stacks = [#rows2x2], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      // expected-error @below {{needs a body that takes 1 coordinates, then 1 validity flags}}
      "rock.transforming_for"(%i) ({
      ^bb0(%j: index):
        gpu.yield
      }) {bounds = array<i64: 4>, stacks = [[]], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>

module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    gpu.func @scales(%a: memref<32xf8E4M3FN, #reg>, %c: memref<4xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs one f8E8M0FNU register for 'a_scale'}}
      "rock.threadwise_gemm_accel"(%a, %a, %c, %a, %a)
          {instruction = "scaled_mfma_16x16x128_e4m3", operandSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
          : (memref<32xf8E4M3FN, #reg>, memref<32xf8E4M3FN, #reg>, memref<4xf32, #reg>, memref<32xf8E4M3FN, #reg>, memref<32xf8E4M3FN, #reg>) -> ()
      gpu.return
    }
  }
}
