// What each stage leaves of one small kernel.
// RUN: rock-opt %s --lower-to=threadwise | FileCheck %s --check-prefix=THREADWISE
// RUN: rock-opt %s --lower-to=loops | FileCheck %s --check-prefix=LOOPS
// RUN: rock-opt %s --lower-to=target | FileCheck %s --check-prefix=TARGET
// RUN: rock-opt %s --lower-to=llvm | FileCheck %s --check-prefix=LLVM
// RUN: rock-opt %s --lower-to=asm | FileCheck %s --check-prefix=ASM

// THREADWISE: rock.stage = "threadwise"
// THREADWISE: rock.threadwise_write_all
// THREADWISE: rock.lds_barrier
// THREADWISE: rock.threadwise_read_into
// LOOPS: rock.stage = "loops"
// LOOPS: affine.for
// LOOPS: vector.store
// LOOPS: rock.lds_barrier
// TARGET: rock.stage = "target"
// TARGET-NOT: {{"rock\.|affine.for}}
// TARGET: gpu.barrier
// LLVM: rock.stage = "llvm"
// LLVM: llvm.func @transpose
// LLVM: nvvm.barrier
// ASM: .entry transpose
// ASM: st.shared
// ASM: bar.sync
// ASM: ld.shared

#lds = #gpu.address_space<workgroup>
#rows64x8 = [#rock.map<"(row: 64, column: 8) -> (offset: 512)", ["offset = Unmerge{64, 8}(row, column)"]>]
#columns64x8 = [#rock.map<"(row: 64, column: 8) -> (offset: 512)", ["offset = Unmerge{8, 64}(column, row)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    gpu.func @transpose(%in: memref<512xf32>, %out: memref<512xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
      %source = "rock.transform"(%in) {maps = #rows64x8} : (memref<512xf32>) -> memref<64x8xf32>
      %dest = "rock.transform"(%out) {maps = #columns64x8} : (memref<512xf32>) -> memref<64x8xf32>
      %tile_buffer = "rock.alloc"() : () -> memref<512xf32, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows64x8} : (memref<512xf32, #lds>) -> memref<64x8xf32, #lds>
      "rock.blockwise_load_tile"(%source, %tile) : (memref<64x8xf32>, memref<64x8xf32, #lds>) -> ()
      "rock.blockwise_store_tile"(%tile, %dest) : (memref<64x8xf32, #lds>, memref<64x8xf32>) -> ()
      gpu.return
    }
  }
}
