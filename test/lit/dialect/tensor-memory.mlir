// Each op parses, verifies and prints, and what is printed parses again.
// RUN: rock-opt %s | rock-opt | FileCheck %s
// RUN: rock-opt %s --rock-lower-threadwise --rock-assign-lds --rock-lower-to-target | FileCheck %s --check-prefix=NVVM

#lds = #gpu.address_space<workgroup>
// Atoms of 8 lines of 16 bytes, without a swizzle.
#atoms = [#rock.map<"(row: 64, k: 16) -> (atom: 8, line: 8, chunk: 2, e: 8)",
                    ["atom, line = Merge{8, 8}(row)", "chunk, e = Merge{2, 8}(k)"]>,
          #rock.map<"(atom: 8, line: 8, chunk: 2, e: 8) -> (offset: 1024)",
                    ["offset = Unmerge{8, 2, 8, 8}(atom, chunk, line, e)"]>]
!tile = memref<64x16xf16, #lds>
#piece = [#rock.map<"(row: 128, scale: 4) -> (quarter: 4, line: 32, s: 4)",
                    ["quarter, line = Merge{4, 32}(row)", "s = PassThrough(scale)"]>,
          #rock.map<"(quarter: 4, line: 32, s: 4) -> (offset: 512)", ["offset = Unmerge{32, 4, 4}(line, quarter, s)"]>]
!piece = memref<128x4xf8E8M0FNU, #lds>

module attributes {rock.arch = "sm_100a"} {
  gpu.module @kernels {
    // CHECK-LABEL: @tensor_memory(
    gpu.func @tensor_memory(%i: index, %adds: i1, %descriptor: i64)
        kernel attributes {known_block_size = array<i32: 128, 1, 1>} {
      %word = "rock.alloc"() {synchronized} : () -> memref<1xi32, #lds>
      %barriers = "rock.alloc"() {synchronized} : () -> memref<2xi64, #lds>
      %buffer = "rock.alloc"() {synchronized} : () -> memref<1024xf16, #lds>
      %tile = "rock.transform"(%buffer) {maps = #atoms} : (memref<1024xf16, #lds>) -> !tile
      %scales = "rock.alloc"() {synchronized} : () -> memref<512xf8E8M0FNU, #lds>
      %piece = "rock.transform"(%scales) {maps = #piece} : (memref<512xf8E8M0FNU, #lds>) -> !piece
      // CHECK: "rock.tmem_alloc"{{.*}} {columns = 64 : i64}
      // NVVM: nvvm.tcgen05.alloc
      // NVVM-NEXT: nvvm.tcgen05.relinquish_alloc_permit
      "rock.tmem_alloc"(%word) {columns = 64} : (memref<1xi32, #lds>) -> ()
      // CHECK: "rock.tmem_gemm"{{.*}} {instruction = "tcgen05_64x64x16_f16"}
      // The instruction descriptor is 0x04100010.
      // NVVM: arith.constant 68157456 : i32
      // NVVM-NEXT: nvvm.tcgen05.mma {{.*}}<f16>
      "rock.tmem_gemm"(%tile, %tile, %i, %adds) {instruction = "tcgen05_64x64x16_f16"} : (!tile, !tile, index, i1) -> ()
      // CHECK: "rock.tmem_mma"{{.*}} {b_mn_major, instruction = "tcgen05_128x256x16_bf16"}
      // Here it is 0x08410490.
      // NVVM: arith.constant 138478736 : i32
      // NVVM-NEXT: nvvm.tcgen05.mma
      "rock.tmem_mma"(%descriptor, %descriptor, %i, %adds) {b_mn_major, instruction = "tcgen05_128x256x16_bf16"}
          : (i64, i64, index, i1) -> ()
      // CHECK: "rock.tmem_copy_scales"
      // NVVM: nvvm.tcgen05.cp {{.*}}<warpx4>{{.*}}<shape_32x128b>
      "rock.tmem_copy_scales"(%piece, %i) : (!piece, index) -> ()
      // CHECK: "rock.tmem_copy"
      // NVVM: nvvm.tcgen05.cp
      "rock.tmem_copy"(%descriptor, %i) : (i64, index) -> ()
      // With scales from byte 2 on, it is 0x48c004a0.
      // NVVM: arith.constant 1220543648 : i32
      // NVVM: nvvm.tcgen05.mma.block_scale {{.*}}<mxf4>
      "rock.tmem_mma"(%descriptor, %descriptor, %i, %adds, %i, %i)
          {instruction = "scaled_tcgen05_128x256x64_e2m1", scale_byte = 2} : (i64, i64, index, i1, index, index) -> ()
      // CHECK: "rock.tmem_commit"
      // NVVM: nvvm.tcgen05.commit
      "rock.tmem_commit"(%barriers, %i) : (memref<2xi64, #lds>, index) -> ()
      // CHECK: "rock.tmem_fence"() {kind = "after"}
      // NVVM: nvvm.tcgen05.fence <after>
      "rock.tmem_fence"() {kind = "after"} : () -> ()
      // CHECK: "rock.tmem_load"{{.*}} -> vector<32xf32>
      // NVVM: nvvm.tcgen05.ld {{.*}}<shape_16x256b>} : vector<32xi32>
      %loaded = "rock.tmem_load"(%i) : (index) -> vector<32xf32>
      // CHECK: "rock.tmem_wait"
      // NVVM: nvvm.tcgen05.wait <load>
      "rock.tmem_wait"() : () -> ()
      // CHECK: "rock.tmem_free"{{.*}} {columns = 64 : i64}
      // NVVM: nvvm.tcgen05.dealloc
      "rock.tmem_free"(%i) {columns = 64} : (index) -> ()
      gpu.return
    }
  }
}
