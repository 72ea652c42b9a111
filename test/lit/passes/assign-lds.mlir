// RUN: rock-opt %s --rock-assign-lds | FileCheck %s

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @disjoint_lifetimes(
    gpu.func @disjoint_lifetimes(%x: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-SAME: rock.shared_bytes = 1024
      // CHECK-COUNT-2: {offset = 0 : i64}
      %a = "rock.alloc"() : () -> memref<256xf32, #lds>
      %b = "rock.alloc"() : () -> memref<256xf32, #lds>
      "rock.blockwise_fill"(%a, %x) : (memref<256xf32, #lds>, f32) -> ()
      "rock.blockwise_fill"(%b, %x) : (memref<256xf32, #lds>, f32) -> ()
      gpu.return
    }

    // CHECK-LABEL: @overlapping_lifetimes(
    gpu.func @overlapping_lifetimes(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-SAME: rock.shared_bytes = 2048
      // CHECK: {offset = 0 : i64}
      // CHECK: {offset = 1024 : i64}
      %a = "rock.alloc"() : () -> memref<256xf32, #lds>
      %b = "rock.alloc"() : () -> memref<256xf32, #lds>
      "rock.blockwise_fill"(%a, %x) : (memref<256xf32, #lds>, f32) -> ()
      "rock.blockwise_fill"(%b, %x) : (memref<256xf32, #lds>, f32) -> ()
      %y = "rock.in_bounds_load"(%a, %i) : (memref<256xf32, #lds>, index) -> f32
      gpu.return
    }

    // The next trip reads %a again, after %b is written.
    // CHECK-LABEL: @live_through_a_loop(
    gpu.func @live_through_a_loop(%x: f32, %n: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-SAME: rock.shared_bytes = 2048
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %a = "rock.alloc"() : () -> memref<256xf32, #lds>
      "rock.blockwise_fill"(%a, %x) : (memref<256xf32, #lds>, f32) -> ()
      scf.for %i = %c0 to %n step %c1 {
        %y = "rock.in_bounds_load"(%a, %i) : (memref<256xf32, #lds>, index) -> f32
        %b = "rock.alloc"() : () -> memref<256xf32, #lds>
        "rock.blockwise_fill"(%b, %y) : (memref<256xf32, #lds>, f32) -> ()
      }
      gpu.return
    }

    // Such a buffer never shares, and one that has an offset keeps it.
    // CHECK-LABEL: @synchronized(
    gpu.func @synchronized(%x: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-SAME: rock.shared_bytes = 2048
      // CHECK: {offset = 1024 : i64, synchronized}
      // CHECK: {offset = 0 : i64}
      %a = "rock.alloc"() {synchronized} : () -> memref<256xf32, #lds>
      %b = "rock.alloc"() {offset = 0} : () -> memref<256xf32, #lds>
      "rock.blockwise_fill"(%a, %x) : (memref<256xf32, #lds>, f32) -> ()
      "rock.blockwise_fill"(%b, %x) : (memref<256xf32, #lds>, f32) -> ()
      gpu.return
    }
  }
}
