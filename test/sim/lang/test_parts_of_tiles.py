"""Slices, joins, scans and sorts of tiles, in layouts that spread an axis over registers, lanes and waves."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers
from sim.lang.distributions import ARCHS, held_tiles


def by_rows(x):
    return rl.load(x)


def as_accumulator(x):
    return rl.load(x, like=rl.accumulator(x.shape, "f16"))


def computed(run, function, x, expected, load=by_rows):
    """What a function of a tile gives, in arrays like the expected ones."""
    first, second = expected[0], expected[-1]

    @rw.kernel(threads=128)
    def kernel(
        x: rl.Input(x.dtype, *x.shape),
        y: rl.Output(first.dtype, *first.shape),
        z: rl.Output(second.dtype, *second.shape),
    ):
        results = function(load(x))
        assert [result.dtype for result in results] == [each.dtype for each in expected]
        rl.store(results[0], y)
        rl.store(results[-1], z)

    run(kernel, x, y := poisoned(first.shape, first.dtype), z := poisoned(second.shape, second.dtype))
    np.testing.assert_array_equal(y, first)
    np.testing.assert_array_equal(z, second)


def update_parts(t):
    t[1::3, 5:20] = t[:11, :15] * 2
    part = t[8:, 16:][:, ::2]
    part += 1
    t[..., -1] = 7
    return t, part


SLICES = {
    "halves": lambda t: (t[:, :16] * t[:, 16:], t[:16] - t[16:]),
    "odd parts": lambda t: (t[3:30:4, 1:-2], t[5][None] + t[:, -1, None]),
    "of views": lambda t: (t.T[2:][1:9, ::2], t.reshape(8, 4, 32)[:, 1, 4:8]),
    "updates": update_parts,
}


@pytest.mark.parametrize("load", [by_rows, as_accumulator])
@pytest.mark.parametrize("name", SLICES)
def test_slices(run, name, load):
    x = whole_numbers((32, 32)) if load is by_rows else whole_numbers((64, 64))[:, :32][:32].copy()
    load = load if load is by_rows else lambda view: as_accumulator(view.tile((0, 0), (64, 64)))[:32, :32]
    computed(run, SLICES[name], x, SLICES[name](x.copy()), load)


def test_joins(run):
    def joins(t, concat):
        return concat([concat([-t[:, 8:], t[:, :8]], 1), t], 0), concat([t[:3], t.T[:1], t * 2], 0)

    x = whole_numbers((16, 16))
    computed(run, lambda t: joins(t, rl.concat), x, joins(x, np.concatenate))


def test_halves_of_an_accumulator_stay_in_their_threads():
    @rw.kernel(threads=128, arch="sm_90a")
    def rotate(x: rl.Input("f32", 64, 64), y: rl.Output("f32", 64, 64)):
        tile = as_accumulator(x)
        rl.store(rl.concat([-tile[:, 32:], tile[:, :32]], 1) + tile, y)

    assert "bar.sync" not in rotate.asm and "shfl.sync.bfly" not in rotate.asm


@pytest.mark.parametrize(("shape", "load"), [((3, 100), by_rows), ((2, 1024), by_rows), ((64, 64), as_accumulator)])
def test_scans(run, shape, load):
    x = whole_numbers(shape, np.int8)
    expected = x.cumsum(1, np.int32), np.maximum.accumulate(x, 0)
    computed(run, lambda t: (rl.cumsum(t, 1), rl.scan(t, 0, "max")), x, expected, load)


def test_a_scan_keeps_the_order_of_its_operands(run):
    x = whole_numbers((5, 37)) * (whole_numbers((5, 37), seed=1) > 20)
    filled = np.take_along_axis(x, np.maximum.accumulate(np.where(x != 0, np.arange(37), 0), 1), 1)
    computed(run, lambda t: [rl.scan(t, 1, lambda earlier, later: rl.where(later != 0, later, earlier))], x, [filled])


def with_special_values(shape, dtype):
    x = whole_numbers(shape, dtype, 0 if np.dtype(dtype).kind == "u" else -5, 5)
    limits = (
        [np.nan, np.inf, -np.inf, -0.0] if np.dtype(dtype).kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    )
    is_special = whole_numbers(shape, seed=1) > 20
    return np.where(is_special, np.random.default_rng(2).choice(np.array(limits, dtype), shape), x)


@pytest.mark.parametrize(("shape", "axis", "dtype"), [((2, 256), 1, np.float32), ((13, 3), 0, np.uint32)])
def test_sorts(run, shape, axis, dtype):
    x = with_special_values(shape, dtype)
    expected = np.sort(x, axis), np.argsort(x, axis, kind="stable").astype(np.int32)
    computed(run, lambda t: rl.topk(t, shape[axis], axis, largest=False), x, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.int64])
def test_the_largest_come_first(run_once, dtype):
    x = with_special_values((4, 11), dtype)
    order = (10 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]).astype(np.int32)
    computed(
        run_once,
        lambda t: (rl.sort(t, descending=True), rl.topk(t, 3)[1]),
        x,
        (np.take_along_axis(x, order, 1), order[:, :3]),
    )


@settings(max_examples=8)
@given(ARCHS, held_tiles(2), st.data())
@pytest.mark.long
def test_in_any_layout(arch_name, held, data):
    shape, threads, layouts = held
    axis = data.draw(st.integers(0, len(shape) - 1))
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    part = tuple(slice(start, None, data.draw(st.integers(1, 3))) for start in starts)
    x = whole_numbers(shape, np.int32)
    updated, before = x.copy(), whole_numbers(shape, np.int32, seed=1)
    updated[part] = -x[part]
    halves = np.stack([x & 0xFFFF, x >> 16], -1).astype(np.int16).reshape(*shape[:-1], -1)
    expected = [x[part], updated, np.concatenate([x, x], axis), x.cumsum(axis), halves, before]
    expected += [np.argsort(x, axis, kind="stable")] * (shape[axis] <= 8)

    @rw.kernel(threads=threads, arch=arch_name)
    def kernel(x: rl.Input("i32", *shape), memory: rl.InOut("i32", *shape), y: rl.Output("i32", 7, 2 * x.size)):
        first, second = (rl.load(x, layout=layout) for layout in layouts)
        copy = +second
        copy[part] = -first[part]
        results = [first[part], copy, rl.concat([first, second], axis), rl.cumsum(first, axis)]
        results += [rl.bitcast(second, "i16"), rl.atomic(first, memory, method="add")]
        results += [rl.argsort(second, axis)] if shape[axis] <= 8 else []
        for row, result in enumerate(results):
            size = math.prod(result.shape)
            rl.store(result.reshape(size), y.tile((row, 0), (size,)))

    kernel(x, memory := before.copy(), y := poisoned((7, 2 * x.size), np.int32))
    assert (memory == before + x).all()
    for number, (row, wanted) in enumerate(zip(y, expected, strict=False)):
        assert (row[: wanted.size] == wanted.ravel()).all(), number
