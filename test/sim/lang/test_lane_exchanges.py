"""Reductions across the lanes of an AMD wave: their bits, and their instructions."""

import collections
import re

import numpy as np
import pytest

import rockwise as rw
from rockwise import lang as rl
from rockwise.layout.tiles import blocked
from rockwise.targets.archs import find_arch
from sim.lang.arrays import poisoned, whole_numbers

_EXCHANGE = re.compile(r"ds_swizzle|ds_bpermute|dpp|v_permlane[x\d]+(?:_swap)?|v_readlane")


def exchanges(kernels):
    return collections.Counter(name for kernel in kernels for name in _EXCHANGE.findall(kernel.asm))


def _lopsided(left, right):
    """No other order of the lanes gives the same."""
    return left * 3 + right * 5 + 1


def _tree(x):
    while x.shape[1] > 1:
        x = _lopsided(x[:, ::2], x[:, 1::2])
    return x


@pytest.mark.parametrize(("arch", "dtype"), [("gfx942", "int64"), ("gfx950", "int32"), ("gfx1100", "int16")])
def test_every_lane_gets_the_same_tree_over_any_run_of_lane_bits(arch, dtype):
    wave = find_arch(arch).wave_size
    bits = wave.bit_length() - 1
    shapes = [(2 * wave >> end, 1 << end - start, 1 << start) for end in range(1, bits + 1) for start in range(end)]

    @rw.kernel(threads=2 * wave, arch=arch)
    def kernel(x: rl.Input(dtype, 2 * wave), y: rl.Output(dtype, len(shapes), 2 * wave)):
        for number, shape in enumerate(shapes):
            tile = rl.load(x.reshape(*shape), layout=blocked(shape, 2 * wave, shape, (1, 1, 1)))
            rl.store(
                rl.reduce((tile,), 1, lambda a, b: (_lopsided(*a, *b),), (0,))[0].like(tile), y[number].reshape(*shape)
            )

    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 2 * wave, dtype)
    kernel(x, y := poisoned((len(shapes), 2 * wave), dtype))
    np.testing.assert_array_equal(y, [np.broadcast_to(_tree(x.reshape(shape)), shape).ravel() for shape in shapes])
    assert "workgroup" not in kernel.ir("target")


@pytest.mark.parametrize(
    ("arch", "lanes", "apart", "expected"),
    [
        ("gfx908", 64, 1, {"dpp": 6, "v_readlane": 1}),
        ("gfx942", 64, 1, {"dpp": 6, "v_readlane": 1}),
        ("gfx942", 32, 1, {"dpp": 5, "v_readlane": 2}),
        ("gfx942", 16, 1, {"dpp": 4}),
        ("gfx942", 2, 32, {"ds_bpermute": 1}),  # Nothing else takes each lane's own value to the other half.
        ("gfx950", 64, 1, {"dpp": 4, "v_permlane16_swap": 1, "v_permlane32_swap": 1}),
        ("gfx950", 2, 32, {"v_permlane32_swap": 1}),
        ("gfx1100", 32, 1, {"dpp": 4, "v_permlanex16": 1}),
        ("gfx1201", 2, 16, {"v_permlanex16": 1}),
    ],
)
def test_the_instructions_of_one_sum(arch, lanes, apart, expected):
    shape = (64 // lanes // apart, lanes, apart)

    @rw.kernel(threads=64, arch=arch)
    def kernel(x: rl.Input("f32", *shape), y: rl.Output("f32", *shape)):
        tile = rl.load(x, layout=blocked(shape, 64, shape, (1, 1, 1)))
        rl.store(rl.sum(tile, 1).like(tile), y)

    assert exchanges([kernel]) == expected
    assert "v_mov_b32_dpp" not in kernel.asm  # Each is a modifier of an addition.


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1100"])
def test_softmax_norms_and_row_reductions_keep_out_of_the_lds_unit(arch):
    def rows(wide, middling, narrow):
        return rw.softmax(wide, -1), rw.layer_norm(middling), rw.argmax(narrow, -1)

    with rw.simulate(arch):
        kernels = rw.fuse(rows).explain(*(np.zeros((512, n), np.float16) for n in (4096, 200, 40))).kernels
        assert len(kernels) == 3
        for found in (exchanges([kernel]) for kernel in kernels):
            assert found["dpp"] and not found["ds_swizzle"] and not found["ds_bpermute"]


@pytest.mark.parametrize(
    ("arch", "apart", "expected"),
    [("gfx1100", 16, "v_permlanex16"), ("gfx950", 32, "v_permlane32_swap"), ("gfx942", 4, "dpp")],
)
def test_two_lanes_share_their_halves_of_an_operand(arch, apart, expected):
    pairs = 32 // apart
    held, wanted = (pairs, 1, 2, apart, 3), (pairs, 2, 2, apart, 3)
    halves = blocked(held, 64, (pairs, 1, 2, apart, 1), (1, 1, 1, 1, 3))
    wholes = blocked(wanted, 64, (pairs, 2, 1, apart, 1), (1, 1, 2, 1, 3))

    @rw.kernel(threads=64, arch=arch)
    def kernel(x: rl.Input("f32", *held), y: rl.InOut("f32", *wanted)):
        rl.store(rl.load(x, layout=halves).like(rl.load(y, layout=wholes)), y)

    kernel(x := whole_numbers(held), y := poisoned(wanted))
    np.testing.assert_array_equal(y, np.broadcast_to(x, wanted))
    assert set(exchanges([kernel])) == {expected}
