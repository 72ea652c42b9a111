"""Operators on tiles and on scalars: their values, and their dtypes by PyTorch's rules."""

import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.base.dtypes import as_dtype
from sim.lang.arrays import poisoned

ARITHMETIC = [operator.add, operator.mul, operator.lt, operator.ge, operator.eq]
ON_INTEGERS = [operator.sub, operator.floordiv, operator.mod, operator.and_, operator.or_, operator.xor]


def _random(shape, name, seed):
    dtype, random = as_dtype(name).numpy, np.random.default_rng(seed)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype) >> random.integers(
            0, 8 * dtype.itemsize, shape, dtype
        )
    return random.random(shape) < 0.5 if name == "bool" else random.uniform(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        *((name, name, name) for name in ["bool", "u8", "i8", "i32", "i64", "e4m3", "f16", "bf16", "f32", "f64"]),
        ("bool", "u8", "u8"),
        ("u8", "i8", "i16"),
        ("u8", "f16", "f16"),
        ("bool", "e5m2", "e5m2"),
        ("i64", "f32", "f32"),
        ("f16", "bf16", "f32"),
        ("e4m3", "f64", "f64"),
    ],
)
def test_promotion_and_broadcasting(run_once, first, second, common):
    is_float = as_dtype(common).is_float
    functions = ARITHMETIC + ([operator.sub, operator.truediv] if is_float else ON_INTEGERS[3 * (common == "bool") :])

    @rw.kernel(threads=64)
    def kernel(a: rl.Input(first, 8, 16), b: rl.Input(second, 16), y: rl.Output(common, len(functions) + 3, 8, 16)):
        left = rl.load(a)
        right = rl.load(b, like=left)
        results = [function(left, right) for function in functions]
        results += [rl.maximum(left, right), rl.minimum(right, left), rl.where(left > right, right, left)]
        for number, result in enumerate(results):
            assert result.dtype.name == ("bool" if 2 <= number <= 4 else common)
            rl.store(result, y[number])

    a, b, dtype = _random((8, 16), first, 0), _random(16, second, 1), as_dtype(common).numpy
    run_once(kernel, a, b, y := poisoned((len(functions) + 3, 8, 16), dtype))
    # 8-bit floats are computed in f32, and rounded once.
    a, b = (x.astype(np.float32 if is_float and dtype.itemsize == 1 else dtype) for x in (a, b))
    with np.errstate(all="ignore"):
        expected = [f(a, b).astype(dtype) for f in [*functions, np.maximum, np.minimum, np.minimum]]
    assert_array_equal(*(np.array(x).astype(np.float64 if is_float else dtype) for x in (y, expected)))


def test_tiles_with_scalars(run_once):
    cases = [
        (lambda i, u, h, n, s: i + 100, "i8", lambda i, u, h: i + np.int8(100)),
        (lambda i, u, h, n, s: 3 - u, "u8", lambda i, u, h: 3 - u),
        (lambda i, u, h, n, s: -u, "u8", lambda i, u, h: -u),
        (lambda i, u, h, n, s: ~u >> 1, "u8", lambda i, u, h: ~u >> 1),
        (lambda i, u, h, n, s: i << 2, "i8", lambda i, u, h: i << 2),
        (lambda i, u, h, n, s: i // -7 + i % 5, "i8", lambda i, u, h: i // -7 + i % 5),
        (lambda i, u, h, n, s: i < 200, "bool", lambda i, u, h: i < 200),
        (lambda i, u, h, n, s: u < 40000, "bool", lambda i, u, h: u < 40000),
        (lambda i, u, h, n, s: i < n, "bool", lambda i, u, h: i < 1000),
        (lambda i, u, h, n, s: rl.minimum(i, n), "i8", lambda i, u, h: i),
        (lambda i, u, h, n, s: u / 4, "f32", lambda i, u, h: u / 4),
        (lambda i, u, h, n, s: u * s, "f32", lambda i, u, h: u * 0.5),
        (lambda i, u, h, n, s: i > 2.5, "bool", lambda i, u, h: i > 2.5),
        (lambda i, u, h, n, s: s * h + n, "bf16", lambda i, u, h: h / 2 + h.dtype.type(1000)),
        (lambda i, u, h, n, s: np.float32(2) * abs(h), "bf16", lambda i, u, h: 2 * abs(h)),
        (lambda i, u, h, n, s: i.astype("i32") ** 2, "i32", lambda i, u, h: i.astype(int) ** 2),
        (lambda i, u, h, n, s: 2 ** (u.astype("i32") & 7), "i32", lambda i, u, h: 2 ** (u.astype(int) & 7)),
        (lambda i, u, h, n, s: n ** (u.astype("i32") & 1), "i32", lambda i, u, h: 1000 ** (u.astype(int) & 1)),
        (lambda i, u, h, n, s: +h, "bf16", lambda i, u, h: h),
        (lambda i, u, h, n, s: (i > 0) * 2**40, "i64", lambda i, u, h: (i > 0) * 2**40),
        (lambda i, u, h, n, s: ~(i > 0) + n, "i32", lambda i, u, h: ~(i > 0) + 1000),
        (lambda i, u, h, n, s: rl.where(n > 5, h, 0), "bf16", lambda i, u, h: h),
        (lambda i, u, h, n, s: rl.where(u, 1, 2.5), "f32", lambda i, u, h: np.where(u, 1, 2.5)),
    ]

    @rw.kernel(threads=64)
    def kernel(
        i: rl.Input("i8", 64), u: rl.Input("u8", 64), h: rl.Input("bf16", 64), n: int, s: float,
        y: rl.Output("f64", len(cases), 64),
    ):  # fmt: skip
        tiles = rl.load(i), rl.load(u), rl.load(h)
        for number, (function, dtype, _) in enumerate(cases):
            result = function(*tiles, n, s)
            assert result.dtype.name == dtype, number
            rl.store(result, y[number])

    arrays = [_random(64, name, 0) for name in ("i8", "u8", "bf16")]
    assert arrays[2].dtype == ml_dtypes.bfloat16
    run_once(kernel, *arrays, 1000, 0.5, y := poisoned((len(cases), 64), np.float64))
    for number, (_, _, reference) in enumerate(cases):
        assert_array_equal(y[number], reference(*arrays).astype(np.float64), str(number))


def test_a_power_in_place_updates_the_tile(run_once):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("i32", 8, 8), y: rl.Output("i32", 8, 8)):
        tile = rl.load(x)
        transposed = tile.T
        for _ in rl.loop(2):
            tile **= 2
        rl.store(transposed, y)

    run_once(kernel, x := np.arange(64, dtype=np.int32).reshape(8, 8), y := poisoned((8, 8), np.int32))
    assert_array_equal(y, x.T**4)


def test_scalars_compute_as_python_does(run_once):
    def formulas(n, m, s, where, maximum):
        return [
            *(n // 3, n % 3, 100 // n, n // m, n % m, -n, ~n, n >> 1, n * np.int64(3), n + 0.5, 1 / n, n / m, s * n),
            *(n - s, n < s, n > 2.5, (n > 0) + (m > 0), (n > 0) * 5, (n > 0) - 1, 1 - (n > 0), (n > 0) * s),
            *((n > 0) > (m > 0), -(n > 0), (n > 0) & (m > 0), where(n > 0, 1, 2) + m, where(n, s, 1)),
            *(where(n > 0, 1, 0.5), where(n > 0, m, s), maximum(n, 0.5), maximum(3, m)),
            *(maximum(n > 0, m > 0), n < 2**31, m * 2**32, 1024 >> (m & 3), 3 << (m & 3), +n, +s),
        ]

    count = len(formulas(1, 1, 1, np.where, max))

    @rw.kernel(threads=32)
    def kernel(n: int, m: int, s: float, y: rl.Output("f64", count, 1)):
        for number, value in enumerate(formulas(n, m, s, rl.where, rl.maximum)):
            rl.fill(y[number], value)

    for n, m in [(7, 2), (-7, 2), (7, -2), (2**40 + 1, -3)]:
        run_once(kernel, n, m, 0.25, y := poisoned((count, 1), np.float64))
        assert_allclose(y[:, 0], np.array(formulas(n, m, 0.25, np.where, max), np.float64), rtol=2e-7)
