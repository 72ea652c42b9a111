// RUN: rock-opt %s --split-input-file --rock-lower-to-llvm | FileCheck %s

module attributes {rock.arch = "gfx942", rock.stage = "target"} {
  gpu.module @kernels {
    // CHECK-LABEL: @amd(
    gpu.func @amd(%out: memref<64xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
      // CHECK-SAME: rocdl.kernel
      // CHECK: rocdl.workitem.id.x
      // CHECK: llvm.store
      %thread = gpu.thread_id x
      %x = arith.constant 1.0 : f32
      memref.store %x, %out[%thread] : memref<64xf32>
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80", rock.stage = "target"} {
  gpu.module @kernels {
    // CHECK-LABEL: @nvidia(
    gpu.func @nvidia(%out: memref<64xf32>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>, known_grid_size = array<i32: 1, 1, 1>} {
      // CHECK-SAME: nvvm.kernel
      // The target stage takes a buffer's address by a cast. This memref names no space, so its pointer is a generic one.
      // CHECK: llvm.addrspacecast %arg0 : !llvm.ptr to !llvm.ptr<1>
      %address = builtin.unrealized_conversion_cast %out : memref<64xf32> to !llvm.ptr<1>
      %word = llvm.load volatile %address : !llvm.ptr<1> -> i32
      // CHECK: nvvm.read.ptx.sreg.tid.x
      // CHECK: llvm.store
      %thread = gpu.thread_id x
      %x = arith.constant 1.0 : f32
      memref.store %x, %out[%thread] : memref<64xf32>
      gpu.return
    }
  }
}
