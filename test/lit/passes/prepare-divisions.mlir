// RUN: rock-opt %s --rock-prepare-divisions | FileCheck %s

module attributes {rock.arch = "gfx942", rock.index_bits = 32, rock.signature = []} {
  gpu.module @kernels {
    // CHECK-LABEL: @by_a_size(
    gpu.func @by_a_size(%n: index {rock.argument = {min = 1, value = "n"}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-SAME: value = "reciprocal(n)"
      // CHECK-SAME: value = "reciprocal_shift(n)"
      %block = gpu.block_id x
      // CHECK: arith.mului_extended
      // CHECK-NOT: arith.divui
      %row = arith.divui %block, %n : index
      // The host does not know the thread id.
      %thread = gpu.thread_id x
      // CHECK: arith.remui %block_id_x, %thread_id_x
      %other = arith.remui %block, %thread : index
      gpu.return
    }
  }
}
