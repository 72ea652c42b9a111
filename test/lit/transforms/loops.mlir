// RUN: rock-opt %s --rock-lower-to-loops --canonicalize --cse | FileCheck %s

#padded = [#rock.map<"(i: 8) -> (x: 6)", ["x = Pad{0, 2}(i)"]>]
#strided = [#rock.map<"(i: s0, j: 8) -> (offset: ?)", ["offset = Embed{s1, 1}(i, j)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // An affine loop is one that will be unrolled. The empty stack passes its coordinate through.
    // CHECK-LABEL: @unrolled(
    gpu.func @unrolled() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      // CHECK: affine.for %[[TRIP:.*]] = 0 to 4
      // CHECK-NEXT: %[[X:.*]] = arith.muli %[[TRIP]], %c2
      // CHECK-NEXT: %[[Y:.*]] = arith.addi %[[X]], %c1
      // CHECK-NEXT: %[[VALID:.*]] = arith.cmpi slt, %[[X]], %c6
      // CHECK-NEXT: gpu.printf "", %[[X]], %[[Y]], %[[VALID]] :
      "rock.transforming_for"(%c0, %c1) ({
      ^bb0(%x: index, %y: index, %valid: i1, %always: i1):
        gpu.printf "", %x, %y, %valid : index, index, i1
        gpu.yield
      })
          {bounds = array<i64: 8>, stacks = [#padded, []], strides = array<i64: 2>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }

    // Each trip computes its offset from the start.
    // CHECK-LABEL: @rolled(
    gpu.func @rolled(%row: index, %rows: index, %stride: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %c0 = arith.constant 0 : index
      // CHECK: scf.for %[[J:.*]] = %c0 to %c8 step %c1
      // CHECK-NEXT: %[[ROW:.*]] = arith.muli
      // CHECK-NEXT: %[[OFFSET:.*]] = arith.addi %[[ROW]], %[[J]]
      // CHECK-NEXT: gpu.printf "", %[[OFFSET]] :
      "rock.transforming_for"(%row, %c0, %rows, %stride) ({
      ^bb0(%offset: index, %valid: i1):
        gpu.printf "", %offset : index
        gpu.yield
      })
          {bounds = array<i64: 1, 8>, rolled, stacks = [#strided], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 2>}
          : (index, index, index, index) -> ()
      gpu.return
    }

    // The product moves ahead of the loop, and each trip only adds.
    // CHECK-LABEL: @index_differences(
    gpu.func @index_differences(%row: index, %rows: index, %stride: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      %c0 = arith.constant 0 : index
      // CHECK: %[[ROW:.*]] = arith.muli
      // CHECK-NEXT: scf.for %[[J:.*]] = %c0 to %c8 step %c1
      // CHECK-NEXT: %[[OFFSET:.*]] = arith.addi %[[ROW]], %[[J]]
      // CHECK-NEXT: gpu.printf "", %[[OFFSET]] :
      "rock.transforming_for"(%row, %c0, %rows, %stride) ({
      ^bb0(%offset: index, %valid: i1):
        gpu.printf "", %offset : index
        gpu.yield
      })
          {bounds = array<i64: 1, 8>, index_differences, rolled, stacks = [#strided], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 2>}
          : (index, index, index, index) -> ()
      gpu.return
    }
  }
}
