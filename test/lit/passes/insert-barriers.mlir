// RUN: rock-opt %s --rock-insert-barriers | FileCheck %s

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @read_after_write(
    gpu.func @read_after_write(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      // CHECK: rock.in_bounds_store
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: rock.in_bounds_load
      "rock.in_bounds_store"(%x, %a, %i) : (f32, memref<64xf32, #lds>, index) -> ()
      %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      gpu.return
    }

    // CHECK-LABEL: @write_after_read(
    gpu.func @write_after_read(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      // CHECK: rock.in_bounds_load
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: rock.in_bounds_store
      %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      "rock.in_bounds_store"(%x, %a, %i) : (f32, memref<64xf32, #lds>, index) -> ()
      gpu.return
    }

    // Two reads need none, and nor do accesses to different buffers.
    // CHECK-LABEL: @independent(
    gpu.func @independent(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-NOT: rock.lds_barrier
      %a = "rock.alloc"() {offset = 0} : () -> memref<64xf32, #lds>
      %b = "rock.alloc"() {offset = 256} : () -> memref<64xf32, #lds>
      %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      %z = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      "rock.in_bounds_store"(%x, %b, %i) : (f32, memref<64xf32, #lds>, index) -> ()
      gpu.return
    }

    // Buffers that overlap count as one.
    // CHECK-LABEL: @shared_space(
    gpu.func @shared_space(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() {offset = 0} : () -> memref<64xf32, #lds>
      %b = "rock.alloc"() {offset = 128} : () -> memref<32xf32, #lds>
      // CHECK: rock.in_bounds_load
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: rock.in_bounds_store
      %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      "rock.in_bounds_store"(%x, %b, %i) : (f32, memref<32xf32, #lds>, index) -> ()
      gpu.return
    }

    // The next trip's write follows this trip's read.
    // CHECK-LABEL: @back_edge(
    gpu.func @back_edge(%x: f32, %n: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      // CHECK: scf.for
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: rock.in_bounds_store
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: rock.in_bounds_load
      // CHECK-NEXT: }
      scf.for %i = %c0 to %n step %c1 {
        "rock.in_bounds_store"(%x, %a, %i) : (f32, memref<64xf32, #lds>, index) -> ()
        %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      }
      gpu.return
    }

    // A barrier that only some threads reach would hang, so it goes ahead of the branch.
    // CHECK-LABEL: @divergent_branch(
    gpu.func @divergent_branch(%x: f32, %n: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      %some = arith.cmpi ult, %thread, %n : index
      // CHECK: rock.in_bounds_store
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: scf.if
      // CHECK-NEXT: rock.in_bounds_load
      "rock.in_bounds_store"(%x, %a, %thread) : (f32, memref<64xf32, #lds>, index) -> ()
      scf.if %some {
        %y = "rock.in_bounds_load"(%a, %n) : (memref<64xf32, #lds>, index) -> f32
      }
      gpu.return
    }

    // CHECK-LABEL: @already_there(
    gpu.func @already_there(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      // CHECK: rock.lds_barrier
      // CHECK-NOT: rock.lds_barrier
      "rock.in_bounds_store"(%x, %a, %i) : (f32, memref<64xf32, #lds>, index) -> ()
      "rock.lds_barrier"() : () -> ()
      %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      gpu.return
    }

    // The copy lands at its wait, so the barrier must follow that.
    // CHECK-LABEL: @asynchronous_copy(
    gpu.func @asynchronous_copy(%in: memref<64xf32>, %i: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.alloc"() : () -> memref<64xf32, #lds>
      // CHECK: rock.async_copy
      // CHECK-NEXT: rock.async_wait
      // CHECK-NEXT: rock.lds_barrier
      // CHECK-NEXT: rock.in_bounds_load
      "rock.async_copy"(%in, %i, %a, %i, %valid) {width = 1}
          : (memref<64xf32>, index, memref<64xf32, #lds>, index, i1) -> ()
      "rock.async_wait"() : () -> ()
      %y = "rock.in_bounds_load"(%a, %i) : (memref<64xf32, #lds>, index) -> f32
      gpu.return
    }
  }
}
