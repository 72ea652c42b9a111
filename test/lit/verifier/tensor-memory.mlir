// RUN: rock-opt %s --split-input-file --verify-diagnostics

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "sm_103a"} {
  gpu.module @kernels {
    gpu.func @tensor_memory(%word: memref<1xi32, #lds>, %flat: memref<64xf16, #lds>, %i: index, %adds: i1, %tile: i64,
                            %c: vector<8xf32>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // expected-error @below {{needs a power of two from 32 to 512 columns, not 48}}
      "rock.tmem_alloc"(%word) {columns = 48} : (memref<1xi32, #lds>) -> ()
      // expected-error @below {{may occur only once in a kernel}}
      "rock.tmem_alloc"(%word) {columns = 32} : (memref<1xi32, #lds>) -> ()
      // expected-error @below {{needs 'barriers' of i64}}
      "rock.tmem_commit"(%word, %i) : (memref<1xi32, #lds>, index) -> ()
      // expected-error @below {{gives a power of two from 4 to 128 elements of f32 or i32}}
      %0 = "rock.tmem_load"(%i) : (index) -> vector<12xf32>
      // expected-error @below {{needs 'a' of 64 x 16 elements of f16}}
      "rock.tmem_gemm"(%flat, %flat, %i, %adds) {instruction = "tcgen05_64x16x16_f16"}
          : (memref<64xf16, #lds>, memref<64xf16, #lds>, index, i1) -> ()
      // expected-error @below {{names 'tcgen05_64x16x32_i8', but takes such as}}
      "rock.tmem_mma"(%tile, %tile, %i, %adds) {instruction = "tcgen05_64x16x32_i8"} : (i64, i64, index, i1) -> ()
      // expected-error @below {{takes no mn-major tile for tcgen05_64x16x8_tf32}}
      "rock.tmem_mma"(%tile, %tile, %i, %adds) {a_mn_major, instruction = "tcgen05_64x16x8_tf32"}
          : (i64, i64, index, i1) -> ()
      // expected-error @below {{needs the addresses of both scales for scaled_tcgen05_128x128x64_e2m1}}
      "rock.tmem_mma"(%tile, %tile, %i, %adds) {instruction = "scaled_tcgen05_128x128x64_e2m1"}
          : (i64, i64, index, i1) -> ()
      // expected-error @below {{needs a scale_byte among [0, 2]}}
      "rock.tmem_mma"(%tile, %tile, %i, %adds, %i, %i) {instruction = "scaled_tcgen05_128x128x64_e2m1", scale_byte = 1}
          : (i64, i64, index, i1, index, index) -> ()
      // expected-error @below {{needs 'source' of 128 x 4 scales}}
      "rock.tmem_copy_scales"(%flat, %i) : (memref<64xf16, #lds>, index) -> ()
      // expected-error @below {{is paired, which needs a cluster of 2 blocks}}
      "rock.tmem_copy"(%tile, %i) {paired} : (i64, index) -> ()
      // expected-error @below {{cannot sum in registers with tcgen05_64x16x16_f16}}
      %1 = "rock.mma"(%tile, %tile, %c) {instruction = "tcgen05_64x16x16_f16",
                                         operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (i64, i64, vector<8xf32>) -> vector<8xf32>
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_100"} {
  gpu.module @kernels {
    gpu.func @without() kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // expected-error @below {{tensor memory}}
      "rock.tmem_fence"() : () -> ()
      gpu.return
    }
  }
}
