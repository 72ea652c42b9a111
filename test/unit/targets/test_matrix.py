"""Fragment layouts against AMD's lane tables, and against the closed forms of gfx950 and NVIDIA."""

import functools
import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from rockwise.layout.analysis import enumerate_stack
from rockwise.targets.archs import ARCHS
from rockwise.targets.matrix import instructions

TABLES = Path(__file__).parents[2] / "data" / "amd_matrix_layouts.json.gz"


@functools.cache
def amd_tables(arch):
    return json.loads(gzip.decompress(TABLES.read_bytes()))["architectures"][arch]["instructions"]


def named(*archs):
    return [(arch, name) for arch in archs for name in instructions(ARCHS[arch]) if not name.startswith("wgmma")]


def assert_layout(fragment, row, column):
    np.testing.assert_array_equal(enumerate_stack(fragment.stack), np.broadcast_arrays(row, column), strict=True)
    assert (fragment.lanes, fragment.elements) == np.broadcast(row, column).shape


def grid(lanes, elements):
    return np.indices((lanes, elements))


@pytest.mark.parametrize(("arch", "name"), named("gfx908", "gfx90a", "gfx942", "gfx1100", "gfx1201"))
def test_amd_fragments_equal_the_lane_tables(arch, name):
    """Exactly, so no permutation of k has to be argued for."""
    ours = instructions(ARCHS[arch])[name]
    types = [ours.a_type.mlir, ours.b_type.mlir, ours.c_type.mlir]
    (table,) = [
        table
        for mnemonic, table in amd_tables(arch).items()
        if (table["m"], table["n"], table["k"], "xf32" in mnemonic) == (ours.m, ours.n, ours.k, ours.is_tf32)
        and [table["types"][operand].replace("iu8", "i8") for operand in "ABD"] == types
    ]
    a, b, c = (np.moveaxis(np.array(table[operand]), -1, 0) for operand in ("A", "B", "CD"))
    assert_layout(ours.a, *a)
    assert_layout(ours.b, *b[::-1])
    assert_layout(ours.c, *c)
    assert ours.threads == table["wave_size"] == ARCHS[arch].wave_size


@pytest.mark.parametrize(("arch", "name"), named("gfx950"))
def test_gfx950_fragments(arch, name):
    ours = instructions(ARCHS[arch])[name]
    size, per_lane = ours.m, ours.m * ours.k // 64
    lane, e = grid(64, per_lane)
    x, g = lane % size, lane // size
    for fragment, dtype in ((ours.a, ours.a_type), (ours.b, ours.b_type)):
        if per_lane == 32 and dtype.bits == 8:  # The f8f6f4 instruction, with or without scales.
            assert_layout(fragment, x, {16: 64, 32: 32}[size] * (e // 16) + 16 * g + e % 16)
        elif dtype.bits == 4:  # The fragment counts bytes, which hold two values each.
            assert_layout(fragment, x[:, :1], (per_lane * g + e)[:, ::2] // 2)
        else:
            assert_layout(fragment, x, per_lane * g + e)
    if name.startswith("scaled"):
        assert_layout(ours.scale, x[:, :1], g[:, :1])
    lane, e = grid(64, size * size // 64)
    g = lane // size
    assert_layout(ours.c, 4 * e + g if name.endswith("f64") else 8 * (e // 4) + 4 * g + e % 4, lane % size)


def test_gfx950_widens_gfx942_but_has_ocp_fp8_and_no_tf32():
    kept = {name.replace("fnuz", "") for name in instructions(ARCHS["gfx942"]) if "tf32" not in name}
    wider = {f"mfma_{shape}_{dtype}" for shape in ("16x16x32", "32x32x16") for dtype in ("f16", "bf16")}
    assert set(instructions(ARCHS["gfx950"])) >= kept | wider | {"mfma_16x16x64_i8", "mfma_32x32x32_i8"}
    assert not any("tf32" in name or "fnuz" in name for name in instructions(ARCHS["gfx950"]))


def nvidia_grid(threads, elements):
    thread, i = grid(threads, elements)
    return thread // 32, thread % 32 // 4, thread % 4, i


def nvidia_a(threads, bits):
    w, g, q, i = nvidia_grid(threads, 128 // bits)
    return {
        32: (16 * w + g + 8 * (i % 2), q + 4 * (i // 2)),
        16: (16 * w + g + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * q + i % 2),
        8: (16 * w + g + 8 * (i // 4 % 2), 16 * (i // 8) + 4 * q + i % 4),
    }[bits]


@pytest.mark.parametrize(("arch", "name"), named("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"))
def test_mma_sync_fragments(arch, name):
    ours = instructions(ARCHS[arch])[name]
    if (bits := ours.a_type.bits) == 64 and ours.m == 8:
        _, g, q, i = nvidia_grid(32, 2)
        assert_layout(ours.a, g[:, :1], q[:, :1])
        assert_layout(ours.b, g[:, :1], q[:, :1])
        assert_layout(ours.c, g, 2 * q + i)
        return
    if bits == 64:
        _, g, q, i = nvidia_grid(32, ours.k // 2)
        assert_layout(ours.a, g + 8 * (i % 2), q + 4 * (i // 2))
        _, g, q, i = nvidia_grid(32, ours.k // 4)
        assert_layout(ours.b, g, q + 4 * i)
        _, g, q, i = nvidia_grid(32, 4)
        assert_layout(ours.c, g + 8 * (i // 2), 2 * q + i % 2)
        return
    if (bits, ours.k) == (16, 8):
        turing = instructions(ARCHS["sm_75"])["mma_16x8x8_f16"]
        assert (ours.m, ours.n, ours.a, ours.b, ours.c) == (16, 8, turing.a, turing.b, turing.c)
        return
    assert (ours.m, ours.n, ours.k, ours.is_tf32) == (16, 8, 256 // bits, bits == 32)
    assert_layout(ours.a, *nvidia_a(32, bits))
    _, g, q, i = nvidia_grid(32, 64 // bits)
    assert_layout(ours.b, g, {32: q + 4 * i, 16: 8 * (i // 2) + 2 * q + i % 2, 8: 16 * (i // 4) + 4 * q + i % 4}[bits])
    _, g, q, i = nvidia_grid(32, 4)
    assert_layout(ours.c, g + 8 * (i // 2), 2 * q + i % 2)


def test_turing_fragments():
    f16, i8 = (instructions(ARCHS["sm_75"])[name] for name in ("mma_16x8x8_f16", "mma_8x8x16_i8"))
    _, g, q, i = nvidia_grid(32, 4)
    for fragment in (f16.a, f16.c):
        assert_layout(fragment, g + 8 * (i // 2), 2 * q + i % 2)
    for fragment in (i8.a, i8.b):
        assert_layout(fragment, g, 4 * q + i)
    _, g, q, i = nvidia_grid(32, 2)
    for fragment in (f16.b, i8.c):
        assert_layout(fragment, g, 2 * q + i)


@pytest.mark.parametrize("inputs", ["f16", "bf16", "tf32", "i8", "e4m3", "e5m2", "e4m3_e5m2", "e5m2_e4m3"])
def test_wgmma_fragments(inputs):
    bits = {"f16": 16, "bf16": 16, "tf32": 32}.get(inputs, 8)
    for n in range(8, 265, 8):
        ours = instructions(ARCHS["sm_90a"]).get(f"wgmma_64x{n}x{256 // bits}_{inputs}")
        assert (ours is None) == (n > 256 or (inputs == "i8" and n > 32 and n % 16 != 0))
        if ours:
            assert ours.reads_lds and ours.threads == 128 and ours.c_type.name == ("i32" if inputs == "i8" else "f32")
            assert_layout(ours.a, *nvidia_a(128, bits))
            w, g, q, i = nvidia_grid(128, n // 2)
            assert_layout(ours.c, 16 * w + g + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * q + i % 2)


def test_only_hopper_has_wgmma():
    assert [name for name, arch in ARCHS.items() if any("wgmma" in each for each in instructions(arch))] == ["sm_90a"]
