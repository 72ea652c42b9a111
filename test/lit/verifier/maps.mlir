// RUN: rock-opt %s --verify-diagnostics

// Each transform, with parameters that do not fit its dimensions; then text that is no map.
module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @maps(%in: memref<8xf32>) kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{'l = PassThrough(u)' does not fit}}
      %0 = "rock.transform"(%in) {maps = [#rock.map<"(u: 4) -> (l: 8)", ["l = PassThrough(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = Pad{1, 1}(u)' does not fit}}
      %1 = "rock.transform"(%in) {maps = [#rock.map<"(u: 9) -> (l: 8)", ["l = Pad{1, 1}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = Slice{2, 5}(u)' does not fit}}
      %2 = "rock.transform"(%in) {maps = [#rock.map<"(u: 4) -> (l: 8)", ["l = Slice{2, 5}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = Embed{1, 2}(u)' does not fit}}
      %3 = "rock.transform"(%in) {maps = [#rock.map<"(u: 4) -> (l: 8)", ["l = Embed{1, 2}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = Unmerge{4}(u)' does not fit}}
      %4 = "rock.transform"(%in) {maps = [#rock.map<"(u: 4) -> (l: 8)", ["l = Unmerge{4}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = Merge{8}(u)' does not fit}}
      %5 = "rock.transform"(%in) {maps = [#rock.map<"(u: 4) -> (l: 8)", ["l = Merge{8}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'AddDim{2}(u)' does not fit}}
      %6 = "rock.transform"(%in) {maps = [#rock.map<"(u: 4) -> ()", ["AddDim{2}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = Broadcast{4}(u)' does not fit}}
      %7 = "rock.transform"(%in) {maps = [#rock.map<"(u: 16) -> (l: 8)", ["l = Broadcast{4}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'l = ConstDim{8, 8}()' does not fit}}
      %8 = "rock.transform"(%in) {maps = [#rock.map<"() -> (l: 8)", ["l = ConstDim{8, 8}()"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{'k, l = Xor{1, 3}(u, v)' does not fit}}
      %9 = "rock.transform"(%in) {maps = [#rock.map<"(u: 2, v: 6) -> (k: 2, l: 6)", ["k, l = Xor{1, 3}(u, v)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{must name each upper dimension once}}
      %10 = "rock.transform"(%in) {maps = [#rock.map<"(u: 8, v: 2) -> (l: 8)", ["l = PassThrough(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{needs a positive size}}
      %11 = "rock.transform"(%in) {maps = [#rock.map<"(u: 0) -> (l: 8)", ["l = Embed{1}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{unknown transform 'Rotate'}}
      %12 = "rock.transform"(%in) {maps = [#rock.map<"(u: 8) -> (l: 8)", ["l = Rotate(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{is no integer expression}}
      %13 = "rock.transform"(%in) {maps = [#rock.map<"(u: 8) -> (l: 8)", ["l = Embed{1 / 2}(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{expected a signature}}
      %14 = "rock.transform"(%in) {maps = [#rock.map<"u -> l", ["l = PassThrough(u)"]>]}
          : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{an array of strings}}
      %15 = "rock.transform"(%in) {maps = [#rock.map<"(u: 8) -> (l: 8)", [1 : i8]>]} : (memref<8xf32>) -> memref<8xf32>
      // expected-error @below {{a stack needs at least one map}}
      %16 = "rock.transform"(%in) {maps = []} : (memref<8xf32>) -> memref<8xf32>
      gpu.return
    }
  }
}
