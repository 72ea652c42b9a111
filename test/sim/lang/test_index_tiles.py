"""Tiles that are as wide as an index, and indices that become elements of narrower tiles."""

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.base.dtypes import as_dtype
from sim.lang.arrays import poisoned

C = np.arange(4)
DATA = np.int32([7, -3, 0, 2])


def updated(c, n, data):
    c += 1
    return c * n * n


def updated_by_a_view(c, n, data):
    c.reshape(2, 2).assign(n)
    return c * n


def grown_in_a_loop(c, n, data):
    for _ in rl.loop(5):
        c += n * 5000
    return c


def read_ahead_of_an_update(c, n, data):
    product = rl.full(c, 0)
    for _ in rl.loop(2):
        product.assign(c * n)
        c.assign(n)
    return product


def updated_in_a_branch(c, n, data):
    with rl.when(n > 0):
        c.assign(-n)
    return rl.minimum(c, 5) * n


def chosen(c, n, data):
    def larger(left, right):
        wins = left[0] > right[0]
        return rl.where(wins, left[0], right[0]), rl.where(wins, left[1], right[1])

    return rl.reduce((-data, c), 0, larger, (-(2**31), 0))[1] * n * n


# A kernel's formula, its value, and whether small numbers may stay in 32 bits.
CASES = {
    "updated": (updated, lambda n: (C + 1) * n * n, True),
    "updated by a view": (updated_by_a_view, lambda n: n * n, True),
    "grown in a loop": (grown_in_a_loop, lambda n: C + 25_000 * n, False),
    "read ahead of an update": (read_ahead_of_an_update, lambda n: n * n, False),
    "updated in a branch": (updated_in_a_branch, lambda n: -n * n, False),
    "full": (lambda c, n, data: rl.full(c, n) * n, lambda n: n * n, True),
    "with data": (lambda c, n, data: (c + data) * n * n, lambda n: (C + DATA) * n * n, False),
    "with bytes": (lambda c, n, data: (c + data.astype("i8")) * n * n, lambda n: (C + DATA) * n * n, True),
    "max": (lambda c, n, data: rl.max(c) * n * n, lambda n: 3 * n * n, True),
    "sum": (lambda c, n, data: rl.sum(c * 5000 * n), lambda n: 30_000 * n, True),
    "prod": (lambda c, n, data: rl.prod(rl.where(c < 2, n, 1)), lambda n: n * n, False),
    "chosen": (chosen, lambda n: n * n, True),
    "combined": (
        lambda c, n, data: rl.reduce((rl.where(c < 2, n, 1),), 0, lambda a, b: (a[0] * b[0],), (1,))[0],
        lambda n: n * n,
        False,
    ),
    "a large number": (lambda c, n, data: rl.maximum(c * 2**33, 2**32), lambda n: np.maximum(C << 33, 2**32), False),
    "its dtype": (lambda c, n, data: data.astype(c.dtype) * n * n, lambda n: DATA.astype(int) * n * n, False),
    "abs": (lambda c, n, data: c + abs(-n) * abs(n), lambda n: C + n * n, True),
}


@pytest.mark.parametrize("name", CASES)
def test_all_variants_give_one_value(run_once, name):
    formula, expected, stays_narrow = CASES[name]

    @rw.kernel(threads=32)
    def kernel(x: rl.Input("i32", 4), n: int, y: rl.Output("i64", 4)):
        data = rl.load(x)
        rl.store(formula(rl.coordinates(data, 0), n, data).like(data), y)

    run_once(kernel, DATA, 100_000, y := poisoned(4, np.int64))
    assert (y == expected(100_000)).all()
    if stays_narrow:
        assert (kernel.variants[0](DATA, 3) == expected(3)).all()
        with pytest.raises(rw.ArgumentError, match="n = 100000"):
            kernel.variants[0](DATA, 100_000)


@pytest.mark.parametrize(
    ("dtype", "formula", "fits", "too_large"),
    [
        ("i32", lambda x, n: rl.maximum(x, n), -(2**40), 2**31),
        ("i8", lambda x, n: rl.minimum(n, x), 1000, -129),
        ("i32", lambda x, n: rl.where(x > 0, x, n), -(2**31), 2**32),
        ("u8", lambda x, n: rl.full(x, n), 255, -1),
    ],
)
def test_the_simulator_reports_an_index_that_a_tile_cannot_hold(dtype, formula, fits, too_large):
    @rw.kernel(threads=32)
    def kernel(x: rl.Input(dtype, 4), n: int, y: rl.Output("i64", 4)):
        rl.store(formula(rl.load(x), n), y)

    x = np.arange(4, dtype=as_dtype(dtype).numpy)
    assert kernel(x, fits).tolist() == {255: [255] * 4, -(2**31): [fits, 1, 2, 3]}.get(fits, [0, 1, 2, 3])
    with pytest.raises(rw.SimulationError, match=rf"(?s)^overflow: .*test_index_tiles.py:\d+.*does not fit {dtype}"):
        kernel(x, too_large)


def test_sums_wrap_and_a_branch_that_is_not_taken_reports_nothing():
    @rw.kernel(threads=32)
    def kernel(n: int, y: rl.Output("i32", 4)):
        total = rl.full((4,), 0)
        total += n * n
        with rl.when(n < 1000):
            total.assign(n * n)
        for _ in rl.loop(n, 1000):
            total.assign(n * n * 2)
        rl.store(total, y)

    kernel(100_000, y := poisoned(4, np.int32))
    assert y.tolist() == [10**10 % 2**32] * 4
