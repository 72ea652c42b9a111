// RUN: rock-opt %s --verify-diagnostics

#reg = #gpu.address_space<private>
#lds = #gpu.address_space<workgroup>
#symbolic = [#rock.map<"(i: 4) -> (offset: 64)", ["offset = Slice{s1, s1 + 4}(i)"]>]
#row_each8x8 = [#rock.map<"(thread: 8, register: 8) -> (row: 8, column: 8)",
                          ["row, column = PassThrough(thread, register)"]>]
#rank_17 = [#rock.map<"(a: 1, b: 1, c: 1, d: 1, e: 1, f: 1, g: 1, h: 1, i: 1, j: 1, k: 1, l: 1, m: 1, n: 1, o: 1, p: 1, q: 1) -> (offset: 1)",
                      ["offset = Unmerge{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)"]>]
#rows8x8 = [#rock.map<"(row: 8, column: 8) -> (offset: 64)", ["offset = Unmerge{8, 8}(row, column)"]>]
#line = [#rock.map<"(i: s0) -> (offset: ?)", ["offset = Embed{1}(i)"]>]
#other_line = [#rock.map<"(j: s0) -> (i: s0)", ["i = PassThrough(j)"]>]
#row_each64x4 = [#rock.map<"(thread: 64, register: 4) -> (row: 64, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#row_each32x4 = [#rock.map<"(thread: 32, register: 4) -> (row: 32, column: 4)",
                           ["row, column = PassThrough(thread, register)"]>]
#overlapping = [#rock.map<"(thread: 64, register: 4) -> (i: 256)", ["i = Embed{1, 1}(thread, register)"]>]

module attributes {rock.arch = "gfx942"} {
  gpu.module @kernels {
    gpu.func @alloc() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{allocates only LDS or registers}}
      %0 = "rock.alloc"() : () -> memref<4xf32>
      // expected-error @below {{only a flat buffer of static, positive length}}
      %1 = "rock.alloc"() : () -> memref<4x4xf32, #lds>
      // expected-error @below {{has 5000 registers; the limit is 4096}}
      %2 = "rock.alloc"() : () -> memref<5000xf32, #reg>
      // expected-error @below {{cannot hold i1 in LDS}}
      %3 = "rock.alloc"() : () -> memref<4xi1, #lds>
      // expected-error @below {{needs 65552 bytes of LDS, but gfx942 has 65536}}
      %4 = "rock.alloc"() {offset = 65536} : () -> memref<4xf32, #lds>
      // expected-error @below {{needs an offset that is a multiple of 256}}
      %5 = "rock.alloc"() {offset = 16} : () -> memref<64xf32, #lds>
      // expected-error @below {{kernels have no element type i7}}
      %6 = "rock.alloc"() : () -> memref<4xi7, #lds>
      gpu.return
    }

    gpu.func @iota_buffer(%x: i32, %i: index, %valid: i1)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{is a global memref<?xi32> or memref<?xi64>}}
      %0 = "rock.iota_buffer"() : () -> memref<4xi32>
      // expected-error @below {{can only be loaded into registers}}
      %1 = "rock.iota_buffer"() : () -> memref<?xi32>
      "rock.global_store"(%x, %1, %i, %valid) : (i32, memref<?xi32>, index, i1) -> ()
      gpu.return
    }

    gpu.func @transform(%flat: memref<64xf32>, %square: memref<8x8xf32>, %one: memref<1xf32>, %any: memref<?xf32>,
                        %m: index, %n: index)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{takes a stack as an array of #rock.map}}
      %0 = "rock.transform"(%flat) {maps = [1]} : (memref<64xf32>) -> memref<8x8xf32>
      // expected-error @below {{uses the symbol s1, but has 1 symbol operands}}
      %1 = "rock.transform"(%flat, %m) {maps = #symbolic} : (memref<64xf32>, index) -> memref<4xf32>
      // expected-error @below {{needs a flat buffer or a view}}
      %2 = "rock.transform"(%square) {maps = #row_each8x8} : (memref<8x8xf32>) -> memref<8x8xf32>
      // expected-error @below {{has a map of over 16 dimensions}}
      %3 = "rock.transform"(%one) {maps = #rank_17} : (memref<1xf32>) -> memref<1xf32>
      // expected-error @below {{has the lower shape [64], which does not match}}
      %4 = "rock.transform"(%one) {maps = #rows8x8} : (memref<1xf32>) -> memref<8x8xf32>
      // expected-error @below {{has the upper shape [8, 8], which does not match}}
      %5 = "rock.transform"(%flat) {maps = #rows8x8} : (memref<64xf32>) -> memref<4x16xf32>
      // expected-error @below {{must keep its source's element type and address space}}
      %6 = "rock.transform"(%flat) {maps = #rows8x8} : (memref<64xf32>) -> memref<8x8xf32, #lds>
      %7 = "rock.transform"(%any, %m) {maps = #line} : (memref<?xf32>, index) -> memref<?xf32>
      // expected-error @below {{does not stack on}}
      %8 = "rock.transform"(%7, %n) {maps = #other_line} : (memref<?xf32>, index) -> memref<?xf32>
      %9 = "rock.transform"(%flat) {maps = #rows8x8} : (memref<64xf32>) -> memref<8x8xf32>
      // expected-error @below {{cannot take the result of 'rock.transform'}}
      %x = memref.load %9[%m, %n] : memref<8x8xf32>
      gpu.return
    }

    gpu.func @distribute(%registers: memref<4xf32, #reg>, %shared: memref<4xf32, #lds>, %square: memref<2x2xf32, #reg>)
        kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
      // expected-error @below {{needs 'registers' in registers, not in LDS}}
      %0 = "rock.distribute"(%shared) {maps = #row_each64x4} : (memref<4xf32, #lds>) -> memref<64x4xf32, #reg>
      // expected-error @below {{needs 'registers' of rank 1, not 2}}
      %1 = "rock.distribute"(%square) {maps = #row_each64x4} : (memref<2x2xf32, #reg>) -> memref<64x4xf32, #reg>
      // expected-error @below {{(thread, register) = (64, 4), not from (32, 4)}}
      %2 = "rock.distribute"(%registers) {maps = #row_each32x4} : (memref<4xf32, #reg>) -> memref<32x4xf32, #reg>
      // expected-error @below {{has maps to (64, 4), not}}
      %3 = "rock.distribute"(%registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<4x64xf32, #reg>
      // expected-error @below {{must keep its registers' element type}}
      %4 = "rock.distribute"(%registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<64x4xf16, #reg>
      // expected-error @below {{must give each element one owner}}
      %5 = "rock.distribute"(%registers) {maps = #overlapping} : (memref<4xf32, #reg>) -> memref<256xf32, #reg>
      %tile = "rock.distribute"(%registers) {maps = #row_each64x4} : (memref<4xf32, #reg>) -> memref<64x4xf32, #reg>
      // expected-error @below {{takes a buffer or a view for 'source', not a register tile}}
      %6 = "rock.transform"(%tile) {maps = #row_each64x4} : (memref<64x4xf32, #reg>) -> memref<64x4xf32, #reg>
      gpu.return
    }
  }
}
