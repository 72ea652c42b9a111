import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers

METHODS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def every_method(dtype, in_lds):
    methods = [*list(METHODS)[: 6 if np.dtype(dtype).kind in "iu" else 3], "exchange", "compare_and_swap"]

    @rw.kernel(threads=64)
    def kernel(
        x: rl.Input(dtype, 40), memory: rl.InOut(dtype, len(methods), 40), old: rl.Output(dtype, len(methods), 40)
    ):
        target = rl.load_shared(memory) if in_lds else memory
        for row, method in enumerate(methods):
            options = {"expected": 3} if method == "compare_and_swap" else {}
            rl.store(rl.atomic(rl.load(x), target[row], method=method, **options), old[row])
        if in_lds:
            rl.store(target, memory)

    return methods, kernel


@pytest.mark.parametrize(
    ("dtype", "in_lds"),
    [(np.int32, False), (np.uint64, True), (np.float16, False), (ml_dtypes.bfloat16, True), (np.float64, False)],
)
def test_every_method_gives_the_old_values(run, dtype, in_lds):
    methods, kernel = every_method(dtype, in_lds)
    x, before = (whole_numbers(shape, np.int64, -4, 5).astype(dtype) for shape in (40, (len(methods), 40)))
    run(kernel, x, memory := before.copy(), old := poisoned(before.shape, dtype))
    assert (old == before).all()
    functions = METHODS | {"exchange": lambda a, b: b, "compare_and_swap": lambda a, b: np.where(a == 3, b, a)}
    for method, found, first in zip(methods, memory, before, strict=True):
        assert (found == functions[method](first, x)).all(), method


@pytest.mark.parametrize("arch_name", ["sm_80", "sm_120", "gfx908", "gfx950", "gfx1100"])
def test_the_back_ends_take_every_method(arch_name):
    for dtype, in_lds in [(ml_dtypes.bfloat16, False), (np.float32, True)]:
        assert len(every_method(dtype, in_lds)[1].for_arch(arch_name).binary) > 1000


def test_tickets_are_distinct(run):
    @rw.kernel(threads=64)
    def kernel(bins: rl.Input("i32", "n"), counts: rl.InOut("i32", 5), tickets: rl.Output("i32", "n")):
        start = rl.grid(rl.ceil_div(bins.shape[0], 128)) * 128
        found = rl.atomic(1, counts, rl.load(bins.tile((start,), (128,)), padding=5), method="add")
        rl.store(found, tickets.tile((start,), (128,)))

    bins = whole_numbers(300, np.int32, 0, 5)
    run(kernel, bins, counts := np.zeros(5, np.int32), tickets := poisoned(300, np.int32))
    assert (counts == np.bincount(bins)).all()
    assert all(sorted(tickets[bins == each]) == list(range(count)) for each, count in enumerate(counts))


def test_rows_and_copies_count_once(run):
    @rw.kernel(threads=128)
    def kernel(
        x: rl.Input("f32", 8, 32),
        rows: rl.Input("i32", 8),
        y: rl.InOut("f32", 4, 32),
        sums: rl.InOut("f32", 8, 1),
        z: rl.Output("f32", 8, 32),
    ):
        tile = rl.load(x)
        rl.atomic(tile, y, rl.load(rows)[:, None], method="add")
        rl.atomic(tile, y.take(rl.load(rows)), method="add")
        rl.store(tile + rl.atomic(rl.sum(tile), sums, method="add"), z)

    x, rows, before = whole_numbers((8, 32)), np.int32([0, 3, 3, -1, 9, 1, 0, 0]), whole_numbers((8, 1))
    run(kernel, x, rows, y := np.zeros((4, 32), np.float32), sums := before.copy(), z := poisoned((8, 32)))
    expected = np.zeros_like(y)
    np.add.at(expected, rows[rows < 4], 2 * x[rows < 4])
    assert (y == expected).all() and (sums == before + x.sum(1, keepdims=True)).all() and (z == x + before).all()


def test_blocks_take_their_work_from_a_counter(run):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("f32", "m", 64), counter: rl.InOut("i32", 1), y: rl.Output("f32", "m", 64)):
        rl.grid(x.shape[0])
        rl.store(rl.atomic(1, counter, method="add"), ticket := rl.shared((1,), "i32"))
        row = rl.load_scalar(ticket)
        rl.store(-rl.load(x[row]), y[row])

    run(kernel, x := whole_numbers((7, 64)), np.zeros(1, np.int32), y := poisoned((7, 64)))
    assert (y == -x).all()
