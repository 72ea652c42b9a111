// Each op parses, verifies and prints, and what is printed parses again.
// RUN: rock-opt %s | rock-opt | FileCheck %s

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#rows64x4 = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]
#columns64x4 = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{4, 64}(column, row)"]>]
#rows2x2x1 = [#rock.map<"(k: 2, i: 2, pack: 1) -> (offset: 4)", ["offset = Unmerge{2, 2, 1}(k, i, pack)"]>]
#rows2x2 = [#rock.map<"(row: 2, column: 2) -> (offset: 4)", ["offset = Unmerge{2, 2}(row, column)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    // CHECK-LABEL: @copies(
    gpu.func @copies(%in: memref<256xf32>, %x: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      %c0 = arith.constant 0 : index
      // CHECK: "rock.transform"(%arg0) {maps = [#rock.map<"(row: 64, column: 4) -> (offset: 256)", ["offset = Unmerge{64, 4}(row, column)"]>]}
      %global = "rock.transform"(%in) {maps = #rows64x4} : (memref<256xf32>) -> memref<64x4xf32>
      %shared_buffer = "rock.alloc"() : () -> memref<256xf32, #lds>
      %shared = "rock.transform"(%shared_buffer) {maps = #columns64x4}
          : (memref<256xf32, #lds>) -> memref<64x4xf32, #lds>
      // CHECK: "rock.alloc"
      %registers = "rock.alloc"() : () -> memref<4xf32, #reg>
      // CHECK: "rock.threadwise_copy_async"{{.*}} {width = 1 : i64}
      "rock.threadwise_copy_async"(%global, %shared, %thread) {width = 1}
          : (memref<64x4xf32>, memref<64x4xf32, #lds>, index) -> ()
      // CHECK: "rock.async_wait"
      "rock.async_wait"() : () -> ()
      // CHECK: "rock.threadwise_read_into"
      "rock.threadwise_read_into"(%shared, %registers, %thread)
          : (memref<64x4xf32, #lds>, memref<4xf32, #reg>, index) -> ()
      // CHECK: "rock.threadwise_write_all"{{.*}} {cache = "stream"}
      "rock.threadwise_write_all"(%registers, %global, %thread) {cache = "stream"}
          : (memref<4xf32, #reg>, memref<64x4xf32>, index) -> ()
      // CHECK: "rock.transforming_for"
      "rock.transforming_for"(%thread, %c0) ({
      ^bb0(%offset: index, %valid: i1):
        // CHECK: "rock.global_load"
        %loaded = "rock.global_load"(%in, %offset, %valid) : (memref<256xf32>, index, i1) -> vector<2xf32>
        // CHECK: "rock.in_bounds_store"
        "rock.in_bounds_store"(%loaded, %registers, %c0) : (vector<2xf32>, memref<4xf32, #reg>, index) -> ()
        // CHECK: "rock.in_bounds_load"
        %first = "rock.in_bounds_load"(%registers, %c0) : (memref<4xf32, #reg>, index) -> f32
        // CHECK: "rock.global_store"{{.*}} {method = "max"}
        "rock.global_store"(%first, %in, %offset, %valid) {method = "max"} : (f32, memref<256xf32>, index, i1) -> ()
        gpu.yield
      })
          {bounds = array<i64: 1, 4>, rolled, stacks = [#rows64x4], strides = array<i64: 1, 2>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }

    // CHECK-LABEL: @gemms(
    gpu.func @gemms(%x: f16, %zero: f32) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: "rock.alloc"
      %fragment = "rock.alloc"() : () -> memref<4xf16, #reg>
      // CHECK: "rock.alloc"
      %sums = "rock.alloc"() : () -> memref<4xf32, #reg>
      // CHECK: "rock.fill"
      "rock.fill"(%fragment, %x) : (memref<4xf16, #reg>, f16) -> ()
      // CHECK: "rock.fill"
      "rock.fill"(%sums, %zero) : (memref<4xf32, #reg>, f32) -> ()
      // CHECK: "rock.threadwise_gemm_accel"{{.*}} {instruction = "mfma_16x16x16_f16"
      "rock.threadwise_gemm_accel"(%fragment, %fragment, %sums)
          {instruction = "mfma_16x16x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<4xf16, #reg>, memref<4xf16, #reg>, memref<4xf32, #reg>) -> ()
      %a = "rock.transform"(%sums) {maps = #rows2x2x1} : (memref<4xf32, #reg>) -> memref<2x2x1xf32, #reg>
      %c = "rock.transform"(%sums) {maps = #rows2x2} : (memref<4xf32, #reg>) -> memref<2x2xf32, #reg>
      // CHECK: "rock.threadwise_gemm"
      "rock.threadwise_gemm"(%a, %a, %c)
          : (memref<2x2x1xf32, #reg>, memref<2x2x1xf32, #reg>, memref<2x2xf32, #reg>) -> ()
      gpu.return
    }
  }
}
