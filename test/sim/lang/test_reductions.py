"""`blockwise_broadcast_reduce`, by its results."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.ir.dialect import rock
from rockwise.layout.tiles import blocked, spread
from sim.lang.arrays import poisoned, whole_numbers
from sim.lang.distributions import with_copies


@pytest.mark.parametrize(
    ("threads", "rows", "partials"), [(256, 64, 4), (64, 16, 4), (256, 48, 16), (20, 3, 20), (64, 96, 2)]
)
def test_rows_and_partials(run, threads, rows, partials):
    """A row's partials lie in neighbouring lanes, which shuffle; and then as far apart as they can, which needs LDS."""
    shape, grid = (rows, 2 * partials), (threads // partials, partials)

    @rw.kernel(threads=threads)
    def kernel(x: rl.Input("f32", *shape), y: rl.Output("f32", 2, *shape)):
        for number, order in enumerate([(0, 1), (1, 0)]):
            tile = rl.load(x, layout=blocked(shape, threads, grid, (1, 2), order), padding=9)
            rl.store(rl.sum(tile, 1).like(tile), y[number])

    run(kernel, x := whole_numbers(shape), y := poisoned((2, *shape)))
    assert_array_equal(y, np.broadcast_to(x.sum(1, keepdims=True), y.shape))


def test_max_then_sum_of_65_negative_values(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", 65), y: rl.Output("f32", 2, 65)):
        tile = rl.load(x)
        rl.store((top := rl.max(tile)).like(tile), y[0])
        rl.store(rl.sum(tile - top).like(tile), y[1])

    run(kernel, -np.arange(1, 66, dtype=np.float32), y := poisoned((2, 65)))
    assert_array_equal(y, [[-1] * 65, [-64 * 65 / 2] * 65])


@pytest.mark.parametrize("shape", [(300,), (7, 45), (3, 10, 12), (2, 3, 5, 8)])
def test_every_axis(run, shape):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", *shape), y: rl.Output("f32", len(shape), *shape)):
        tile = rl.load(x)
        for axis in range(len(shape)):
            rl.store(rl.sum(tile, axis).like(tile), y[axis])

    run(kernel, x := whole_numbers(shape), y := poisoned((len(shape), *shape)))
    assert_array_equal(y, [np.broadcast_to(x.sum(axis, keepdims=True), shape) for axis in range(len(shape))])


def _every_method(run, x, result):
    """The layout has padding, and each row spans waves, so every identity is used."""
    layout = blocked(x.shape, 128, (1, 128), (1, 1))

    @rw.kernel(threads=128)
    def kernel(x: rl.Input(x.dtype, *x.shape), y: rl.Output(result, 6, x.shape[0])):
        tile = rl.load(x, layout=layout)
        results = [rl.sum(tile), rl.prod(tile), rl.max(tile), rl.min(tile)]
        for row, each in enumerate([*results, rl.max(tile, ignore_nan=True), rl.min(tile, ignore_nan=True)]):
            rl.store(each.reshape(-1), y[row])

    run(kernel, x, y := poisoned((6, len(x)), result))
    wide = x.astype(result)
    with np.errstate(invalid="ignore"):
        methods = (np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin)
        assert_array_equal(y, [method.reduce(wide, 1, dtype=result) for method in methods])
    return y


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_every_method_on_floats(run, dtype):
    x = np.random.default_rng(0).choice([-2, -1, -0.5, 0.5, 1, 2], (5, 70)).astype(dtype)
    x[0], x[1], x[2, 66], x[3] = -0.0, -np.abs(x[1]), np.nan, np.nan
    y = _every_method(run, x, np.float64 if dtype is np.float64 else np.float32)
    assert np.signbit(y[0, 0])


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_every_method_on_integers(run, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (4, 70), dtype) | 1
    x[0], x[1] = limits.min, limits.max
    _every_method(run, x, np.int64 if dtype is np.int64 else np.int32)


def _welford(left, right):
    (count, mean, squares), (other_count, other_mean, other_squares) = left, right
    share, step = other_count / rl.maximum(count + other_count, 1), other_mean - mean
    return count + other_count, mean + step * share, squares + other_squares + step * step * count * share


def _argmax(left, right):
    (value, index), (other, other_index) = left, right
    wins = (value > other) | ((value == other) & (index < other_index))
    return rl.where(wins, value, other), rl.where(wins, index, other_index)


def _online_softmax(left, right):
    top = rl.maximum(left[0], right[0])
    shift = rl.where(top == -math.inf, 0, top)
    return top, left[1] * rl.exp(left[0] - shift) + right[1] * rl.exp(right[0] - shift)


@pytest.mark.parametrize("axis", [0, 1])
def test_tuples(run, axis):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", 6, 100), y: rl.Output("f32", 3, 6, 100)):
        tile = rl.load(x)
        count, _, squares = rl.reduce((rl.full(tile, 1, "i32"), tile, rl.full(tile, 0)), axis, _welford, (0, 0, 0))
        _, index = rl.reduce((tile, rl.coordinates(tile, axis)), axis, _argmax, (-math.inf, 2**31 - 1))
        top, total = rl.reduce((tile, rl.full(tile, 1)), axis, _online_softmax, (-math.inf, 0))
        for number, each in enumerate([squares / count, index, rl.exp(tile - top) / total]):
            rl.store(each.like(tile), y[number])

    run(kernel, x := whole_numbers((6, 100), low=990, high=1010), y := poisoned((3, 6, 100)))
    wide = x.astype(np.float64)
    weights = np.exp(wide - wide.max(axis, keepdims=True))
    assert_allclose(y[0], np.broadcast_to(wide.var(axis, keepdims=True), x.shape), rtol=1e-4)
    assert_array_equal(y[1], np.broadcast_to(x.argmax(axis, keepdims=True), x.shape))
    assert_allclose(y[2], weights / weights.sum(axis, keepdims=True), rtol=1e-5)


def test_tuples_of_bytes_and_bools(run):
    @rw.kernel(threads=128, cluster=2)
    def kernel(x: rl.Input("u8", 2, 100), top: rl.Output("u8", 2, 1), found: rl.Output("bool", 2, 1)):
        tile = rl.load(x, layout=blocked((2, 100), 128, (1, 128), (1, 1)))
        combine = lambda a, b: (rl.maximum(a[0], b[0]), a[1] | b[1])  # noqa: E731
        results = rl.reduce((tile, tile == 255), 1, combine, (0, False), across_cluster=True)
        with rl.when(rl.cluster_rank() == 0):
            rl.store(results[0], top)
            rl.store(results[1], found)

    x = whole_numbers((2, 100), np.uint8, 0, 250)
    x[1, 90] = 255
    run(kernel, x, top := poisoned((2, 1), np.uint8), found := np.array([[True], [False]]))
    assert_array_equal(top, x.max(1, keepdims=True))
    assert_array_equal(found, [[False], [True]])


def test_second_output_has_its_own_distribution(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", 24, 32), y: rl.Output("f32", 24, 32), z: rl.Output("f32", 24, 1)):
        tile, dest, extra = rl.load(x), rl.load(x, layout=spread((24, 32), 128, 2, 0)), rl.full((24, 1), 0.0)
        rock.blockwise_broadcast_reduce(tile._value, dest._value, extra._value, axis=1)
        rl.store(dest, y)
        rl.store(extra, z)

    run(kernel, x := whole_numbers((24, 32)), y := poisoned((24, 32)), z := poisoned((24, 1)))
    assert_array_equal(z, x.sum(1, keepdims=True))
    assert_array_equal(y, np.broadcast_to(z, x.shape))


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx942", "mfma_16x16x16_f16"),
        ("gfx942", "mfma_32x32x8_f16"),
        ("gfx1100", "wmma"),
        ("gfx1201", "wmma"),
        ("sm_80", "mma"),
        ("sm_90a", "wgmma"),
        ("sm_80", "fma"),
    ],
)
def test_accumulators(run_once, arch, instruction):
    @rw.kernel(threads=256, arch=arch)
    def kernel(a: rl.Input("f16", 64, 16), b: rl.Input("f16", 16, 64), y: rl.Output("f32", 64, 64)):
        sums = rl.accumulator((64, 64), "f16", instruction=instruction)
        rl.gemm(*rl.prefetch_operands(sums, a, b, depth=1), sums)
        rl.store(rl.sum(sums, 0) + 3 * rl.sum(sums, 1).like(sums) + rl.max(sums, 1), y)

    a, b = (whole_numbers(shape, np.float16, -8, 8, seed) for seed, shape in enumerate([(64, 16), (16, 64)]))
    run_once(kernel, a, b, y := poisoned((64, 64)))
    c = a.astype(np.float64) @ b.astype(np.float64)
    assert_array_equal(y, c.sum(0) + 3 * c.sum(1, keepdims=True) + c.max(1, keepdims=True))


def test_copies_count_once(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", 5, 13), y: rl.Output("f32", 2, 1, 13), total: rl.Output("f32", 2, 1, 1)):
        for number in range(2):
            tile = rl.load(x, layout=with_copies(blocked((5, 13), 32, (4, 8), (1, 1)), 128, 4, bool(number)))
            rl.store(columns := rl.sum(tile, 0), y[number])
            rl.store(rl.sum(columns, 1), total[number])

    run(kernel, x := whole_numbers((5, 13)), y := poisoned((2, 1, 13)), total := poisoned((2, 1, 1)))
    assert_array_equal(y, [[x.sum(0)]] * 2)
    assert_array_equal(total.ravel(), [x.sum()] * 2)


def test_in_a_loop(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", 2, "n"), y: rl.Output("f32", 2, 1)):
        total = rl.full((2, 1), 0.0)
        for start in rl.loop(0, x.shape[1], 128):
            total += rl.sum(rl.load(x.tile((0, start), (2, 128))))
        rl.store(total, y)

    run(kernel, x := whole_numbers((2, 500)), y := poisoned((2, 1)))
    assert_array_equal(y, x.sum(1, keepdims=True))


def test_across_a_cluster(run_once):
    @rw.kernel(threads=128, cluster=4)
    def kernel(x: rl.Input("f32", "m", 800), y: rl.Output("f32", "m", 800)):
        first, column = rl.grid(rl.ceil_div(x.shape[0], 6)) * 6, rl.cluster_rank() * 200
        for row in rl.loop(first, first + 6, 2):
            tile = rl.load(x.tile((row, column), (2, 200)))
            tile -= rl.max(tile, across_cluster=True)
            rl.store(tile + rl.sum(tile, across_cluster=True), y.tile((row, column), (2, 200)))

    run_once(kernel, x := whole_numbers((11, 800), high=5000), y := poisoned((11, 800)))
    shifted = x - x.max(1, keepdims=True)
    assert_array_equal(y, shifted + shifted.sum(1, keepdims=True))


def _row_sums(lanes):
    @rw.kernel(threads=256)
    def kernel(x: rl.Input("f32", 8, 512), y: rl.Output("f32", 8, 512)):
        tile = rl.load(x, layout=blocked((8, 512), 256, (256 // lanes, lanes), (1, 2)))
        rl.store(tile - rl.sum(tile), y)

    return kernel


def test_a_line_in_one_wave_needs_no_lds(arch):
    text = _row_sums(64 if arch == "gfx942" else 32).ir("threadwise")
    assert ("amdgpu.dpp" if arch == "gfx942" else "gpu.shuffle") in text
    assert "workgroup" not in text
    assert "barrier" not in text


def test_waves_exchange_one_value_each_and_then_never_branch(arch):
    kernel, waves = _row_sums(256), 4 if arch == "gfx942" else 8
    before, after = kernel.ir("loops").split("rock.lds_barrier")
    assert ("amdgpu.dpp" if arch == "gfx942" else "gpu.shuffle") in before
    assert f"memref<{8 * waves}xf32, #gpu.address_space<workgroup>>" in before
    assert "scf.if" not in after
    reads = [line for line in after.splitlines() if "load" in line and "workgroup" in line]
    assert reads
    assert all("vector<4xf32>" in line for line in reads)
