// The coordinates and the validity that each transform gives for one upper coordinate.
// RUN: rock-opt %s --split-input-file --rock-lower-to-loops --canonicalize --cse | FileCheck %s

// Swaps two dimensions.
#map = [#rock.map<"(i: 4, j: 8) -> (y: 8, x: 4)", ["x, y = PassThrough(i, j)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @pass_through(
    gpu.func @pass_through(%i: index {rock.argument = {min = 0, max = 3}},
                           %j: index {rock.argument = {min = 0, max = 7}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: gpu.printf "", %arg1, %arg0, %true :
      "rock.transforming_for"(%i, %j) ({
      ^bb0(%x: index, %y: index, %valid: i1):
        gpu.printf "", %x, %y, %valid : index, index, i1
        gpu.yield
      })
          {bounds = array<i64: 1, 1>, stacks = [#map], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }
  }
}

// -----

// Valid where 0 <= i - 2 < 5.
#map = [#rock.map<"(i: 8) -> (x: 5)", ["x = Pad{2, 1}(i)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @pad(
    gpu.func @pad(%i: index {rock.argument = {min = 0, max = 7}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[X:.*]] = arith.addi %arg0, %c-2
      // CHECK: %[[LOW:.*]] = arith.cmpi sgt, %[[X]], %c-1
      // CHECK: %[[HIGH:.*]] = arith.cmpi slt, %[[X]], %c5
      // CHECK: %[[VALID:.*]] = arith.andi %[[LOW]], %[[HIGH]]
      // CHECK: gpu.printf "", %[[X]], %[[VALID]] :
      "rock.transforming_for"(%i) ({
      ^bb0(%x: index, %valid: i1):
        gpu.printf "", %x, %valid : index, i1
        gpu.yield
      }) {bounds = array<i64: 1>, stacks = [#map], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      gpu.return
    }
  }
}

// -----

// It lies inside, so it is always valid.
#map = [#rock.map<"(i: 4) -> (x: 16)", ["x = Slice{3, 7}(i)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @slice(
    gpu.func @slice(%i: index {rock.argument = {min = 0, max = 3}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[X:.*]] = arith.addi %arg0, %c3
      // CHECK: gpu.printf "", %[[X]], %true :
      "rock.transforming_for"(%i) ({
      ^bb0(%x: index, %valid: i1):
        gpu.printf "", %x, %valid : index, i1
        gpu.yield
      }) {bounds = array<i64: 1>, stacks = [#map], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      gpu.return
    }
  }
}

// -----

// The sum can reach 22, but never falls below 0, so only the top is checked.
#map = [#rock.map<"(i: 4, j: 8) -> (x: 20)", ["x = Embed{5, 1}(i, j)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @embed(
    gpu.func @embed(%i: index {rock.argument = {min = 0, max = 3}}, %j: index {rock.argument = {min = 0, max = 7}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[ROW:.*]] = arith.muli %arg0, %c5
      // CHECK: %[[X:.*]] = arith.addi %[[ROW]], %arg1
      // CHECK: %[[VALID:.*]] = arith.cmpi slt, %[[X]], %c20
      // CHECK: gpu.printf "", %[[X]], %[[VALID]] :
      "rock.transforming_for"(%i, %j) ({
      ^bb0(%x: index, %valid: i1):
        gpu.printf "", %x, %valid : index, i1
        gpu.yield
      })
          {bounds = array<i64: 1, 1>, stacks = [#map], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }
  }
}

// -----

// Joins digits.
#map = [#rock.map<"(i: 4, j: 8) -> (x: 32)", ["x = Unmerge{4, 8}(i, j)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @unmerge(
    gpu.func @unmerge(%i: index {rock.argument = {min = 0, max = 3}}, %j: index {rock.argument = {min = 0, max = 7}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[ROW:.*]] = arith.muli %arg0, %c8
      // CHECK: %[[X:.*]] = arith.addi %[[ROW]], %arg1
      // CHECK: gpu.printf "", %[[X]], %true :
      "rock.transforming_for"(%i, %j) ({
      ^bb0(%x: index, %valid: i1):
        gpu.printf "", %x, %valid : index, i1
        gpu.yield
      })
          {bounds = array<i64: 1, 1>, stacks = [#map], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }
  }
}

// -----

// Splits into digits.
#map = [#rock.map<"(i: 12) -> (x: 4, y: 3)", ["x, y = Merge{4, 3}(i)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @merge(
    gpu.func @merge(%i: index {rock.argument = {min = 0, max = 11}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[X:.*]] = arith.divui %arg0, %c3
      // CHECK: %[[Y:.*]] = arith.remui %arg0, %c3
      // CHECK: gpu.printf "", %[[X]], %[[Y]], %true :
      "rock.transforming_for"(%i) ({
      ^bb0(%x: index, %y: index, %valid: i1):
        gpu.printf "", %x, %y, %valid : index, index, i1
        gpu.yield
      }) {bounds = array<i64: 1>, stacks = [#map], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      gpu.return
    }
  }
}

// -----

// Ignores i.
#map = [#rock.map<"(i: 4, j: 8) -> (x: 8)", ["AddDim{4}(i)", "x = PassThrough(j)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @add_dim(
    gpu.func @add_dim(%i: index {rock.argument = {min = 0, max = 3}}, %j: index {rock.argument = {min = 0, max = 7}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: gpu.printf "", %arg1, %true :
      "rock.transforming_for"(%i, %j) ({
      ^bb0(%x: index, %valid: i1):
        gpu.printf "", %x, %valid : index, i1
        gpu.yield
      })
          {bounds = array<i64: 1, 1>, stacks = [#map], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }
  }
}

// -----

// Wraps around.
#map = [#rock.map<"(i: 12) -> (x: 3)", ["x = Broadcast{3}(i)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @broadcast(
    gpu.func @broadcast(%i: index {rock.argument = {min = 0, max = 11}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[X:.*]] = arith.remui %arg0, %c3
      // CHECK: gpu.printf "", %[[X]], %true :
      "rock.transforming_for"(%i) ({
      ^bb0(%x: index, %valid: i1):
        gpu.printf "", %x, %valid : index, i1
        gpu.yield
      }) {bounds = array<i64: 1>, stacks = [#map], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      gpu.return
    }
  }
}

// -----

// Holds x at 2.
#map = [#rock.map<"(i: 4) -> (x: 5, y: 4)", ["x = ConstDim{2, 5}()", "y = PassThrough(i)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @const_dim(
    gpu.func @const_dim(%i: index {rock.argument = {min = 0, max = 3}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: gpu.printf "", %c2, %arg0, %true :
      "rock.transforming_for"(%i) ({
      ^bb0(%x: index, %y: index, %valid: i1):
        gpu.printf "", %x, %y, %valid : index, index, i1
        gpu.yield
      }) {bounds = array<i64: 1>, stacks = [#map], strides = array<i64: 1>, operandSegmentSizes = array<i32: 1, 0>}
          : (index) -> ()
      gpu.return
    }
  }
}

// -----

// y = j ^ (i / 2 % 4).
#map = [#rock.map<"(i: 16, j: 8) -> (x: 16, y: 8)", ["x, y = Xor{2, 4}(i, j)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @xor(
    gpu.func @xor(%i: index {rock.argument = {min = 0, max = 15}}, %j: index {rock.argument = {min = 0, max = 7}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: %[[PAIR:.*]] = arith.divui %arg0, %c2
      // CHECK: %[[PHASE:.*]] = arith.remui %[[PAIR]], %c4
      // CHECK: %[[Y:.*]] = arith.xori %arg1, %[[PHASE]]
      // CHECK: gpu.printf "", %arg0, %[[Y]], %true :
      "rock.transforming_for"(%i, %j) ({
      ^bb0(%x: index, %y: index, %valid: i1):
        gpu.printf "", %x, %y, %valid : index, index, i1
        gpu.yield
      })
          {bounds = array<i64: 1, 1>, stacks = [#map], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }
  }
}

// -----

// The two cancel, and leave no division.
#map = [#rock.map<"(i: 4, j: 3) -> (k: 12)", ["k = Unmerge{4, 3}(i, j)"]>,
        #rock.map<"(k: 12) -> (x: 4, y: 3)", ["x, y = Merge{4, 3}(k)"]>]

module attributes {rock.arch = "sm_80"} {
  gpu.module @kernels {
    // CHECK-LABEL: @merge_under_unmerge(
    gpu.func @merge_under_unmerge(%i: index {rock.argument = {min = 0, max = 3}},
                                  %j: index {rock.argument = {min = 0, max = 2}})
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // CHECK: gpu.printf "", %arg0, %arg1, %true :
      "rock.transforming_for"(%i, %j) ({
      ^bb0(%x: index, %y: index, %valid: i1):
        gpu.printf "", %x, %y, %valid : index, index, i1
        gpu.yield
      })
          {bounds = array<i64: 1, 1>, stacks = [#map], strides = array<i64: 1, 1>, operandSegmentSizes = array<i32: 2, 0>}
          : (index, index) -> ()
      gpu.return
    }
  }
}
