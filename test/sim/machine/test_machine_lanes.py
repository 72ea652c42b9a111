"""DPP and the permlane instructions, against tables that spell out where each lane's value comes from."""

import numpy as np
import pytest

import rockwise as rw
from sim.machine.harness import poisoned, run

OLD, ZERO, POISON = -5, 0, 0x5A5A5A5A
LANES = list(range(64))


def exchanged(instruction, arch, threads, active="%c999"):
    """Lane l holds 100 + l in %v and 200 + l in %u. Only the threads below `active` run."""
    body = f"""%v = memref.load %x[%t] : memref<?xi32>
        %u = arith.addi %v, %i100 : i32
        %old = arith.constant {OLD} : i32
        %runs = arith.cmpi ult, %t, {active} : index
        scf.if %runs {{ {instruction}
          memref.store %w, %out[%t] : memref<?xi32> }}"""
    run(body, arch, threads, x=np.arange(100, 100 + threads, dtype=np.int32), out=(out := poisoned(threads, "i32")))
    return [x - 100 if 100 <= x < 400 else {OLD: "old", ZERO: "zero", POISON: "poison"}.get(x) for x in out.tolist()]


def in_each_row(row):
    return [x if isinstance(x, str) else start + x for start in range(0, 64, 16) for x in row]


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        (
            "quad_perm([3 : i32, 0 : i32, 0 : i32, 2 : i32])",
            in_each_row([3, 0, 0, 2, 7, 4, 4, 6, 11, 8, 8, 10, 15, 12, 12, 14]),
        ),
        ("row_shr(3 : i32)", in_each_row(["old"] * 3 + LANES[:13])),
        ("row_shl(3 : i32) {bound_ctrl = true}", in_each_row(LANES[3:16] + ["zero"] * 3)),
        ("row_ror(3 : i32)", in_each_row([13, 14, 15, *LANES[:13]])),
        ("row_mirror", in_each_row(LANES[15::-1])),
        ("row_half_mirror", in_each_row(LANES[7::-1] + LANES[15:7:-1])),
        ("row_mirror {bank_mask = 6 : i32}", in_each_row(["old"] * 4 + LANES[11:3:-1] + ["old"] * 4)),
        ("wave_shr", ["old", *LANES[:63]]),
        ("wave_shl", [*LANES[1:], "old"]),
        ("wave_ror", [63, *LANES[:63]]),
        ("wave_rol", [*LANES[1:], 0]),
        ("row_bcast_15", ["poison"] * 16 + [15] * 16 + [31] * 16 + [47] * 16),
        ("row_bcast_15 {row_mask = 10 : i32}", ["old"] * 16 + [15] * 16 + ["old"] * 16 + [47] * 16),
        ("row_bcast_31 {row_mask = 12 : i32}", ["old"] * 32 + [31] * 32),
    ],
)
def test_dpp(control, expected):
    found = exchanged(f"%w = amdgpu.dpp %old %v {control} : i32", "gfx942", 128)
    assert found == expected + [x if isinstance(x, str) else x + 64 for x in expected]


@pytest.mark.parametrize(("bound", "missing"), [("false", "old"), ("true", "zero")])
def test_dpp_from_an_idle_lane(bound, missing):
    found = exchanged(f"%w = amdgpu.dpp %old %v row_half_mirror {{bound_ctrl = {bound}}} : i32", "gfx1100", 32, "%c6")
    assert found == [missing, missing, 5, 4, 3, 2] + [None] * 26


def test_permlanex16():
    places = [1, 2, 3, 4, 5, 6, 7, 15, 0, 0, 0, 0, 0, 0, 0, 9]
    instruction = f"""%low = arith.constant {0xF7654321} : i32  %high = arith.constant {0x90000000} : i32
        %w = rocdl.permlanex16 %old, %v, %low, %high, false, false : i32, i32"""
    assert exchanged(instruction, "gfx1201", 32) == [16 + x for x in places] + places


def _swap(length, member):
    return f"""%pair = rocdl.permlane{length}.swap %v, %u, false, false : (i32, i32) -> !llvm.struct<(i32, i32)>
        %w = llvm.extractvalue %pair[{member}] : !llvm.struct<(i32, i32)>"""


@pytest.mark.parametrize(
    ("length", "first", "second"),
    [(16, [0, 100, 32, 132], [16, 116, 48, 148]), (32, [0, 16, 100, 116], [32, 48, 132, 148])],
)
def test_permlane_swaps(length, first, second):
    for member, starts in enumerate([first, second]):
        assert exchanged(_swap(length, member), "gfx950", 64) == [x + lane for x in starts for lane in range(16)]


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("gfx1100", "%w = amdgpu.dpp %old %v row_bcast_15 : i32"),
        ("sm_80", "%w = amdgpu.dpp %old %v row_mirror : i32"),
        ("gfx942", "%w = rocdl.permlanex16 %old, %v, %i0, %i0, false, false : i32, i32"),
        ("gfx942", _swap(32, 0)),
    ],
)
def test_an_exchange_that_the_arch_lacks_is_refused(arch, instruction):
    with pytest.raises(rw.UnsupportedError, match=f"{arch} has no such instruction"):
        exchanged(instruction, arch, 64)
