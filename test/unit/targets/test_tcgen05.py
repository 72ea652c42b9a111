"""The descriptors and layouts of tcgen05, against those that Triton and CuTe DSL give."""

import math

import numpy as np
import pytest

from rockwise.layout.analysis import enumerate_stack
from rockwise.layout.tiles import in_pieces
from rockwise.passes.nvidia_tcgen05 import instruction_descriptor
from rockwise.simulator import fragments
from rockwise.simulator.instruction_descriptors import decode
from rockwise.targets.archs import ARCHS
from rockwise.targets.matrix import instructions

KNOWN = instructions(ARCHS["sm_100a"])


@pytest.mark.parametrize(
    ("name", "mn_major", "kind", "value"),
    [
        ("128x256x16_bf16", "", "f16", 0x08400490),
        ("128x256x16_bf16", "b", "f16", 0x08410490),
        ("128x128x16_f16", "a", "f16", 0x08208010),
        ("64x128x16_f16", "", "f16", 0x04200010),
        ("128x256x32_e4m3", "", "f8f6f4", 0x08400010),
        ("128x128x32_e5m2", "b", None, 0x08210490),  # No kernel here reads bytes along n.
        ("128x128x8_tf32", "", "tf32", 0x08200910),
        ("128x128x32_i8", "", "i8", 0x082004A0),
    ],
)
def test_instruction_descriptors(name, mn_major, kind, value):
    ours = KNOWN[f"tcgen05_{name}"]
    assert instruction_descriptor(ours, mn_major == "a", mn_major == "b") == value
    if kind:
        dtype = name.split("_")[1].replace("i8", "s8")
        assert decode(kind, value) == (
            ours.m,
            ours.n,
            (dtype, dtype),
            (mn_major != "a", mn_major != "b"),
            False,
            False,
            None,
        )


def test_the_descriptor_of_a_pair():
    assert instruction_descriptor(KNOWN["tcgen05_128x256x16_bf16"], False, True, paired=True) == 0x10410490
    assert decode("f16", 0x10410490, is_paired=True)[:4] == (256, 256, ("bf16", "bf16"), (True, False))
    assert decode("f16", 0x10410490) is None


@pytest.mark.parametrize(
    ("name", "kind", "scales", "value"),
    [
        ("128x128x32_e4m3", "mxf8f6f4", ("ue8m0", 32, (0, 0)), 0x08A00000),
        ("128x128x32_e4m3", "mxf8f6f4", ("ue8m0", 32, (3, 3)), 0x68A00030),
        ("128x256x32_e4m3_e5m2", "mxf8f6f4", ("ue8m0", 32, (1, 1)), 0x28C00410),
        ("128x256x64_e2m1", "mxf4", ("ue8m0", 32, (0, 0)), 0x08C00480),
        ("128x256x64_e2m1", "mxf4", ("ue8m0", 32, (2, 2)), 0x48C004A0),
        ("128x256x64_e2m1_by_e4m3", "mxf4nvf4", ("ue4m3", 16, (0, 0)), 0x08400480),
    ],
)
def test_descriptors_with_block_scales(name, kind, scales, value):
    ours, (_, block, (first_byte, _)) = KNOWN[f"scaled_tcgen05_{name}"], scales
    assert instruction_descriptor(ours, False, False, first_byte) == value
    types = ours.a_type.name, ours.b_type.name
    assert decode(kind, value, False, block) == (ours.m, ours.n, types, (True, True), False, False, scales)


def test_the_pieces_of_scales():
    row, scale = np.indices((256, 8))
    piece, within = scale // 4 * 2 + row // 128, 16 * (row % 32) + 4 * (row % 128 // 32) + scale % 4
    np.testing.assert_array_equal(enumerate_stack(in_pieces((256, 8)))[0], 512 * piece + within)


def lanes_of_rows(m):
    return np.arange(m) if m == 128 else 32 * (np.arange(m) // 16) + np.arange(m) % 16


def loaded_by_16x256b(registers):
    t, i = np.indices((32, registers))
    return t // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2


def test_the_layouts_of_the_simulator():
    for m in (64, 128):
        np.testing.assert_array_equal(fragments.tensor_memory_lanes(m), lanes_of_rows(m))
    for shape, wanted in (("16x256b", loaded_by_16x256b(32)), ("32x32b", np.indices((32, 32)))):
        layout = fragments.tensor_memory_load(shape, 32)
        np.testing.assert_array_equal([layout.rows, layout.columns], wanted)


@pytest.mark.parametrize(("m", "n"), [(64, 16), (64, 256), (128, 48), (128, 128), (128, 160)])
def test_a_warp_holds_what_it_loads_from_its_own_lanes(m, n):
    ours = KNOWN[f"tcgen05_{m}x{n}x16_f16"]
    per_warp = n // (2 if n > 128 else 1)
    width = math.gcd(per_warp, 64)
    rows, columns = np.reshape(enumerate_stack(ours.c.stack), (2, -1, 32, per_warp // width, m // 64, width // 2))
    lane, column = loaded_by_16x256b(width // 2)
    for warp, strip, load in np.ndindex(len(rows), per_warp // width, m // 64):
        lanes = lanes_of_rows(m)[rows[warp, :, strip, load]]
        np.testing.assert_array_equal(lanes, 32 * (warp % 4) + 16 * load + lane)
        np.testing.assert_array_equal(columns[warp, :, strip, load], warp // 4 * per_warp + strip * width + column)
