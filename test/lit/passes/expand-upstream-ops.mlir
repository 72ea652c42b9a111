// RUN: rock-opt %s --rock-expand-upstream-ops | FileCheck %s

gpu.module @kernels {
  // CHECK-LABEL: @shorthands(
  // CHECK-SAME: %[[A:.*]]: memref<8x8xf32>
  gpu.func @shorthands(%a: memref<8x8xf32>) kernel attributes {known_block_size = array<i32: 4, 1, 1>} {
    // CHECK: gpu.block_id x
    // CHECK: gpu.thread_id x
    // CHECK: %[[ID:.*]] = arith.addi
    %id = gpu.global_id x
    // CHECK: %[[TWICE:.*]] = arith.addi %[[ID]], %[[ID]]
    %twice = index.add %id, %id
    // CHECK-NOT: memref.subview
    %row = memref.subview %a[%twice, 0] [1, 8] [1, 1] : memref<8x8xf32> to memref<8xf32, strided<[1], offset: ?>>
    // CHECK: memref.store %{{.*}}, %[[A]][%[[TWICE]], %[[ID]]]
    %zero = arith.constant 0.0 : f32
    memref.store %zero, %row[%id] : memref<8xf32, strided<[1], offset: ?>>
    // CHECK: vector.store
    %zeros = arith.constant dense<0.0> : vector<2xf32>
    vector.transfer_write %zeros, %a[%id, %id] {in_bounds = [true]} : vector<2xf32>, memref<8x8xf32>
    gpu.return
  }
}
