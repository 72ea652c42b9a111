"""What the partitioner stores and merges, and updates in place."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from support.fusion_fixtures import untouchable


def residual_layers(x, weights):
    for up, down in weights:
        x = x + rw.gelu(rw.rms_norm(x) @ up) @ down
    return rw.rms_norm(x)


def plan_of(function, layers):
    weights = [(untouchable(1024, 4096), untouchable(4096, 1024))] * layers
    with rw.simulate(multiprocessors=132):
        return rw.fuse(function).explain(untouchable(2048, 1024), weights)


def test_more_layers_need_no_more_distinct_kernels_and_no_more_workspace():
    six, twelve = plan_of(residual_layers, 6), plan_of(residual_layers, 12)
    assert set(six.kernels) == set(twelve.kernels) and six.workspace_bytes == twelve.workspace_bytes
    assert len(twelve.kernels) == 3 * 12 + 1
    assert len(set(twelve.kernels[3:])) == 3  # The first layer reads an f16 stream, and the others an f32 one.


def test_residual_layers_are_right(random):
    x, weights = random(5, 16), [(random(16, 24) / 4, random(24, 16) / 4) for _ in range(3)]
    erf, exact = np.vectorize(math.erf), x.astype(float)
    for up, down in weights:
        h = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-5) @ up
        exact = exact + 0.5 * h * (1 + erf(h / 2**0.5)) @ down
    expected = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-5)
    assert_allclose(rw.fuse(residual_layers)(x, weights), expected, 1e-4, 1e-5)


def test_every_library_kernel_can_be_traced_by_a_worker_and_cached():
    assert all(kernel._variants[0].source.key for kernel in plan_of(residual_layers, 1).kernels)


def schedulers(function, *shapes):
    with rw.simulate(multiprocessors=132):
        plan = rw.fuse(function).explain(*(untouchable(*shape) for shape in shapes))
    return [kernel.config.scheduler for kernel in plan.kernels]


def test_a_long_epilogue_of_a_large_matmul_is_a_kernel_of_its_own():
    def function(x, w):
        h = (x @ w).astype(x.dtype)
        return rw.sin(h) * rw.log(h) + rw.erf(h)

    assert schedulers(function, (8192, 64), (64, 8192)) == ["matmul", "pointwise"]
    assert schedulers(function, (64, 64), (64, 64)) == ["matmul"]


def test_a_sum_of_columns_does_not_read_its_producers_operands_twice():
    """One pass stores the elements and adds them up, unless their math is slow."""

    def function(a, b, c, activation=abs):
        product = activation(a * b * c).astype(a.dtype)
        return product, product.sum(0)

    arrays = [np.empty((8192, 4096), np.float16)] * 3
    with rw.simulate(multiprocessors=132):
        (kernel,) = rw.fuse(function).explain(*arrays).kernels
    assert kernel.ir().count("gpu.func") == 2 and "totals" not in kernel.ir()  # The second adds the parts.
    assert schedulers(lambda *x: function(*x, rw.erf), *[(8192, 4096)] * 3) == ["pointwise", "reduction"]


def write_row(cache, value, index):
    cache[:, 3] = value[:, 0]


def add_to_slices(cache, value, index):
    cache[1, 1::3] += 2
    cache[::-1, :2] = value[:, :2]


def write_rows(cache, value, index):
    cache[:, index] = value


def write_one_row(cache, value, index):
    cache[:, index[0]] = value[:, 0] * 2


def shift(cache, value, index):
    cache[:, 1:4] = cache[:, :3] + 0


def copy_rows_within(cache, value, index):
    cache[:, index] = cache[:, 4:7] + value


def read_before_and_after(cache, value, index):
    before = cache.sum(1) * 2
    cache[:, index] = value
    return before + cache.max(1)


def use_old_values_afterwards(cache, value, index):
    before = +cache
    cache[:, index] = value
    return before - cache


def multiply_around_an_update(cache, value, index):
    scores = value @ cache.mT
    cache[:, 2] = 0
    return scores + cache[:, :3, :1]


PARTIAL = [write_row, add_to_slices, write_rows, write_one_row, shift, copy_rows_within, read_before_and_after]


@pytest.mark.parametrize("function", [*PARTIAL, use_old_values_afterwards, multiply_around_an_update])
@pytest.mark.parametrize("index", [[5, 0, -1], [2, 6, 2]])
def test_updates_of_a_part(function, index):
    rng, index = np.random.default_rng(0), np.array(index)
    cache, value = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(8, 2, 4), (2, 3, 4)])
    ours, theirs = cache.copy().swapaxes(0, 1), cache.swapaxes(0, 1)
    assert_array_equal(rw.fuse(function)(ours, value, index), function(theirs, value, index))
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize("function", PARTIAL[:-1])
def test_an_update_of_a_part_writes_only_that(function):
    arguments = np.empty((2, 1 << 14, 64), np.float16), untouchable(2, 3, 64), np.zeros(3, np.int64)
    plan = rw.fuse(function).explain(*arguments)
    assert max(kernel.group.length for kernel in plan._compiled.kernels) <= arguments[0].size // 5
    assert plan.workspace_bytes < 1 << 17


def test_a_row_out_of_range_is_an_error():
    for index in ([8], [0, 8]):
        with pytest.raises(rw.SimulationError, match="out of range"):
            rw.fuse(write_rows)(np.zeros((2, 8, 4)), np.zeros((2, len(index), 4)), np.array(index))


SETTINGS = {"offset": 1.0}


@rw.kernel(threads=64)
def scale_and_count(x: rl.Input("f32", "n"), factor: float, count: rl.InOut("f32", "n"), y: rl.Output("f32", "n")):
    start = rl.grid(rl.ceil_div(x.shape[0], 64)) * 64
    rl.store(rl.load(x.tile((start,), (64,))) * factor + SETTINGS["offset"], y.tile((start,), (64,)))
    rl.store(rl.load(count.tile((start,), (64,))) + 1, count.tile((start,), (64,)))


def test_a_kernel_joins_a_fusion(random, monkeypatch):
    function = rw.fuse(lambda x, factor, count: scale_and_count(x[::2] * 2, factor, count) + count)
    x, count = random(200), np.zeros(100, np.float32)
    assert_allclose(function(x, 3.0, count), x[::2] * 6 + 2, 1e-6, 1e-6)
    monkeypatch.setitem(SETTINGS, "offset", 10.0)
    assert_allclose(function(x, 0.5, count), x[::2] + 12, 1e-6, 1e-6)
    assert_array_equal(count, 2)
