// RUN: rock-opt %s --rock-lower-tile-copies | FileCheck %s
// RUN: rock-opt %s --lower-to=target | FileCheck %s --check-prefix=TARGET
// RUN: rock-opt %s --lower-to=llvm | FileCheck %s --check-prefix=LLVM

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]
#slabs = [#rock.map<"(slab: 3, row: 64, column: 4) -> (offset: 768)", ["offset = Unmerge{3, 64, 4}(slab, row, column)"]>]
#row_each = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                       ["row, column = PassThrough(thread, register)"]>]

// TARGET: "rock.check_index"
// LLVM: llvm.func @indexed(
// LLVM-NOT: rock.check_index
module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @indexed(
    gpu.func @indexed(%array: memref<768xf32> {rock.argument = {array = "array", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
      %view = "rock.transform"(%array) {maps = #slabs} : (memref<768xf32>) -> memref<3x64x4xf32>
      %tile_registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      %tile = "rock.distribute"(%tile_registers) {maps = #row_each} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      %index_registers = "rock.alloc"() : () -> memref<4xi32, #reg>
      %indices = "rock.distribute"(%index_registers) {maps = #row_each}
          : (memref<4xi32, #reg>) -> memref<64x4xi32, #reg>
      "rock.blockwise_iota"(%indices) {axis = 0} : (memref<64x4xi32, #reg>) -> ()
      // A run of registers with one index is one vector.
      // CHECK: "rock.check_index"
      // CHECK: "rock.global_load"{{.*}} {padding = -1.0{{.*}} -> vector<4xf32>
      "rock.blockwise_gather"(%view, %indices, %tile) {run = 4, padding = -1.0, strict}
          : (memref<3x64x4xf32>, memref<64x4xi32, #reg>, memref<64x4xf32, #reg>) -> ()
      // CHECK: affine.for %{{.*}} = 0 to 4
      // CHECK-NOT: "rock.check_index"
      // CHECK: "rock.global_store"{{.*}} {method = "add"} : (vector<1xf32>
      "rock.blockwise_scatter"(%tile, %indices, %view) {method = "add"}
          : (memref<64x4xf32, #reg>, memref<64x4xi32, #reg>, memref<3x64x4xf32>) -> ()
      // An old value that nothing reads is not fetched, and then the update orders nothing.
      // CHECK: "rock.atomic"({{.*}}) {method = "max"} : (f32
      // The bits of floats are compared as integers, in reverse if they are negative.
      // TARGET: llvm.atomicrmw max {{.*}} syncscope("device") monotonic
      // TARGET: llvm.atomicrmw umin {{.*}} syncscope("device") monotonic
      "rock.blockwise_atomic"(%tile, %view, %indices) {method = "max", operandSegmentSizes = array<i32: 1, 1, 0, 1, 0>}
          : (memref<64x4xf32, #reg>, memref<3x64x4xf32>, memref<64x4xi32, #reg>) -> ()
      // CHECK: "rock.atomic"({{.*}}) {method = "compare_and_swap", ordered}
      // TARGET: llvm.cmpxchg {{.*}} acq_rel acquire
      "rock.blockwise_atomic"(%tile, %view, %tile, %indices, %tile)
          {method = "compare_and_swap", operandSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
          : (memref<64x4xf32, #reg>, memref<3x64x4xf32>, memref<64x4xf32, #reg>, memref<64x4xi32, #reg>,
             memref<64x4xf32, #reg>) -> ()
      // CHECK: "rock.async_copy"({{.*}}) {width = 4 : i64}
      %buffer = "rock.alloc"() : () -> memref<256xf32, #lds>
      %shared = "rock.transform"(%buffer) {maps = #rows} : (memref<256xf32, #lds>) -> memref<64x4xf32, #lds>
      "rock.blockwise_gather"(%view, %indices, %shared) {run = 4, async = true}
          : (memref<3x64x4xf32>, memref<64x4xi32, #reg>, memref<64x4xf32, #lds>) -> ()
      gpu.return
    }
  }
}
