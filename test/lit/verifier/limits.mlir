// RUN: rock-opt %s --split-input-file --verify-diagnostics

// What would overwhelm the compiler, or hide a buffer from it.
#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#endless = [#rock.map<"(i: 1000000) -> (offset: 64)", ["offset = Broadcast{64}(i)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @sizes(%in: memref<64xf32>, %registers: memref<5000xf32, #reg>, %empty: memref<0xf32>, %i: index,
                    %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %shared = "rock.alloc"() : () -> memref<64xf32, #lds>
      %from = "rock.transform"(%in) {maps = #endless} : (memref<64xf32>) -> memref<1000000xf32>
      %to = "rock.transform"(%shared) {maps = #endless} : (memref<64xf32, #lds>) -> memref<1000000xf32, #lds>
      // expected-error @below {{has more than 4096 elements of 'source' for each thread}}
      "rock.blockwise_load_tile"(%from, %to) : (memref<1000000xf32>, memref<1000000xf32, #lds>) -> ()
      // expected-error @below {{moves 5000 registers; the limit is 4096}}
      "rock.threadwise_read_into"(%in, %registers) : (memref<64xf32>, memref<5000xf32, #reg>) -> ()
      // expected-error @below {{takes no memref without a length}}
      %0 = "rock.global_load"(%empty, %i, %valid) : (memref<0xf32>, index, i1) -> f32
      // expected-error @below {{knows no memory space 3}}
      %1 = "rock.alloc"() : () -> memref<4xf32, 3>
      // expected-error @below {{needs an integer of 2 to 64 bits for 'depth'}}
      "rock.channel"() ({
        gpu.yield
      }) {depth = 18446744073709551616 : i128} : () -> ()
      gpu.return
    }

    gpu.func @aliases(%flag: i1) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      %b = "rock.alloc"() : () -> memref<4xf32, #reg>
      // expected-error @below {{cannot make an alias of a rock.alloc}}
      %0 = arith.select %flag, %a, %a : memref<64xf32, #lds>
      // expected-error @below {{cannot make an alias of a rock.alloc}}
      %1 = memref.cast %b : memref<4xf32, #reg> to memref<?xf32, #reg>
      gpu.return
    }

    gpu.func @branches() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      cf.br ^next
      ^next:
      // expected-error @below {{cannot be in a region of several blocks}}
      "rock.lds_barrier"() : () -> ()
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @nest() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      affine.for %i = 0 to 1000 {
        // expected-error @below {{and the loops around it would unroll 1000000 trips}}
        affine.for %j = 0 to 1000 {
        }
      }
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @wide() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{is wider than 64 bits}}
      %0 = arith.constant 1 : i128
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @scalable() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{a vector has a fixed length of at most 65536}}
      %0 = arith.constant dense<1.0> : vector<[4]xf32>
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @other_vendor() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{does not exist on sm_80}}
      llvm.call_intrinsic "llvm.amdgcn.s.barrier"() : () -> ()
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @constraints() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs a PTX constraint for its result and for each operand}}
      llvm.inline_asm "exit;", "=q,z" : () -> ()
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @references() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{refers to more than its 1 operands and results}}
      %0 = llvm.inline_asm "mov.u32 $0, $9;", "=r" : () -> i32
      gpu.return
    }
  }
}
