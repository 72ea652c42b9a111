// RUN: rock-opt %s --rock-remove-dead-ops | FileCheck %s

#lds = #gpu.address_space<workgroup>
#rows8x8 = [#rock.map<"(row: 8, column: 8) -> (offset: 64)", ["offset = Unmerge{8, 8}(row, column)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // A view, its buffer and the arithmetic go. A fill has an effect, so it stays.
    // CHECK-LABEL: @unused_views(
    gpu.func @unused_views(%x: f32, %i: index) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-NOT: {{arith|rock.transform|f16}}
      // CHECK: rock.alloc
      // CHECK-NEXT: rock.fill
      // CHECK-NEXT: gpu.return
      %twice = arith.addi %i, %i : index
      %dead_buffer = "rock.alloc"() : () -> memref<64xf16, #lds>
      %dead = "rock.transform"(%dead_buffer) {maps = #rows8x8} : (memref<64xf16, #lds>) -> memref<8x8xf16, #lds>
      %kept = "rock.alloc"() : () -> memref<4xf32, #lds>
      "rock.fill"(%kept, %x) : (memref<4xf32, #lds>, f32) -> ()
      gpu.return
    }
  }
}
