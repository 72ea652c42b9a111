"""Views of arrays with run-time sizes and any strides."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.layout.builders import BottomUpBuilder, TopDownBuilder
from sim.lang.arrays import poisoned, whole_numbers


@rw.kernel(threads=64)
def transpose(x: rl.Input("f32", "m", "n"), y: rl.Output("f32", "n", "m")):
    for row, column in rl.tiles(x.shape, (16, 32)):
        staged = rl.load_shared(x.tile((row, column), (16, 32)))
        rl.store(rl.load(staged.T), y.tile((column, row), (32, 16)))


@pytest.mark.parametrize("index", [np.s_[:, :], np.s_[1:38, 3:], np.s_[::-2, ::3], np.s_[:0], np.s_[:1, :1]], ids=str)
def test_transpose_of_any_strides(run, index):
    x = whole_numbers((40, 72))[index]
    around = poisoned((x.shape[1] + 2, x.shape[0] + 4))
    run(transpose, x, around[1:-1, :-4])
    assert_array_equal(around, np.pad(x.T, [(1, 1), (0, 4)], constant_values=np.nan))


def test_views_with_run_time_sizes(run_once):
    def views(x):
        a, b, c = x.shape
        return [
            x.permute(2, 0, 1).reshape(c, a * b),
            x.reshape((a * b, c)).T,
            x[1].T,
            x[-1],
            x[a],
            x[a - 2, 1].broadcast_to((b, c)),
            x[0].reshape(-1).broadcast_to((2, b * c)),
            x.tile((1, -1, 2), (4, 4)).tile((1, 1), (8, 8)),
        ]

    @rw.kernel(threads=64)
    def kernel(x: rl.Input("f32", "a", "b", "c"), y: rl.Output("f32", 8, 16, 16)):
        for number, view in enumerate(views(x)):
            rl.store(rl.load(view.tile((0, 0), (16, 16)), padding=-99), y[number])

    for x in (whole_numbers((3, 5, 8)), whole_numbers((7, 4, 3)).T):
        run_once(kernel, x, y := poisoned((8, 16, 16)))
        _, b, c = x.shape
        expected = [x.transpose(2, 0, 1).reshape(c, -1), x.reshape(-1, c).T, x[1].T, x[-1], x[0, :0]]
        expected += [np.tile(x[1, 1], (b, 1)), np.tile(x[0].ravel()[:16], (2, 1)), x[1, :3, 3:6]]
        for found, part in zip(y, expected, strict=True):
            assert_array_equal(found, np.pad(part, [(0, 16 - size) for size in part.shape], constant_values=-99))


def test_views_of_register_tiles(run):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("f32", 4, 6, 10), bias: rl.Input("f32", 10), y: rl.Output("f32", 10, 24)):
        tile = rl.load(x)
        tile += rl.load(bias, like=tile) + rl.load(bias) * rl.coordinates(tile, 1)
        rl.store(tile.permute(2, 0, 1).reshape(10, -1) + tile.reshape((24, 10)).T, y)

    run(kernel, x := whole_numbers((4, 6, 10)), bias := whole_numbers(10), y := poisoned((10, 24)))
    assert_array_equal(y, 2 * (x + bias + bias * np.arange(6)[:, None]).reshape(24, 10).T)


def test_arrays_without_axes(run_once):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("f32", "n"), scale: rl.Input("f32"), y: rl.Output("f32")):
        rl.store(rl.sum(rl.load(x.tile((0,), (128,))) * rl.load(scale)), y)

    for x in (whole_numbers(100), whole_numbers(0)):
        run_once(kernel, x, np.array(3, np.float32), y := poisoned(()))
        assert y == 3 * x.sum()


def test_arrays_of_static_size_zero(run_once):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input("f32", 3, 0), y: rl.Output("f32", 3, 1)):
        rl.store(rl.sum(rl.load(x.tile((0, 0), (3, 8)))), y)

    run_once(kernel, whole_numbers((3, 0)), y := poisoned((3, 1)))
    assert_array_equal(y, np.zeros((3, 1)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_atomics(run, dtype):
    @rw.kernel(threads=64)
    def kernel(x: rl.Input(dtype, "m", 20), total: rl.InOut(dtype, 20), top: rl.InOut(dtype, 20)):
        row = rl.grid(rl.ceil_div(x.shape[0], 4)) * 4
        tile = rl.load(x.tile((row, 0), (4, 20)))
        rl.store(tile, total.broadcast_to((4, 20)), method="add")
        rl.store(rl.max(tile, 0).reshape(20), top, method="max")

    x = whole_numbers((12, 20), dtype, high=5)
    run(kernel, x, total := np.ones(20, dtype), top := np.full(20, -9, dtype))
    assert_array_equal(total, x.sum(0) + 1)
    assert_array_equal(top, np.maximum(x.max(0), -9))


def test_update_in_place_with_a_barrier(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.InOut("f32", 16, 16)):
        rl.store(tile := rl.load(x) + 1, x)
        rl.barrier()
        tile -= 2 * rl.load(x.T, like=tile)
        rl.barrier()
        rl.store(tile, x)

    before = whole_numbers((16, 16))
    run(kernel, x := before.copy())
    assert_array_equal(x, before + 1 - 2 * (before + 1).T)


@pytest.mark.parametrize("builder", [TopDownBuilder, BottomUpBuilder])
def test_an_im2col_view_with_run_time_sizes(run_once, builder):
    @rw.kernel(threads=64)
    def im2col(x: rl.Input("f32", "n", "h", "c"), stride: int, y: rl.Output("f32", 16, 16)):
        n, h, c = x.shape
        out = (h - 1) // stride + 1
        if builder is TopDownBuilder:
            maps = (
                TopDownBuilder(row=n * out, column=3 * c).merge("row", n=n, out=out).merge("column", r=3, c=c).below()
            )
            maps = maps.embed("h", h + 2, out=stride, r=1).below().pad("h", 1, 1).build("n", "h", "c")
        else:
            maps = BottomUpBuilder(n=n, h=h, c=c).pad("h", 1, 1).above().embed("h", out=(out, stride), r=(3, 1)).above()
            maps = maps.merge("row", "n", "out").merge("column", "r", "c").build()
        rl.store(rl.load(x.under(maps).tile((0, 0), (16, 16))), y)

    x = whole_numbers((2, 9, 5))
    run_once(im2col, x, 2, y := poisoned((16, 16)))
    windows = np.stack([np.pad(x, [(0, 0), (1, 1), (0, 0)])[:, start : start + 3] for start in range(0, 9, 2)], 1)
    assert (y == np.pad(windows.reshape(10, 15), [(0, 6), (0, 1)])).all()
