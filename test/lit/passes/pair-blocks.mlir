// RUN: rockwise gen gemm -t f16 -m 4096 -n 4096 -k 4096 --arch sm_100a | rock-opt --rock-pair-blocks > %t
// RUN: FileCheck %s < %t
// RUN: rock-opt %t --rock-specialize-warps | FileCheck %s --check-prefix=ROLES

// The block loads its 128 rows of a, and 128 of the 256 columns of b.
// CHECK: rock.blockwise_load_tile{{.*}} memref<128x64xf16, #gpu.address_space<workgroup>>)
// CHECK: rock.blockwise_load_tile{{.*}} memref<64x128xf16, #gpu.address_space<workgroup>>)
// CHECK: rock.blockwise_gemm_accel{{.*}}instruction = "tcgen05_128x256x16_f16"{{.*}} paired

// ROLES: "rock.tmem_alloc"{{.*}} paired}
// ROLES: "rock.lds_barrier"() {scope = "cluster"}
// ROLES: rock.tmem_load
// ROLES: "rock.lds_barrier"() {scope = "cluster"}
// ROLES: "rock.tmem_free"{{.*}} paired}
// The first block expects the bytes of both.
// ROLES: "rock.mbarrier_arrive"{{.*}} {bytes = 65536 : i64}
// ROLES: "rock.tma_load"{{.*}} {paired}
// ROLES: "rock.tmem_gemm"{{.*}} paired}
// ROLES-COUNT-2: "rock.tmem_commit"{{.*}} {multicast, paired}
// ROLES: "rock.lds_barrier"() {scope = "cluster"}
