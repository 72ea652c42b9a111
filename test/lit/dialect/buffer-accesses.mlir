// RUN: rock-opt %s | rock-opt | FileCheck %s
// RUN: rock-opt %s --rock-lower-to-target | FileCheck %s --check-prefix=TARGET

#lds = #gpu.address_space<workgroup>

module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    gpu.func @copies(%array: memref<?xf32, #gpu.address_space<global>>
                         {rock.argument = {array = "x", alignment = 16, max_bytes = 2147483648}},
                     %offset: index, %shift: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[VALUE:.*]] = "rock.buffer_load"
      // TARGET: rocdl.make.buffer.rsrc
      // TARGET: arith.select
      // TARGET: rocdl.raw.ptr.buffer.load {{.*}} : vector<4xi32>
      %value = "rock.buffer_load"(%array, %offset, %shift, %valid)
          : (memref<?xf32, #gpu.address_space<global>>, index, index, i1) -> vector<4xf32>
      // CHECK: "rock.set_priority"() {level = 1 : i64}
      // TARGET: rocdl.s.setprio 1
      "rock.set_priority"() {level = 1} : () -> ()
      // CHECK: "rock.buffer_store"(%[[VALUE]], {{.*}} {cache = "stream"}
      // TARGET: rocdl.raw.ptr.buffer.store {{.*}} : vector<4xi32>
      "rock.buffer_store"(%value, %array, %offset, %shift, %valid) {cache = "stream"}
          : (vector<4xf32>, memref<?xf32, #gpu.address_space<global>>, index, index, i1) -> ()
      %buffer = "rock.alloc"() {offset = 0} : () -> memref<256xf32, #lds>
      // CHECK: "rock.async_copy"
      // TARGET: rocdl.raw.ptr.buffer.load.lds
      // TARGET-NOT: scf.if
      "rock.async_copy"(%array, %offset, %buffer, %offset, %valid, %shift) {width = 4}
          : (memref<?xf32, #gpu.address_space<global>>, index, memref<256xf32, #lds>, index, i1, index) -> ()
      gpu.return
    }
  }
}
