"""What the random functions do not reach, and the checks on a call."""

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support.upstream_linalg import run_upstream

MATMUL = """
func.func @product(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>, %c: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}"""


def test_one_kernel_takes_all_sizes_and_keeps_its_init(random):
    kernel = rw.compile_mlir(MATMUL, "gfx942")
    for m, n, k in [(5, 7, 3), (1, 1, 9), (3, 2, 0), (0, 4, 4)]:
        a, b, c = random(k, m).T, random(k, n), random(m, n)
        before = c.copy()
        np.testing.assert_allclose(kernel(a, b, c), before + a @ b, atol=1e-5)
        np.testing.assert_array_equal(c, before)
    for shapes in [[(2, 3), (4, 5), (2, 5)], [(2, 3), (3, 5), (1, 5)]]:  # A size of 1 does not broadcast.
        with pytest.raises(rw.ArgumentError, match=r"arg\d has shape .* expected arg0_size\d = \d from arg0"):
            kernel(*(random(*shape) for shape in shapes))


def test_a_call_checks_what_the_ops_ask_of_its_sizes(random):
    text = """
    func.func @f(%a: tensor<?xf32>, %b: tensor<?xf32>, %c: tensor<?x4xf32>) -> tensor<?x4xf32> {
      %c0 = arith.constant 0 : index
      %joined = tensor.concat dim(0) %a, %b : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      %length = tensor.dim %joined, %c0 : tensor<?xf32>
      %rows = affine.apply affine_map<()[n] -> (n floordiv 4)>()[%length]
      %matrix = tensor.expand_shape %joined [[0, 1]] output_shape [%rows, 4] : tensor<?xf32> into tensor<?x4xf32>
      %given = tensor.dim %c, %c0 : tensor<?x4xf32>
      %is_equal = arith.cmpi eq, %rows, %given : index
      cf.assert %is_equal, "mismatched rows"
      %sum = arith.addf %matrix, %c : tensor<?x4xf32>
      return %sum : tensor<?x4xf32>
    }"""
    kernel, a, b, c = rw.compile_mlir(text, "sm_80"), random(5), random(7), random(3, 4)
    np.testing.assert_array_equal(kernel(a, b, c), np.concatenate([a, b]).reshape(3, 4) + c)
    with pytest.raises(rw.ArgumentError, match=r"the kernel needs .*// 4.*, but arg0_size0 = 6, arg1_size0 = 7"):
        kernel(random(6), b, c)
    with pytest.raises(rw.ArgumentError, match=r"the kernel needs .* == arg2_size0, but .* arg2_size0 = 2"):
        kernel(a, b, c[:2])


def test_an_offset_may_be_a_scalar_argument(random):
    text = """
    func.func @f(%x: tensor<9x4xf32>, %from: index, %to: i32) -> tensor<9x4xf32> {
      %rows = tensor.extract_slice %x[%from, 0] [3, 2] [1, 1] : tensor<9x4xf32> to tensor<3x2xf32>
      %start = arith.index_cast %to : i32 to index
      %y = tensor.insert_slice %rows into %x[%start, 1] [3, 2] [2, 2] : tensor<3x2xf32> into tensor<9x4xf32>
      return %y : tensor<9x4xf32>
    }"""
    kernel, x = rw.compile_mlir(text, "sm_80"), random(9, 4)
    for offsets in [(0, 4), (6, 0), (1, 1)]:
        np.testing.assert_array_equal(kernel(x, *offsets), *run_upstream(text, x, *offsets))
    for offsets in [(7, 0), (-1, 0), (0, 5)]:
        with pytest.raises(rw.ArgumentError, match=r"the kernel needs .*, but arg[12] = "):
            kernel(x, *offsets)


def test_bools_and_scalar_results(random):
    text = """
    func.func @f(%flags: tensor<3x5xi1>, %x: tensor<3x5xf32>, %byte: i8) -> (tensor<3x5xf32>, tensor<3xi1>, f32) {
      %wide = arith.uitofp %byte : i8 to f32
      %other = tensor.splat %wide : tensor<3x5xf32>
      %chosen = linalg.select ins(%flags, %x, %other : tensor<3x5xi1>, tensor<3x5xf32>, tensor<3x5xf32>)
          outs(%x : tensor<3x5xf32>) -> tensor<3x5xf32>
      %init = arith.constant dense<[true, false, false]> : tensor<3xi1>
      %parity = linalg.reduce { arith.addi } ins(%flags : tensor<3x5xi1>) outs(%init : tensor<3xi1>) dimensions = [1]
      %c2 = arith.constant 2 : index
      %element = tensor.extract %chosen[%c2, %c2] : tensor<3x5xf32>
      return %chosen, %parity, %element : tensor<3x5xf32>, tensor<3xi1>, f32
    }"""
    flags, x = random(3, 5) > 0, random(3, 5)
    for byte in (200, -56):
        chosen, parity, element = rw.compile_mlir(text, "gfx1201")(flags, x, byte)
        np.testing.assert_array_equal(chosen, np.where(flags, x, 200))
        np.testing.assert_array_equal(parity, (flags.sum(1) + np.array([1, 0, 0])) % 2 == 1)
        assert element.shape == () and element == chosen[2, 2]


def stacked(ops, element, *parameters):
    """A function of vectors with a row of its result for each op. The ops' text says T for the vectors' type."""
    vector, row, matrix = (f"tensor<{shape}x{element}>" for shape in ("?", "1x?", f"{len(ops)}x?"))
    lines = ["%c0 = arith.constant 0 : index", f"%n = tensor.dim {parameters[0]}, %c0 : T"]
    for number, op in enumerate(ops):
        lines += [f"%v{number} = {op}"]
        lines += [f"%r{number} = tensor.expand_shape %v{number} [[0, 1]] output_shape [1, %n] : T into {row}"]
    rows = ", ".join(f"%r{number}" for number in range(len(ops)))
    lines += [f"%all = tensor.concat dim(0) {rows} : ({', '.join([row] * len(ops))}) -> {matrix}"]
    head = f"func.func @f({', '.join(f'{name}: T' for name in parameters)}) -> {matrix} {{"
    return "\n".join([head, *lines, f"return %all : {matrix}", "}"]).replace("T", vector)


def test_the_rarer_functions_of_math(random):
    names = [f"{name} %small" for name in ("asin", "acos", "atanh", "tan")] + ["acosh %big", "log10 %big"]
    names += [f"{name} %x" for name in ("asinh", "atan", "sinh", "cosh", "cbrt", "round")]
    names += ["atan2 %x, %small", "powf %big, %x", "copysign %big, %x", "fma %x, %big, %small"]
    text = stacked([f"math.{name} : T" for name in names], "f32", "%x", "%big", "%small")
    arguments = np.append(random(8), np.float32([0.5, -2.5])), 1 + abs(random(10)), np.tanh(random(10))
    np.testing.assert_allclose(rw.compile_mlir(text, "sm_80")(*arguments), *run_upstream(text, *arguments), rtol=2e-6)


def test_integers_have_no_sign_of_their_own():
    limits = np.iinfo(np.int64)  # No wider type can stand in for it.
    edges = np.array([limits.min, limits.min + 1, -7, -2, -1, 0, 1, 3, 6, limits.max], limits.dtype)
    pairs = [(a, b) for a in edges for b in edges if b and (a, b) != (limits.min, -1)]
    ops = [f"arith.{name}i %a, %b : T" for name in ("divs", "divu", "rems", "remu", "ceildivu", "maxu", "minu")]
    ops += ["arith.shrui %a, %shift : T", *(f"math.{name} %a : T" for name in ("ctpop", "ctlz", "cttz"))]
    text = stacked(ops, "i64", "%a", "%b", "%shift")
    a, b = map(np.array, zip(*pairs, strict=True))
    arguments = a, b, b & limits.bits - 1
    np.testing.assert_array_equal(rw.compile_mlir(text, "gfx942")(*arguments), *run_upstream(text, *arguments))


def test_fp8_is_widened_where_the_arch_cannot_multiply_it(random):
    text = MATMUL.replace("?x?", "8x8").replace("%a: tensor<8x8xf32>, %b: tensor<8x8xf32>", "%a: T, %b: T")
    text = text.replace("tensor<8x8xf32>, tensor<8x8xf32>)", "T, T)").replace("T", "tensor<8x8xf8E4M3FN>")
    a, b, c = random(8, 8, dtype=ml_dtypes.float8_e4m3fn), random(8, 8, dtype=ml_dtypes.float8_e4m3fn), random(8, 8)
    wanted = c + a.astype(float) @ b.astype(float)
    np.testing.assert_allclose(rw.compile_mlir(text, "sm_80")(a, b, c), wanted, atol=1e-5)
