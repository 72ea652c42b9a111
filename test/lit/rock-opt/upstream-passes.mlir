// Upstream's passes run in the order of their flags, each nested under the op that it needs.
// RUN: rock-opt %s --affine-loop-unroll="unroll-factor=2 cleanup-unroll=false" -canonicalize --convert-gpu-to-rocdl \
// RUN:   --mlir-print-ir-after-all --mlir-timing -o %t 2> %t.log
// RUN: FileCheck %s --input-file %t
// RUN: FileCheck %s --input-file %t.log --check-prefix=LOG

// A pipeline spells the nesting out, and standard input serves as a file.
// RUN: rock-opt --pass-pipeline='builtin.module(gpu.module(gpu.func(affine-loop-unroll{unroll-factor=2},cse)))' \
// RUN:   --mlir-print-debuginfo < %s | FileCheck %s --check-prefix=PIPELINE

// CHECK:         llvm.func @fill
// CHECK-COUNT-2: llvm.store
// CHECK-NOT:     llvm.store

// LOG:      IR Dump After {{.*}}gpu.module(gpu.func(affine-loop-unroll
// LOG-NOT:  affine.for
// LOG:      IR Dump After canonicalize
// LOG:      IR Dump After gpu.module(convert-gpu-to-rocdl)
// LOG:      Execution time report
// LOG:      %) canonicalize
// LOG:      (100.0%) Total

// PIPELINE-NOT:     affine.for
// PIPELINE-COUNT-2: memref.store {{.*}} loc(
// PIPELINE:         loc("<stdin>":30:7)
gpu.module @kernels {
  gpu.func @fill(%out: memref<2xf32>, %value: f32) {
    affine.for %i = 0 to 2 {
      // The location of this store is checked above.
      memref.store %value, %out[%i] : memref<2xf32>
    }
    gpu.return
  }
}
