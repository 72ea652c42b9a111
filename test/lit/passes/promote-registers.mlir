// RUN: rock-opt %s --rock-promote-registers | FileCheck %s

#reg = #gpu.address_space<private>

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @carried_by_a_loop(
    gpu.func @carried_by_a_loop(%x: vector<4xf32>, %n: index, %out: memref<4xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK-NOT: rock.alloc
      // CHECK: %[[SUM:.*]] = scf.for {{.*}} iter_args(%[[OLD:.*]] = %arg0)
      // CHECK-NEXT: %[[NEW:.*]] = arith.addf %[[OLD]], %arg0
      // CHECK-NEXT: scf.yield %[[NEW]]
      // CHECK: vector.store %[[SUM]], %arg2
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %sum = "rock.alloc"() : () -> memref<4xf32, #reg>
      vector.store %x, %sum[%c0] : memref<4xf32, #reg>, vector<4xf32>
      scf.for %i = %c0 to %n step %c1 {
        %old = vector.load %sum[%c0] : memref<4xf32, #reg>, vector<4xf32>
        %new = arith.addf %old, %x : vector<4xf32>
        vector.store %new, %sum[%c0] : memref<4xf32, #reg>, vector<4xf32>
      }
      %total = vector.load %sum[%c0] : memref<4xf32, #reg>, vector<4xf32>
      vector.store %total, %out[%c0] : memref<4xf32>, vector<4xf32>
      gpu.return
    }

    // CHECK-LABEL: @yielded_by_a_branch(
    gpu.func @yielded_by_a_branch(%x: vector<4xf32>, %y: vector<4xf32>, %flag: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: scf.if %arg2 -> (vector<4xf32>)
      // CHECK-NEXT: scf.yield %arg1
      // CHECK-NEXT: else
      // CHECK-NEXT: scf.yield %arg0
      %c0 = arith.constant 0 : index
      %held = "rock.alloc"() : () -> memref<4xf32, #reg>
      vector.store %x, %held[%c0] : memref<4xf32, #reg>, vector<4xf32>
      scf.if %flag {
        vector.store %y, %held[%c0] : memref<4xf32, #reg>, vector<4xf32>
      }
      gpu.return
    }

    // What nothing has written yet is poison.
    // CHECK-LABEL: @half_written(
    gpu.func @half_written(%x: vector<2xf32>, %y: vector<4xf32>, %flag: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: scf.if %arg2 -> (vector<4xf32>)
      // CHECK: else
      // CHECK: ub.poison
      %c0 = arith.constant 0 : index
      %held = "rock.alloc"() : () -> memref<4xf32, #reg>
      vector.store %x, %held[%c0] : memref<4xf32, #reg>, vector<2xf32>
      scf.if %flag {
        vector.store %y, %held[%c0] : memref<4xf32, #reg>, vector<4xf32>
      }
      gpu.return
    }

    // CHECK-LABEL: @indexed_at_run_time(
    gpu.func @indexed_at_run_time(%x: vector<1xf32>, %i: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[MEMORY:.*]] = memref.alloca
      // CHECK: vector.store %arg0, %[[MEMORY]][%arg1]
      %held = "rock.alloc"() : () -> memref<4xf32, #reg>
      vector.store %x, %held[%i] : memref<4xf32, #reg>, vector<1xf32>
      gpu.return
    }
  }
}
