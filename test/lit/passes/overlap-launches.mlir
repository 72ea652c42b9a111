// RUN: rock-opt %s --split-input-file --rock-overlap-launches --rock-overlap-launches | FileCheck %s

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // The wait comes before the first access, and a second run of the pass adds no other.
    // CHECK-LABEL: @plain(
    gpu.func @plain(%x: memref<64xf32>) kernel attributes {known_block_size = array<i32: 64, 1, 1>, rock.overlaps} {
      // CHECK-NEXT: "rock.await_launch"
      // CHECK-NOT: rock.await_launch
      // CHECK: memref.load
      %thread = gpu.thread_id x
      %value = memref.load %x[%thread] : memref<64xf32>
      gpu.return
    }

    // Tensor maps and barriers are made ready first, and the roles start after the wait.
    // CHECK-LABEL: @with_roles(
    gpu.func @with_roles(%map: !llvm.ptr {rock.argument = {tensor_map = {
                             array = "x", box = array<i64: 64>, dtype = "f16", sizes = ["64"], strides = [],
                             swizzle_bytes = 0}}}, %is_consumer: i1)
        kernel attributes {known_block_size = array<i32: 256, 1, 1>, rock.overlaps} {
      // CHECK: "rock.tma_prefetch"(%arg0)
      // CHECK: rock.lds_barrier
      // CHECK-NEXT: "rock.await_launch"
      // CHECK-NEXT: scf.if
      "rock.lds_barrier"() : () -> ()
      scf.if %is_consumer {
      } {rock.roles}
      gpu.return
    }

    // CHECK-LABEL: @unmarked(
    // CHECK-NOT: rock.await_launch
    gpu.func @unmarked() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      gpu.return
    }
  }
}

// -----

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @before_hopper(
    // CHECK-NOT: rock.await_launch
    gpu.func @before_hopper() kernel attributes {known_block_size = array<i32: 64, 1, 1>, rock.overlaps} {
      gpu.return
    }
  }
}
