"""Grids, loops, branches and printing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers


def test_loops_and_branches(run):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("f32", "m", 24), start: int, step: int, y: rl.Output("f32", 24)):
        total, tile = rl.full((24,), 0.0), None
        for row in rl.loop(start, x.shape[0], step):
            tile = rl.load(x[row])  # Names may be used again, as long as each trip sets them first.
            with rl.when(row % 2 == 1):
                for repeat in rl.loop(row):
                    total += tile * repeat
            with rl.when(~(row % 2 == 1)):
                for repeat in range(2):
                    total.assign(rl.maximum(total, tile) + repeat)
        rl.store(total, y)

    x = whole_numbers((9, 24))
    for start, step in [(0, 1), (1, 3), (20, 1), (0, 0), (0, -1)]:
        run(kernel, x, start, step, y := poisoned(24))
        total = np.zeros(24)
        for row in range(start, 9, step) if step > 0 else ():
            total = total + x[row] * sum(range(row)) if row % 2 else np.maximum(total, x[row]) + 1
        assert_array_equal(y, total)


def test_grid_of_three_axes(run_once):
    @rw.kernel(threads=32)
    def kernel(count: int, y: rl.Output("i32", "a", 3, "c", 1)):
        i, j, k = rl.grid(y.shape[0], 3, count - 1)
        rl.fill(y[i, j, k], 100 * i + 10 * j + k)

    for count in (6, 3, 1, -2):
        run_once(kernel, count, y := poisoned((2, 3, 5, 1), np.int32))
        i, j, k, _ = np.indices(y.shape)
        assert_array_equal(y, np.where(k < count - 1, 100 * i + 10 * j + k, 77))


@pytest.mark.parametrize(("persistent", "cluster"), [(False, 1), (True, 1), (True, 2)])
def test_tiles_visits_each_tile_once(run_once, persistent, cluster):
    @rw.kernel(threads=32, cluster=cluster)
    def kernel(x: rl.InOut("f32", "b", "m", "n")):
        for origin in rl.tiles(x.shape, (4, 8), persistent=persistent, group=2):
            rl.store(rl.full((4, 8), 1.0), x.tile(origin, (4, 8)), method="add")

    run_once(kernel, x := np.zeros((2, 19, 21), np.float32))
    assert_array_equal(x, np.ones_like(x))


def test_printf(arch, capfd):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("u8", 2, 3), scale: float):
        block = rl.grid(2)
        rl.printf("block %d: %.2f %x 100%%\n", block, scale, 255)
        with rl.when(block == 1):
            tile = rl.load(x)
            rl.printf("%d of %3d at %d, %g\n", rl.max(tile), tile, rl.coordinates(tile, 1), scale)

    kernel(x := np.arange(195, 201, dtype=np.uint8).reshape(2, 3), 0.5)
    expected = [f"block {block}: 0.50 ff 100%" for block in range(2)]
    expected += [f"{x[i].max()} of {value} at {j}, 0.5" for (i, j), value in np.ndenumerate(x)]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(expected)
    if arch == "sm_90a":
        assert kernel.binary
    else:
        with pytest.raises(rw.UnsupportedError, match="only in the simulator"):
            assert kernel.binary
