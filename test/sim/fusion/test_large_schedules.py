"""The schedules that only arrays of many millions of elements get. Lower limits bring them to small ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise.kernels.pointwise import family as pointwise
from rockwise.kernels.reduction import choice
from support.sweeps import sampled


@pytest.fixture(autouse=True)
def lower_limits(monkeypatch):
    for name, limit in (("_LARGE", 1), ("_BUSY_THREADS", 256), ("_LONG_COLUMNS", 256), ("_WIDE_ROWS", 128)):
        monkeypatch.setattr(choice, name, limit)
    for name in ("LONG", "_BEYOND_THE_CACHE"):
        monkeypatch.setattr(pointwise, name, 100)


def run(function, x, arch):
    with rw.simulate(arch, multiprocessors=4) as simulation:
        return rw.fuse(function)(x), simulation.launches[0].kernel.config


TRANSPOSES = [
    ("short runs", "sm_90a", (260, 17, 5), (1, 0, 2), (8, 256)),
    ("short runs in a batch", "gfx942", (2, 130, 40, 8), (0, 2, 1, 3), (8, 1024)),
    ("ragged lines", "gfx942", (2601, 40), (1, 0), (32, 256)),
    ("ragged lines of vectors", "sm_90a", (264, 72), (1, 0), (64, 256)),
    ("a side of 65", "gfx1201", (1200, 65), (1, 0), (96, 64)),
    ("odd sides", "sm_90a", (131, 3, 71), (2, 1, 0), (32, 256)),
]


@pytest.mark.parametrize(("name", "arch", "shape", "axes", "tile"), sampled(TRANSPOSES, "short runs", "ragged lines"))
def test_transposes(random, name, arch, shape, axes, tile):
    x = random(*shape).astype(np.float16)
    found, config = run(lambda x: rw.ascontiguousarray(rw.permute_dims(x, axes)), x, arch)
    assert_array_equal(found, x.transpose(axes))
    assert config.tile == tile


ROWS = [
    ("a thread for each row", "sm_90a", (20, 2080), 0, (256, 1)),
    ("long odd columns", "gfx942", (300, 131), 0, (128, 2)),
    ("short odd rows", "gfx942", (500, 45), 1, (8, 16)),
    ("rows of 38 vectors", "sm_90a", (150, 152), 1, (16, 8)),
]


@pytest.mark.parametrize(("name", "arch", "shape", "axis", "threads"), sampled(ROWS, "short odd rows"))
def test_statistics(random, name, arch, shape, axis, threads):
    x = random(*shape)
    (variance, mean), config = run(lambda x: rw.var_mean(x, axis, correction=0), x, arch)
    assert_allclose(variance, x.var(axis, dtype=np.float64), rtol=1e-5)
    assert_allclose(mean, x.mean(axis, dtype=np.float64), atol=1e-6)
    assert config.threads_along == threads
    powers = np.exp(x.astype(np.float64))
    assert_allclose(run(lambda x: rw.softmax(x, axis), x, arch)[0], powers / powers.sum(axis, keepdims=True), rtol=1e-5)


def test_lanes_that_store_neighbours_need_no_lds():
    with rw.simulate("sm_90a", multiprocessors=4):
        (kernel,) = rw.fuse(lambda x: rw.softmax(x, 1)).explain(np.empty((3, 16, 1001), np.float16)).kernels
    assert kernel.config.threads_along == (256, 1) and "workgroup" not in kernel.ir("target")


def test_a_transpose_of_single_elements_has_no_bank_conflicts(random):
    x = random(129, 131).astype(np.float16)
    with rw.simulate("sm_90a") as simulation:
        assert_array_equal(rw.fuse(lambda x: rw.ascontiguousarray(x.T))(x), x.T)
    assert simulation.launches[0].bank_conflicts == 0
