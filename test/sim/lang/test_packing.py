"""Unsigned dtypes, packed integers, and tiles that take the layout of their use."""

import operator
import re

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers


def random_bits(shape, dtype, seed=0):
    return (
        np.random.default_rng(seed).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_arithmetic(run_once, dtype):
    top, bits = np.iinfo(dtype).max, np.iinfo(dtype).bits

    def results(a, b, xp):
        binary = [
            operator.add,
            operator.mul,
            operator.floordiv,
            operator.mod,
            operator.lt,
            operator.ge,
            xp.maximum,
            xp.minimum,
        ]
        return [
            *(f(a, b) for f in binary),
            a >> 3,
            a >> (b & bits - 1),
            a << 5,
            abs(a),
            a > top - 9,
            a * 0 + xp.max(a),
            a * 0 + xp.min(b | a),
        ]

    @rw.kernel(threads=64)
    def kernel(x: rl.Input(dtype, 2, 64), y: rl.Output(dtype, 15, 64), floats: rl.Output("f64", 2, 64)):
        a, b = rl.load(x[0]), rl.load(x[1])
        for row, result in enumerate(results(a, b, rl)):
            rl.store(result, y[row])
        rl.store(a, floats[0])
        rl.store((a.astype("f64") * 2 - top / 4).astype(dtype), floats[1])

    x = random_bits((2, 64), dtype)
    x[1, :8], x[0, :2] = [0, 1, 2, 3, 1000, top, top - 1, top // 2], [top, top - 1]
    run_once(kernel, x, y := poisoned((15, 64), dtype), floats := poisoned((2, 64), float))
    with np.errstate(divide="ignore"):
        assert y.tolist() == [[int(each) for each in row] for row in results(*x, np)]
    assert (floats == [x[0].astype(float), np.floor(x[0] * 2.0 - top / 4).clip(0, top)]).all()


def test_tensor_functions_only_move_and_convert_wide_unsigned_integers():
    x = random_bits((4, 6), np.uint32)
    assert (rw.fuse(lambda x: x.T.astype("i64") // 3)(x) == x.T // 3).all()
    with pytest.raises(rw.UnsupportedError, match="does not compute on u16, u32 or u64"):
        rw.max(x)


@pytest.mark.parametrize(
    ("word", "packed", "axis", "dtype"),
    [
        ("uint8", "u4", -1, "float16"),
        ("int32", "i4", 0, "bfloat16"),
        ("uint64", "u2", 1, "int8"),
        ("int16", "i8", 1, "bfloat16"),
    ],
)
def test_unpack(run_once, word, packed, axis, dtype):
    words, bits = random_bits((6, 10), word), int(packed[1])
    count = 8 * words.itemsize // bits
    fields = np.stack([words.astype(object) >> bits * i & 2**bits - 1 for i in range(count)], axis % 2 + 1).astype(int)
    fields = fields - (packed[0] == "i") * (fields >> bits - 1 << bits)
    expected = fields.reshape((6, -1) if axis else (-1, 10))

    @rw.kernel(threads=64)
    def kernel(x: rl.Input(word, 6, 10), y: rl.Output("f32", *expected.shape)):
        values = rl.unpack(rl.load(x), packed, axis=axis, dtype=dtype)
        assert values.dtype == dtype
        rl.store(values, y)

    run_once(kernel, words, y := poisoned(expected.shape))
    assert (y == expected).all()


@pytest.mark.parametrize(("source", "dest"), [(np.uint8, np.float32), (np.float64, ml_dtypes.bfloat16)])
def test_bitcast_changes_the_width(run, source, dest):
    x = random_bits((3, 40), source)
    expected = x.view(dest)

    @rw.kernel(threads=64)
    def kernel(x: rl.Input(source, 3, 40), y: rl.Output(dest, *expected.shape), z: rl.Output(source, 3, 40)):
        rl.store(cast := rl.bitcast(rl.load(x, like=rl.full(x.shape, 0)), dest), y)
        rl.store(rl.bitcast(cast, source), z)

    run(kernel, x, y := poisoned(expected.shape, dest), z := poisoned(x.shape, source))
    assert y.tobytes() == z.tobytes() == x.tobytes()


@pytest.mark.parametrize("arch_name", ["sm_80", "sm_90a", "gfx942", "gfx1201"])
def test_operands_are_loaded_and_unpacked_in_their_layouts(arch_name):
    @rw.kernel(threads=128, arch=arch_name)
    def kernel(
        w: rl.Input("u8", 64, 32), s: rl.Input("f16", 64, 2), x: rl.Input("f16", 32, 64), y: rl.Output("f32", 64, 32)
    ):
        accumulator = rl.accumulator((64, 32), "f16")
        weights = (rl.unpack(rl.load(w), "i4").reshape(64, 2, 32) * rl.load(s)[:, :, None]).reshape(64, 64)
        rl.gemm(weights, rl.load(x).T, accumulator)
        rl.store(accumulator, y)

    w, s, x = (
        random_bits((64, 32), np.uint8),
        *(whole_numbers(shape, np.float16, -3, 4) for shape in [(64, 2), (32, 64)]),
    )
    codes = (np.stack([w & 15, w >> 4], 2).reshape(64, 64).astype(int) ^ 8) - 8
    assert (kernel(w, s, x) == (codes * s.repeat(32, 1)) @ x.T).all()
    # wgmma reads its second operand from LDS.
    assert len(re.findall(r"bar\.sync|s_barrier", kernel.asm)) == (arch_name == "sm_90a")


def test_an_update_reaches_the_copy_that_feeds_a_gemm(run):
    @rw.kernel(threads=128)
    def kernel(a: rl.Input("f16", 64, 16), b: rl.Input("f16", 16, 32), trips: int, y: rl.Output("f32", 64, 32)):
        accumulator, tile, right = rl.accumulator((64, 32), "f16", swap_operands=False), rl.load(a), rl.load_shared(b)
        doubled = tile * 2
        for _ in rl.loop(trips):
            rl.gemm(tile + 1, right, accumulator)
            tile.T[:4] += 1
        rl.gemm(doubled, right, accumulator)
        rl.gemm(tile, right, accumulator)
        rl.store(accumulator, y)

    a, b = whole_numbers((64, 16), np.float16, -4, 4), whole_numbers((16, 32), np.float16, -4, 4)
    run(kernel, a, b, 3, y := poisoned((64, 32)))
    assert (y == (6.0 * a + 3 + 6 * (np.arange(16) < 4)) @ b.astype(float)).all()


def test_an_array_that_is_updated_is_read_only_once(run):
    @rw.kernel(threads=128)
    def kernel(a: rl.InOut("f16", 64, 64), y: rl.Output("f32", 64, 64)):
        accumulator, tile = rl.accumulator((64, 64), "f16"), rl.load(a)
        rl.store(-tile, a)
        rl.gemm(tile, tile, accumulator)
        rl.store(accumulator, y)

    before = whole_numbers((64, 64), np.float16, -4, 4)
    run(kernel, a := before.copy(), y := poisoned((64, 64)))
    assert (a == -before).all() and (y == before.astype(float) @ before).all()
