// RUN: rock-opt %s --split-input-file --verify-diagnostics

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    gpu.func @synchronisation(%barriers: memref<2xi64, #lds>, %words: memref<2xi32, #lds>, %i: index,
                              %odd: vector<3xf16>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // expected-error @below {{cannot leave fewer than 0 groups pending}}
      "rock.async_wait"() {pending = -1} : () -> ()
      // expected-error @below {{takes a vector of whole registers}}
      %0 = "rock.pin"(%odd) : (vector<3xf16>) -> vector<3xf16>
      // expected-error @below {{needs 'barriers' of i64}}
      "rock.mbarrier_wait"(%words, %i, %i) : (memref<2xi32, #lds>, index, index) -> ()
      // expected-error @below {{needs a count from 1 to 2^20 - 1}}
      "rock.mbarrier_init"(%barriers, %i) {count = 0} : (memref<2xi64, #lds>, index) -> ()
      // expected-error @below {{needs 'bytes' from 0 to 2^20 - 1}}
      "rock.mbarrier_arrive"(%barriers, %i) {bytes = 1048576} : (memref<2xi64, #lds>, index) -> ()
      // expected-error @below {{expects bytes only at a barrier of its own block}}
      "rock.mbarrier_arrive"(%barriers, %i, %i) {bytes = 16} : (memref<2xi64, #lds>, index, index) -> ()
      // expected-error @below {{needs a multiple of 8 from 24 to 256}}
      "rock.set_registers"() {count = 100} : () -> ()
      gpu.return
    }

    gpu.func @matrices(%shared: memref<64xf16, #lds>, %floats: memref<64xf32, #lds>, %map: !llvm.ptr, %i: index,
                       %tile: i64, %c: vector<4xf32>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      // expected-error @below {{needs 'a' of type vector<8xf16> or i64}}
      %0 = "rock.mma"(%c, %tile, %c)
          {instruction = "wgmma_64x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (vector<4xf32>, i64, vector<4xf32>) -> vector<4xf32>
      // expected-error @below {{takes no mn-major tile}}
      %1 = "rock.mma"(%tile, %tile, %c)
          {b_mn_major, instruction = "wgmma_64x8x8_tf32", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (i64, i64, vector<4xf32>) -> vector<4xf32>
      // expected-error @below {{needs a swizzle of 0, 32, 64 or 128 bytes}}
      %2 = "rock.matrix_descriptor"(%shared, %i) {leading = 16, stride = 16, swizzle = 16}
          : (memref<64xf16, #lds>, index) -> i64
      // expected-error @below {{to be multiples of 16 below 2^18}}
      %3 = "rock.matrix_descriptor"(%shared, %i) {leading = 8, stride = 16, swizzle = 0}
          : (memref<64xf16, #lds>, index) -> i64
      // expected-error @below {{moves its buffer's elements}}
      "rock.matrix_store"(%c, %shared, %i) : (vector<4xf32>, memref<64xf16, #lds>, index) -> ()
      // expected-error @below {{transposes only 16-bit elements}}
      %4 = "rock.matrix_load"(%floats, %i) {transposed} : (memref<64xf32, #lds>, index) -> vector<4xf32>
      // expected-error @below {{moves 4, 8 or 16 bytes for each lane}}
      %5 = "rock.matrix_load"(%shared, %i) : (memref<64xf16, #lds>, index) -> vector<6xf16>
      %ones = arith.constant dense<1.0> : vector<4xf32>
      // expected-error @below {{moves its buffer's elements}}
      "rock.peer_store"(%ones, %shared, %i, %i) : (vector<4xf32>, memref<64xf16, #lds>, index, index) -> ()
      // expected-error @below {{needs 1 to 5 coordinates}}
      "rock.tma_store"(%map, %shared, %i) : (!llvm.ptr, memref<64xf16, #lds>, index) -> ()
      gpu.return
    }
  }
}

// -----

// What an arch lacks.
#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    gpu.func @features(%shared: memref<64xf16, #lds>, %barriers: memref<2xi64, #lds>, %map: !llvm.ptr, %i: index,
                       %c: vector<4xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs clusters, which gfx950 does not have}}
      "rock.lds_barrier"() {scope = "cluster"} : () -> ()
      // expected-error @below {{needs asynchronous work of the kind 'gemm'}}
      "rock.async_commit"() {kind = "gemm"} : () -> ()
      // expected-error @below {{can only wait for all copies on gfx950}}
      "rock.async_wait"() {pending = 1} : () -> ()
      // expected-error @below {{needs elect.sync}}
      %0 = "rock.elect"() : () -> i1
      // expected-error @below {{needs TMA}}
      "rock.tma_store"(%map, %shared, %i, %i) : (!llvm.ptr, memref<64xf16, #lds>, index, index) -> ()
      // expected-error @below {{needs asynchronous matrix instructions}}
      %1 = "rock.pin"(%c) : (vector<4xf32>) -> vector<4xf32>
      // expected-error @below {{needs mbarriers}}
      "rock.mbarrier_wait"(%barriers, %i, %i) : (memref<2xi64, #lds>, index, index) -> ()
      // expected-error @below {{needs register budgets}}
      "rock.set_registers"() {count = 40} : () -> ()
      // expected-error @below {{needs wgmma}}
      %2 = "rock.matrix_descriptor"(%shared, %i) {leading = 16, stride = 16, swizzle = 0}
          : (memref<64xf16, #lds>, index) -> i64
      // expected-error @below {{needs ldmatrix}}
      %3 = "rock.matrix_load"(%shared, %i) : (memref<64xf16, #lds>, index) -> vector<4xf16>
      // expected-error @below {{moves 8 bytes for each lane on gfx950}}
      %4 = "rock.matrix_load"(%shared, %i) {transposed} : (memref<64xf16, #lds>, index) -> vector<8xf16>
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "gfx908"} {
  gpu.module @kernels {
    gpu.func @no_direct_to_lds() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs asynchronous copies, which gfx908 does not have}}
      "rock.async_wait"() : () -> ()
      gpu.return
    }
  }
}
