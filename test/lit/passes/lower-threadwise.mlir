// RUN: rock-opt %s --rock-lower-threadwise | FileCheck %s

#lds = #gpu.address_space<workgroup>
#reg = #gpu.address_space<private>
#rows64x8 = [#rock.map<"(row: 64, column: 8) -> (offset: 512)", ["offset = Unmerge{64, 8}(row, column)"]>]
#columns64x8 = [#rock.map<"(row: 64, column: 8) -> (offset: 512)", ["offset = Unmerge{8, 64}(column, row)"]>]
#rows4x2x1 = [#rock.map<"(k: 4, i: 2, pack: 1) -> (offset: 8)", ["offset = Unmerge{4, 2, 1}(k, i, pack)"]>]
#rows2x2 = [#rock.map<"(row: 2, column: 2) -> (offset: 4)", ["offset = Unmerge{2, 2}(row, column)"]>]
#columns8x16 = [#rock.map<"(row: 8, column: 16) -> (offset: 128)", ["offset = Unmerge{16, 8}(column, row)"]>]

module attributes {rock.arch = "sm_90a"} {
  gpu.module @kernels {
    // The maps and the alignment set the width.
    // CHECK-LABEL: @vector_widths(
    gpu.func @vector_widths(%aligned: memref<512xf32> {rock.argument = {array = "aligned", alignment = 16}},
                            %unaligned: memref<512xf32>, %registers: memref<8xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      %rows = "rock.transform"(%aligned) {maps = #rows64x8} : (memref<512xf32>) -> memref<64x8xf32>
      %columns = "rock.transform"(%aligned) {maps = #columns64x8} : (memref<512xf32>) -> memref<64x8xf32>
      %loose = "rock.transform"(%unaligned) {maps = #rows64x8} : (memref<512xf32>) -> memref<64x8xf32>
      // CHECK-NOT: "rock.transform"
      // CHECK: "rock.global_load"{{.*}} -> vector<4xf32>
      // CHECK-COUNT-strides: = array<i64: 1, 4>
      // CHECK: "rock.global_load"{{.*}} -> vector<1xf32>
      // CHECK: "rock.global_store"{{.*}} {method = "max"} : (vector<1xf32>
      "rock.threadwise_read_into"(%rows, %registers, %thread) : (memref<64x8xf32>, memref<8xf32, #reg>, index) -> ()
      "rock.threadwise_read_into"(%columns, %registers, %thread) : (memref<64x8xf32>, memref<8xf32, #reg>, index) -> ()
      "rock.threadwise_write_all"(%registers, %loose, %thread) {method = "max"}
          : (memref<8xf32, #reg>, memref<64x8xf32>, index) -> ()
      gpu.return
    }

    // CHECK-LABEL: @asynchronous(
    gpu.func @asynchronous(%in: memref<512xf32> {rock.argument = {array = "in", alignment = 16}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %thread = gpu.thread_id x
      %rows = "rock.transform"(%in) {maps = #rows64x8} : (memref<512xf32>) -> memref<64x8xf32>
      %tile_buffer = "rock.alloc"() : () -> memref<512xf32, #lds>
      %tile = "rock.transform"(%tile_buffer) {maps = #rows64x8} : (memref<512xf32, #lds>) -> memref<64x8xf32, #lds>
      // CHECK: "rock.async_copy"{{.*}} {width = 4 : i64}
      "rock.threadwise_copy_async"(%rows, %tile, %thread) {width = 4}
          : (memref<64x8xf32>, memref<64x8xf32, #lds>, index) -> ()
      gpu.return
    }

    // CHECK-LABEL: @fills(
    gpu.func @fills(%pair: vector<2xf32>, %registers: memref<4xf32, #reg>, %shared: memref<4xf32, #lds>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: vector.shuffle {{.*}} [0, 1, 0, 1]
      // CHECK: scf.for %[[OFFSET:\w+]] = %c0{{.*}} to %c4{{.*}} step %c2
      // CHECK-NEXT: "rock.in_bounds_store"(%arg0, %arg2, %[[OFFSET]])
      "rock.fill"(%registers, %pair) : (memref<4xf32, #reg>, vector<2xf32>) -> ()
      "rock.fill"(%shared, %pair) : (memref<4xf32, #lds>, vector<2xf32>) -> ()
      gpu.return
    }

    // CHECK-LABEL: @gemm(
    gpu.func @gemm(%slices: memref<8xf32, #reg>, %sums: memref<4xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %a = "rock.transform"(%slices) {maps = #rows4x2x1} : (memref<8xf32, #reg>) -> memref<4x2x1xf32, #reg>
      %c = "rock.transform"(%sums) {maps = #rows2x2} : (memref<4xf32, #reg>) -> memref<2x2xf32, #reg>
      // CHECK: affine.for %{{.*}} = 0 to 4
      // CHECK: affine.for %{{.*}} = 0 to 2
      // CHECK-COUNT-fma: {{.*}} : vector<2xf32>
      "rock.threadwise_gemm"(%a, %a, %c)
          : (memref<4x2x1xf32, #reg>, memref<4x2x1xf32, #reg>, memref<2x2xf32, #reg>) -> ()
      gpu.return
    }

    // B's view becomes a descriptor.
    // CHECK-LABEL: @wgmma(
    gpu.func @wgmma(%a: memref<8xf16, #reg>, %c: memref<4xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %b_buffer = "rock.alloc"() : () -> memref<128xf16, #lds>
      %b = "rock.transform"(%b_buffer) {maps = #columns8x16} : (memref<128xf16, #lds>) -> memref<8x16xf16, #lds>
      // CHECK: %[[B:.*]] = "rock.matrix_descriptor"{{.*}} {leading = 128 : i64, {{.*}} swizzle = 0 : i64}
      // CHECK: "rock.mma"(%{{.*}}, %[[B]], %{{.*}}) {b_mn_major,
      "rock.threadwise_gemm_accel"(%a, %b, %c)
          {instruction = "wgmma_64x8x16_f16", operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}
          : (memref<8xf16, #reg>, memref<8x16xf16, #lds>, memref<4xf32, #reg>) -> ()
      gpu.return
    }
  }
}
