"""Numbers and scalars that a dtype or an index cannot hold, and operands for which hardware defines no result."""

import inspect
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.base.dtypes import as_dtype
from sim.lang.arrays import poisoned


@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3"])
def test_a_number_keeps_its_digits_beside_a_narrow_float(run_once, name):
    def formulas(x, s, n, fma, maximum):
        updated = +x
        updated *= s
        return [
            *(x * 65536.0, x / 1e5, 1e-8 / x, x - 1.003, 0.1 + x, s * x, x / s, n - x, x * n, updated),
            *(fma(x, s, -60.03), maximum(x, 0.1)),
        ]

    def comparisons(x, tenth):
        return [x == 0.1, x > 0.1, x == tenth, tenth < x, x < 1e4]

    @rw.kernel(threads=32)
    def kernel(
        x: rl.Input(name, 32), s: float, n: int, tenth: float, y: rl.Output(name, 12, 32), z: rl.Output("i8", 5, 32)
    ):
        for row, result in enumerate(formulas(rl.load(x), s, n, rl.fma, rl.maximum)):
            assert result.dtype.name == name
            rl.store(result, y[row])
        for row, result in enumerate(comparisons(rl.load(x), tenth)):
            rl.store(result, z[row])

    dtype = as_dtype(name).numpy
    x = np.append([0.001, 0, 0.1, 400], np.random.default_rng(0).uniform(-1, 1, 28) ** 5).astype(dtype)
    run_once(kernel, x, 70001.0, 65537, 0.1, y := poisoned((12, 32), dtype), z := poisoned((5, 32), np.int8))
    wide = x.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = formulas(wide, 70001.0, 65537, lambda a, b, c: a.astype(float) * b + np.float32(c), np.maximum)
        assert_array_equal(y.astype(float), np.array(expected, np.float32).astype(dtype).astype(float))
    is_above = wide > (0.1 if name == "e4m3" else wide[2])
    assert_array_equal(z, [wide == wide[2], is_above, wide == wide[2], is_above, wide < 1e4])


def test_powers_and_combines_of_narrow_floats(run_once):
    @rw.kernel(threads=32)
    def kernel(x: rl.Input("f16", 2), y: rl.Output("f16", 2, 2), z: rl.Output("f16", 1)):
        rl.store(rl.load(x) ** 2049, y[0])
        rl.store(1e5 ** (rl.load(x) / 2), y[1])
        rl.store(rl.reduce([rl.load(x)], 0, lambda a, b: [(a[0] + b[0]) * 2.0**-17 * 2.0**17], [0])[0], z)

    run_once(kernel, np.float16([-1, 0.5]), y := poisoned((2, 2), np.float16), z := poisoned(1, np.float16))
    assert_allclose(y, [[-1, 0], [1e5**-0.5, 1e5**0.25]], rtol=1e-3)
    assert z[0] == -0.5


def test_a_bound_that_an_integer_tile_cannot_hold_is_refused():
    @rw.kernel(threads=32)
    def kernel(x: rl.Input("i8", 4), y: rl.Output("i8", 4)):
        rl.store(rl.maximum(rl.load(x), 200), y)

    with pytest.raises(rw.ArgumentError, match=r"test_scalars.py:\d+: .*200"):
        kernel(np.zeros(4, np.int8))


@pytest.mark.parametrize(
    "formula",
    [
        lambda n, i, where: n * n,
        lambda n, i, where: (i - n) * n // 7 % (n * 90_001),
        lambda n, i, where: (i << 30) + (n << 14) > 0,
        lambda n, i, where: 1 << n // 2500,
        lambda n, i, where: where(n > 0, 70_000, 0) * 70_000 + i,
        lambda n, i, where: sum([n * 10_000] * 3) + n * 2**32,
    ],
)
def test_indices_do_not_overflow(run_once, formula):
    @rw.kernel(threads=32)
    def kernel(n: int, y: rl.Output("i64", "rows", 1)):
        for i in rl.loop(y.shape[0]):
            rl.fill(y[i], formula(n, i, rl.where))

    for n in (3, 100_000):
        run_once(kernel, n, y := poisoned((4, 1), np.int64))
        assert y[:, 0].tolist() == [formula(n, i, lambda c, a, b: a if c else b) for i in range(4)]


def test_tiles_of_indices_do_not_overflow(run_once):
    @rw.kernel(threads=32)
    def kernel(n: int, m: int, y: rl.Output("i64", 2, 8)):
        rl.store((rl.coordinates(rl.full((8,), 0), 0) + rl.grid(1) + 1) * n, y[0])
        rl.store(rl.full((8,), m) * m, y[1])

    for n, m in [(3, 3), (2**29, 3), (3, 100_000)]:
        run_once(kernel, n, m, y := poisoned((2, 8), np.int64))
        assert y.tolist() == [[i * n for i in range(1, 9)], [m * m] * 8]


def test_a_position_or_a_count_that_would_wrap(tmp_path):
    @rw.kernel(threads=32, arch="gfx942")
    def kernel(x: rl.Input("i32", "size"), n: int, y: rl.Output("i32", 4)):
        total = rl.load(x.tile((n * n,), (4,)), padding=-1)
        for _ in rl.loop(0, n * n, n * n // 2 + 1):
            total += 100
        rl.store(total, y)

    x = np.arange(8, dtype=np.int32)
    kernel.save(tmp_path / "kernel.rock")
    for each in (kernel, rw.load(tmp_path / "kernel.rock")):
        assert each(x, 2).tolist() == [204, 205, 206, 207]
        assert each(x, 2**16).tolist() == [199] * 4
    assert kernel.variants[0](x, 30_000).tolist() == [199] * 4  # What fits stays in 32 bits.
    with pytest.raises(rw.ArgumentError, match="n = 65536"):
        kernel.variants[0](x, 2**16)


def test_the_simulator_reports_an_overflow_of_64_bits():
    @rw.kernel(threads=32)
    def kernel(n: int, y: rl.Output("f64", 1)):
        cube = n * n * n
        rl.fill(y, cube + 1)

    kernel(2**20, y := poisoned(1, np.float64))
    assert y[0] == 2.0**60
    line = inspect.currentframe().f_lineno - 5
    with pytest.raises(rw.SimulationError, match=f"^overflow: in arith.muli at .*test_scalars.py:{line},"):
        kernel(2**21, y)


@pytest.mark.parametrize("name", ["u8", "i8", "i32", "i64"])
def test_shifts_and_divisions_of_tiles(run_once, name):
    functions = [operator.lshift, operator.rshift, operator.floordiv, operator.mod]

    @rw.kernel(threads=32)
    def kernel(a: rl.Input(name, 4, 1), b: rl.Input(name, 8), n: int, y: rl.Output(name, 6, 4, 8)):
        left = rl.load(a.broadcast_to((4, 8)))
        for row, result in enumerate([f(left, rl.load(b, like=left)) for f in functions] + [left << n, left >> n]):
            rl.store(result, y[row])

    limits = np.iinfo(dtype := as_dtype(name).numpy)
    a = np.array([[limits.min], [limits.max], [0], [77]], dtype)
    b = np.array([0, 1, -1, limits.bits - 1, limits.bits, limits.bits + 1, 96, -64]).astype(dtype)
    run_once(kernel, a, b, 65537, y := poisoned((6, 4, 8), dtype))
    with np.errstate(all="ignore"):
        assert_array_equal(y, np.broadcast_arrays(*(f(a, b) for f in functions), 0 * a, np.where(a < 0, -1, 0)))


def test_shifts_and_divisions_of_scalars(run_once):
    @rw.kernel(threads=32)
    def kernel(x: rl.Input("f32", "size"), n: int, m: int, y: rl.Output("i64", 6, 1)):
        size = x.shape[0]
        for row, value in enumerate([n // m, n % m, 9 // size, 9 % size, n >> 40, -n >> m + 70]):
            rl.fill(y[row], value)

    run_once(kernel, np.zeros(0, np.float32), 5, 0, y := poisoned((6, 1), np.int64))
    assert y[:, 0].tolist() == [0, 0, 0, 0, 0, -1]
    run_once(kernel, np.zeros(2, np.float32), 5, -1, y)
    assert y[:, 0].tolist() == [-5, 0, 4, 1, 0, -1]


@pytest.mark.parametrize(
    ("source", "dest"), [("f32", "u8"), ("f16", "i8"), ("bf16", "i32"), ("f32", "i64"), ("f64", "i32")]
)
def test_casts_to_integers_saturate(run_once, source, dest):
    @rw.kernel(threads=32)
    def kernel(x: rl.Input(source, 12), y: rl.Output(dest, 12)):
        rl.store(rl.load(x), y)

    limits = np.iinfo(dtype := as_dtype(dest).numpy)
    values = [np.nan, np.inf, -np.inf, 300, -300, -0.9, 100.5, 6e4, limits.max, limits.max + 1, limits.min, -1]
    run_once(kernel, x := np.array(values, float).astype(as_dtype(source).numpy), y := poisoned(12, dtype))
    assert y.tolist() == [0] + [int(min(max(each, limits.min), limits.max)) for each in x[1:].astype(float).tolist()]
