"""Layout conversions, fills, and the sharing of LDS."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.ir.dialect import rock
from rockwise.ir.number import constant, constant_vector
from rockwise.ir.views import buffer_of
from rockwise.layout.tiles import blocked
from sim.lang.arrays import poisoned, whole_numbers

SHAPE = (16, 16)

ROUTES = {
    "registers": (blocked(SHAPE, 128, (8, 8), (2, 2)), blocked(SHAPE, 128, (8, 8), (2, 2), None, (1, 0))),
    "shuffles": tuple(blocked((4, 4, 8, 2), 128, (4, 4, 8, 1), (1, 1, 1, 2), x) for x in [(0, 1, 2, 3), (0, 2, 1, 3)]),
    "lds": (blocked(SHAPE, 128, (8, 16), (2, 1)), blocked(SHAPE, 128, (16, 8), (1, 2), (1, 0))),
}


@pytest.mark.parametrize("route", ROUTES)
def test_convert_layout_at_every_width(run, route):
    source, dest = ROUTES[route]
    shape = tuple(dim.size for dim in source[-1].lower)

    @rw.kernel(threads=128)
    def kernel(x: rl.Input("i64", *shape), y: rl.Output("i64", 6, *shape)):
        tile, other = rl.load(x, layout=source), rl.load(x, layout=dest)
        rl.store((tile & 1).astype("bool").like(other), y[0])
        for number, (bits, dtype) in enumerate([("i8", "e4m3"), ("i16", "bf16"), ("i32", "f32"), ("i64", "f64")], 1):
            rl.store(rl.bitcast(rl.bitcast(tile.astype(bits), dtype).like(other), bits), y[number])
        rl.store(tile.astype("u8").like(other), y[5])

    run(kernel, x := whole_numbers(shape, np.int64, -(2**63), 2**63 - 1), y := poisoned((6, *shape), np.int64))
    assert_array_equal(y, [x & 1, *(x.astype(dtype) for dtype in (np.int8, np.int16, np.int32, np.int64, np.uint8))])
    text = kernel.ir("threadwise")
    assert ("gpu.shuffle" in text, "workgroup" in text) == (route == "shuffles", route == "lds")


@pytest.mark.parametrize("op", ["blockwise_fill", "fill"])
def test_fills_with_tails(run_once, op):
    """The buffers are shorter than the block, longer than it, and no multiple of it."""
    cases = [(5, [7]), (301, [-2]), (1000, [9]), (6, [1, 2]), (600, [1, 2, 3, 4]), (300, [4, 5, 6])]

    @rw.kernel(threads=64 if op == "blockwise_fill" else 1)
    def kernel(y: rl.Output("f32", len(cases), 1000)):
        for number, (length, values) in enumerate(cases):
            tile = rl.shared((length,), "f32")
            element = (buffer := buffer_of(tile._value)).type.element_type
            value = constant_vector(values, element) if len(values) > 1 else constant(values[0], element)
            getattr(rock, op)(buffer, value)
            rl.store(tile, y.tile((number, 0), (length,)))

    cases = cases if op == "blockwise_fill" else [cases[0], cases[3], (9, [4, 5, 6]), *cases[:1] * 3]
    run_once(kernel, y := poisoned((6, 1000)))
    for row, (length, values) in zip(y, cases, strict=True):
        assert_array_equal(row, values * (length // len(values)) + [np.nan] * (1000 - length))


def test_a_thread_fills_its_registers(run_once):
    @rw.kernel(threads=32)
    def kernel(x: rl.Input("i32", 32, 6), y: rl.Output("i32", 2, 32, 6)):
        tile = rl.load(x, layout=blocked((32, 6), 32, (32, 1), (1, 6)))
        element = tile._buffer.type.element_type
        for number, value in enumerate([constant(7, element), constant_vector([1, 2, 3], element)]):
            rock.fill(tile._buffer, value)
            rl.store(tile, y[number])

    run_once(kernel, whole_numbers((32, 6), np.int32), y := poisoned((2, 32, 6), np.int32))
    assert_array_equal(y, [[[7] * 6] * 32, [[1, 2, 3] * 2] * 32])


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 200), (np.bool_, True), (ml_dtypes.float8_e4m3fn, 1.5)])
def test_fill_of_a_part(run_once, dtype, value):
    @rw.kernel(threads=64)
    def kernel(y: rl.Output(dtype, 2, 4, 20), n: int):
        tile = rl.shared((4, 20), dtype)
        rl.fill(tile, value)
        rl.fill(tile.tile((2, 0), (4, 20)), 0)
        rl.store(tile, y[0])
        rl.fill(tile, n)
        rl.store(tile, y[1])

    run_once(kernel, 2, y := poisoned((2, 4, 20), dtype))
    expected = np.array([[[value] * 20] * 2 + [[0] * 20] * 2, [[2] * 20] * 4]).astype(dtype)
    assert_array_equal(y.view(np.uint8), expected.view(np.uint8))


def test_buffers_share_space_only_when_their_lifetimes_are_apart(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", 32, 32), y: rl.Output("f32", 32, 32), trips: int):
        kept, total = rl.load_shared(x), rl.load(x)
        for _ in rl.loop(trips):
            total += rl.load(kept.T, like=total)
            for _ in range(3):
                rl.store(total, scratch := rl.shared((32, 32), "f32"))
                total += rl.load(scratch.T, like=total)
        rl.store(total, y)

    run(kernel, x := whole_numbers((32, 32)), 2, y := poisoned((32, 32)))
    expected = x
    for _ in range(2):
        expected = 4 * ((expected + x.T) + (expected + x.T).T)
    assert_array_equal(y, expected)
    assert re.search(r"rock.shared_bytes = (\d+)", kernel.ir("threadwise"))[1] == str(2 * 4096)


@pytest.mark.parametrize("arch", ["gfx942", "sm_80", "sm_90a"], indirect=True)
def test_prefetch_outside_a_loop_and_shared_rings(run):
    @rw.kernel(threads=128)
    def kernel(x: rl.Input("f32", "m", 32), z: rl.Input("f32", 16, 32), y: rl.Output("f32", 16, 32)):
        (first,) = rl.prefetch(z)
        total = rl.load(first)
        for step in rl.pipelined(rl.ceil_div(x.shape[0], 32)):
            for half in range(2):
                (tile,) = rl.prefetch(x.tile((32 * step + 16 * half, 0), (16, 32)), depth=3, ring="x")
                total += (half + 1) * rl.load(tile, like=total)
        rl.store(total * rl.load(first, like=total), y)

    run(kernel, x := whole_numbers((150, 32)), z := whole_numbers((16, 32), seed=1), y := poisoned((16, 32)))
    halves = np.pad(x, [(0, 10), (0, 0)]).reshape(5, 2, 16, 32).sum(0)
    assert_array_equal(y, (z + halves[0] + 2 * halves[1]) * z)
