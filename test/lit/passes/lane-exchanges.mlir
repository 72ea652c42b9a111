// RUN: rock-opt %s --split-input-file --rock-blockwise-gemm-to-threadwise | FileCheck %s

#reg = #gpu.address_space<private>
#columns = [#rock.map<"(thread: 64, register: 1) -> (row: 1, column: 64)",
                      ["column, row = PassThrough(thread, register)"]>]

// The total of a wave gathers in its last lane.
module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @on_gfx942(
    gpu.func @on_gfx942() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %tile = "rock.distribute"(%registers) {maps = #columns} : (memref<1xf32, #reg>) -> memref<1x64xf32, #reg>
      // CHECK: amdgpu.dpp {{.*}} quad_perm([1 : i32, 0 : i32, 3 : i32, 2 : i32])
      // CHECK: amdgpu.dpp {{.*}} quad_perm([2 : i32, 3 : i32, 0 : i32, 1 : i32])
      // CHECK: amdgpu.dpp {{.*}} row_half_mirror
      // CHECK: amdgpu.dpp {{.*}} row_ror(8 : i32)
      // CHECK: amdgpu.dpp {{.*}} row_bcast_15
      // CHECK: amdgpu.dpp {{.*}} row_bcast_31
      // CHECK: %[[LAST:.*]] = arith.constant 63 : i32
      // CHECK: rocdl.readlane %{{.*}}, %[[LAST]]
      // CHECK-NOT: {{gpu.shuffle|amdgpu.dpp}}
      // CHECK: gpu.return
      "rock.blockwise_broadcast_reduce"(%tile, %tile) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<1x64xf32, #reg>, memref<1x64xf32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#columns = [#rock.map<"(thread: 64, register: 1) -> (row: 1, column: 64)",
                      ["column, row = PassThrough(thread, register)"]>]

// A swap gives each lane both operands of the next addition.
module attributes {rock.arch = "gfx950"} {
  gpu.module @kernels {
    // CHECK-LABEL: @on_gfx950(
    gpu.func @on_gfx950() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %tile = "rock.distribute"(%registers) {maps = #columns} : (memref<1xf32, #reg>) -> memref<1x64xf32, #reg>
      // CHECK-COUNT-4: amdgpu.dpp
      // CHECK: rocdl.permlane16.swap %[[ROW:.*]], %[[ROW]],
      // CHECK: rocdl.permlane32.swap %[[HALF:.*]], %[[HALF]],
      // CHECK-NOT: {{gpu.shuffle|amdgpu.dpp}}
      // CHECK: gpu.return
      "rock.blockwise_broadcast_reduce"(%tile, %tile) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<1x64xf32, #reg>, memref<1x64xf32, #reg>) -> ()
      gpu.return
    }
  }
}

// -----

#reg = #gpu.address_space<private>
#columns = [#rock.map<"(thread: 32, register: 1) -> (row: 1, column: 32)",
                      ["column, row = PassThrough(thread, register)"]>]

// RDNA has no row_bcast.
module attributes {rock.arch = "gfx1100"} {
  gpu.module @kernels {
    // CHECK-LABEL: @on_gfx1100(
    gpu.func @on_gfx1100() kernel attributes {known_block_size = array<i32: 32, 1, 1>} {
      %registers = "rock.alloc"() : () -> memref<1xf32, #reg>
      %tile = "rock.distribute"(%registers) {maps = #columns} : (memref<1xf32, #reg>) -> memref<1x32xf32, #reg>
      // CHECK-COUNT-4: amdgpu.dpp
      // CHECK: rocdl.permlanex16
      // CHECK-NOT: {{gpu.shuffle|amdgpu.dpp}}
      // CHECK: gpu.return
      "rock.blockwise_broadcast_reduce"(%tile, %tile) ({})
          {axis = 1, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 0, 0>}
          : (memref<1x32xf32, #reg>, memref<1x32xf32, #reg>) -> ()
      gpu.return
    }
  }
}
