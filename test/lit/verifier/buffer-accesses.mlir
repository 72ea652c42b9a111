// RUN: rock-opt %s --split-input-file --verify-diagnostics

!array = memref<?xf32, #gpu.address_space<global>>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @accesses(%small: !array {rock.argument = {array = "x", max_bytes = 4096}},
                       %large: !array {rock.argument = {array = "y", max_bytes = 2147483649}}, %at: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs an array whose max_bytes is at most 2147483648}}
      %far = "rock.buffer_load"(%large, %at, %at, %valid) : (!array, index, index, i1) -> f32
      // expected-error @below {{moves i32, but the buffer has f32}}
      %word = "rock.buffer_load"(%small, %at, %at, %valid) : (!array, index, index, i1) -> i32
      %wide = arith.constant dense<0.0> : vector<8xf32>
      // expected-error @below {{moves 32 bytes, not 1, 2, 4, 8 or 16}}
      "rock.buffer_store"(%wide, %small, %at, %at, %valid) : (vector<8xf32>, !array, index, index, i1) -> ()
      // expected-error @below {{needs a level from 0 to 3, not 4}}
      "rock.set_priority"() {level = 4} : () -> ()
      gpu.return
    }
  }
}

// -----

!array = memref<?xf32, #gpu.address_space<global>>

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @accesses(%array: !array {rock.argument = {array = "x", max_bytes = 4096}}, %at: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{buffer descriptors}}
      %value = "rock.buffer_load"(%array, %at, %at, %valid) : (!array, index, index, i1) -> f32
      // expected-error @below {{priorities of waves}}
      "rock.set_priority"() {level = 1} : () -> ()
      gpu.return
    }
  }
}
