// RUN: rock-opt %s --split-input-file --verify-diagnostics
// The attributes of a module and of its kernels.

// expected-error @below {{has the unknown attribute 'rock.colour'}}
module attributes {rock.colour = 1} {}

// -----

// expected-error @below {{has a 'rock.guards' of the wrong kind}}
module attributes {rock.guards = 1} {}

// -----

// expected-error @below {{has format version 99}}
module attributes {rock.version = 99} {}

// -----

// expected-error @below {{needs 'rock.index_bits' of 32 or 64}}
module attributes {rock.index_bits = 16} {}

// -----

// expected-error @below {{needs a 'rock.stage' among}}
module attributes {rock.stage = "done"} {}

// -----

// expected-error @below {{unknown arch 'sm_1'}}
module attributes {rock.arch = "sm_1"} {}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{has a malformed 'rock.argument' on argument 0}}
    gpu.func @f(%n: index {rock.argument = {divisor = 0}}) kernel {
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{has a 'min' above the 'max' of argument 0}}
    gpu.func @f(%n: index {rock.argument = {min = 2, max = 1}}) kernel {
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{has 2048 threads, 2048 of them computing, but sm_80 takes 1 to 1024}}
    gpu.func @f() kernel attributes {known_block_size = array<i32: 2048, 1, 1>} {
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{a cluster of 1 to 1 blocks on sm_80}}
    gpu.func @f() kernel attributes {known_block_size = array<i32: 64, 1, 1>, rock.cluster = 2} {
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{needs 1000000 bytes of LDS}}
    gpu.func @f() kernel attributes {known_block_size = array<i32: 64, 1, 1>, rock.shared_bytes = 1000000} {
      gpu.return
    }
  }
}

// -----

module {
  gpu.module @kernels {
    // expected-error @below {{has no arch}}
    gpu.func @f() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      "rock.async_wait"() : () -> ()
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{needs a 'known_block_size'}}
    gpu.func @f(%n: index) kernel {
      "rock.pipelined_loop"(%n) ({ ^bb0(%step: index): gpu.yield }) : (index) -> ()
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @f(%n: index) kernel attributes {known_block_size = array<i32: 8, 8, 1>} {
      // expected-error @below {{needs a one-dimensional block}}
      "rock.pipelined_loop"(%n) ({ ^bb0(%step: index): gpu.yield }) : (index) -> ()
      gpu.return
    }
  }
}

// -----

// expected-error @below {{must be inside a gpu.func}}
"rock.lds_barrier"() : () -> ()

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{on an arch with TMA}}
    gpu.func @f(%map: !llvm.ptr {rock.argument = {tensor_map = {}}}) kernel {
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // expected-error @below {{needs a positive 'known_grid_size'}}
    gpu.func @f() kernel attributes {known_grid_size = array<i32: -2, 1, 1>} {
      gpu.return
    }
  }
}
