// RUN: rock-opt %s --split-input-file --lower-to=target --verify-diagnostics

// Faults that only a pass can see.
#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @too_much_lds(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs 81920 bytes of LDS for buffers of 49152 + 32768}}
      %a = "rock.alloc"() : () -> memref<12288xf32, #lds>
      %b = "rock.alloc"() : () -> memref<8192xf32, #lds>
      "rock.blockwise_fill"(%a, %x) : (memref<12288xf32, #lds>, f32) -> ()
      "rock.blockwise_fill"(%b, %x) : (memref<8192xf32, #lds>, f32) -> ()
      %y = "rock.in_bounds_load"(%a, %i) : (memref<12288xf32, #lds>, index) -> f32
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @uninitialized(%out: memref<4xf32>) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      // expected-error @below {{reads registers that nothing has written}}
      "rock.threadwise_write_all"(%registers, %out) : (memref<4xf32, #reg>, memref<4xf32>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @past_the_end(%x: vector<2xf32>) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %c3 = arith.constant 3 : index
      %registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      // expected-error @below {{touches 2 registers from 3, in a buffer of 4}}
      "rock.in_bounds_store"(%x, %registers, %c3) : (vector<2xf32>, memref<4xf32, #reg>, index) -> ()
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @async_padding(%in: memref<64xf32>) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %shared = "rock.alloc"() : () -> memref<64xf32, #lds>
      // expected-error @below {{its views or its padding allow no copy that sm_80 has}}
      "rock.blockwise_load_tile"(%in, %shared) {async, padding = 1.0} : (memref<64xf32>, memref<64xf32, #lds>) -> ()
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows8x16 = [#rock.map<"(row: 8, column: 16) -> (offset: 128)", ["offset = Unmerge{8, 16}(row, column)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    gpu.func @no_descriptor(%a: memref<8xf16, #reg>, %c: memref<4xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %b_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #rows8x16} : (memref<128xf16, #lds>) -> memref<8x16xf16, #lds>
      // expected-error @below {{wgmma cannot describe this LDS tile}}
      "rock.threadwise_gemm_accel"(%a, %b, %c)
          {instruction = "wgmma_64x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<8xf16, #reg>, memref<8x16xf16, #lds>, memref<4xf32, #reg>) -> ()
      gpu.return
    }
  }
}
