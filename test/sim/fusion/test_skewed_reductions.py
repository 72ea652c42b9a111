"""Large reductions along an odd stride, which read vectors that start before their rows."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rockwise as rw
from rockwise.kernels.reduction import choice
from support.sweeps import sampled


@pytest.fixture(autouse=True)
def lower_limit(monkeypatch):
    monkeypatch.setattr(choice, "_LARGE", 1)


def run(function, *arrays, arch="sm_90a", multiprocessors=1):
    with rw.simulate(arch, multiprocessors=multiprocessors) as simulation:
        return rw.fuse(function)(*arrays), simulation.launches[0].kernel


SUMS = [
    ("two bands in each of three runs", "sm_90a", np.float16, (3, 90, 301)),
    ("a band of the most rows", "gfx942", np.float16, (2, 67, 249)),
    ("a row more than fits", "sm_80", np.float16, (2, 104, 250)),
    ("columns that blocks share", "gfx942", np.float16, (1, 1030, 37)),
    ("four bytes", "gfx1201", np.float32, (2, 97, 131)),
    ("short runs", "sm_90a", np.float16, (11, 120, 23)),
    ("bytes", "sm_90a", np.int8, (3, 129, 75)),
]


@pytest.mark.parametrize(
    ("name", "arch", "dtype", "shape"), sampled(SUMS, "two bands in each of three runs", "columns that blocks share")
)
def test_sums(random, name, arch, dtype, shape):
    x = (random(*shape) * 20).astype(dtype)
    found, kernel = run(lambda x: x.astype("f32").sum(1), x, arch=arch)
    assert_allclose(found, x.sum(1, dtype=np.float64), atol=2e-3)
    assert kernel.config.vector[0] >= 4 and (kernel.config.is_split or name != "columns that blocks share")


def test_what_lies_beside_a_slice_stays_out_of_its_statistics(random):
    whole = np.full((2, 3, 331, 59), np.nan, np.float16)
    x = whole[:, :2, 1:, 8:-2]
    x[...] = random(*x.shape)
    (variance, mean), kernel = run(lambda y: rw.var_mean(y[:, :2, 1:, 8:-2].astype("f32"), 2, correction=0), whole)
    assert_allclose(variance, x.var(2, dtype=np.float64), rtol=1e-5)
    assert_allclose(mean, x.mean(2, dtype=np.float64), atol=1e-6)
    assert kernel.config.vector[0] >= 4


def test_other_arrays_take_part_and_the_result_is_updated_once(random):
    def update(totals, x, y, weights):
        totals += (x * y * weights[:, None]).sum(0)

    totals, x, y, weights = random(333), random(90, 333).astype(np.float16), random(90, 333), random(90)
    expected = totals + (x.astype(np.float64) * y * weights[:, None]).sum(0)
    _, kernel = run(update, totals, x, y, weights)
    assert_allclose(totals, expected, atol=1e-4)
    assert kernel.config.vector[0] >= 4


@pytest.mark.long
def test_the_first_of_equal_maxima_wins(random):
    x = np.round(random(2, 330, 57)).astype(np.float16)
    found, kernel = run(lambda x: rw.argmax(x, 1), x)
    assert_array_equal(found, x.argmax(1))
    assert kernel.config.vector[0] >= 4


@pytest.mark.parametrize("other", sampled(["one for each row", "another stride"], "one for each row"))
def test_arrays_that_lie_otherwise_keep_their_rows(random, other):
    x, y = random(90, 301), random(301) if other == "one for each row" else random(90, 303)[:, :301]
    found, _ = run(lambda x, y: (x * y).sum(0), x, y)
    assert_allclose(found, (x.astype(np.float64) * y).sum(0), atol=1e-4)


def test_the_gaps_of_a_view_are_not_read(random):
    x = random(100, 331).astype(np.float16)[:, :301]
    assert_allclose(run(lambda x: x.astype("f32").sum(0), x)[0], x.sum(0, dtype=np.float64), atol=1e-4)


@pytest.mark.long
def test_many_reductions_do_not_spill():
    fused = rw.fuse(lambda x: (x.var(0), x.argmax(0), rw.logsumexp(x, 0), x.prod(0)))
    with rw.simulate("sm_90a", multiprocessors=132):
        kernels = fused.explain(np.empty((4099, 4101), np.float16)).kernels
    assert not any(kernel.resources.spill_bytes for kernel in kernels)


def test_only_the_last_columns_are_read_by_elements():
    with rw.simulate("sm_90a", multiprocessors=1):
        (kernel,) = rw.fuse(lambda x: x.sum(1)).explain(np.empty((40, 100, 481), np.float16)).kernels
    loads = re.findall(r"ld\.global\S*", kernel.asm)
    assert sum(".v4." not in x for x in loads) == 8 < len(loads)
