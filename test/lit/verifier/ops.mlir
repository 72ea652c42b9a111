// RUN: rock-opt %s --split-input-file --verify-diagnostics

// The rules that hold for every op.
#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @attributes(%strided: memref<4xf32, strided<[2]>>, %i: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{has scope = "grid", but it may be block, wave, cluster}}
      "rock.lds_barrier"() {scope = "grid"} : () -> ()
      // expected-error @below {{but it must be of the kind int}}
      "rock.async_wait"() {pending = "all"} : () -> ()
      // expected-error @below {{has the unknown attribute 'colour'; its attributes are global, relaxed, scope}}
      "rock.lds_barrier"() {colour = 1} : () -> ()
      // expected-error @below {{needs an array of i64 for 'bounds'}}
      "rock.transforming_for"() ({
        gpu.yield
      }) {bounds = array<i8: 1>, stacks = [], strides = array<i64: 1>, operandSegmentSizes = array<i32: 0, 0>}
          : () -> ()
      // expected-error @below {{takes no memref with a layout}}
      %x = "rock.global_load"(%strided, %i, %valid) : (memref<4xf32, strided<[2]>>, index, i1) -> f32
      gpu.return
    }

    gpu.func @regions(%n: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs its region to end in gpu.yield}}
      "rock.pipelined_loop"(%n) ({
      ^bb0(%step: index):
        gpu.yield %step : index
      }) : (index) -> ()
      gpu.return
    }

    gpu.func @divergence(%shared: memref<64xf32, #lds>, %x: f32, %n: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      %some = arith.cmpi ult, %thread, %n : index
      scf.if %some {
        // expected-error @below {{must be reached by the whole block}}
        "rock.blockwise_fill"(%shared, %x) : (memref<64xf32, #lds>, f32) -> ()
      }
      gpu.return
    }
  }
}

// -----

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx942", rock.stage = "loops"} {
  gpu.module @kernels {
    gpu.func @too_late(%shared: memref<64xf32, #lds>, %x: f32)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{cannot appear after the threadwise stage}}
      "rock.fill"(%shared, %x) : (memref<64xf32, #lds>, f32) -> ()
      gpu.return
    }
  }
}
