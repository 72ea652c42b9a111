"""Divergent control flow, lanes, launches and the limit on work."""

import numpy as np
import pytest

from rockwise import simulator
from rockwise.abi.description import Integer, Launch, LaunchDescription, Pointer, Workspace
from rockwise.base.errors import ArgumentError, UnsupportedError
from rockwise.targets.archs import find_arch
from sim.machine.harness import faults, poisoned, random, run


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


@pytest.mark.parametrize(("arch", "threads"), [("sm_80", 50), ("gfx942", 128)])
def test_every_lane_takes_its_own_path(arch, threads):
    body = f"""%at = affine.apply affine_map<(t, b) -> (b * {threads} + t)>(%t, %b)
        %start = memref.load %x[%at] : memref<?xi32>
        %end:2 = scf.while (%n = %start, %steps = %i0) : (i32, i32) -> (i32, i32) {{
          %more = arith.cmpi ne, %n, %i1 : i32
          scf.condition(%more) %n, %steps : i32, i32
        }} do {{ ^bb0(%n: i32, %steps: i32):
          %odd = arith.trunci %n : i32 to i1
          %next = scf.if %odd -> i32 {{
            %triple = arith.muli %n, %i3 : i32
            %up = arith.addi %triple, %i1 : i32
            scf.yield %up : i32
          }} else {{
            %down = arith.shrui %n, %i1 : i32
            scf.yield %down : i32
          }}
          %counted = arith.addi %steps, %i1 : i32
          scf.yield %next, %counted : i32, i32
        }}
        %sum = scf.for %j = %i0 to %end#1 step %i2 iter_args(%s = %i0) -> i32 : i32 {{
          %added = arith.addi %s, %j : i32
          scf.yield %added : i32
        }}
        memref.store %sum, %out[%at] : memref<?xi32>"""
    x, out = random(3 * threads, "i32") % 500 + 1, poisoned(3 * threads, "i32")
    run(body, arch, threads, 3, x=x, out=out)
    assert out.tolist() == [sum(range(0, collatz_steps(n), 2)) for n in x.tolist()]


def test_blocks_that_turn_out_to_differ_repeat_no_effect(capsys):
    body = """%at = affine.apply affine_map<(t, b) -> (b * 64 + t)>(%t, %b)
        %old = memref.load %x[%at] : memref<?xf32>
        %twice = arith.addf %old, %old : f32
        memref.store %twice, %x[%at] : memref<?xf32>
        %ticket = memref.atomic_rmw addi %i1, %count[%c0] : (i32, memref<?xi32>) -> i32
        %leads = arith.cmpi eq, %t, %c0 : index
        scf.if %leads { gpu.printf "block %02d\\n", %b : index }
        %turned = scf.for %round = %c0 to %b step %c1 iter_args(%v = %twice) -> f32 {
          %to = affine.apply affine_map<(t, b) -> ((t + b) mod 64)>(%t, %b)
          memref.store %v, %tile[%to] : memref<64xf32, #shared>
          gpu.barrier
          %w = memref.load %tile[%t] : memref<64xf32, #shared>
          gpu.barrier
          scf.yield %w : f32
        }
        memref.store %turned, %x[%at] : memref<?xf32>"""
    x, count = random((6, 64)), np.zeros(1, np.int32)
    expected = [np.roll(2 * row, b * b) for b, row in enumerate(x)]
    run(body, "sm_80", 64, 6, attributions="workgroup(%tile: memref<64xf32, #shared>)", x=x, count=count)
    np.testing.assert_array_equal(x, expected)
    assert count[0] == 6 * 64
    assert sorted(capsys.readouterr().out.splitlines()) == [f"block 0{b}" for b in range(6)]


@pytest.mark.parametrize(("arch", "wave"), [("sm_80", 32), ("gfx942", 64)])
@pytest.mark.parametrize("mode", ["xor", "up", "down", "idx"])
def test_shuffles(arch, wave, mode):
    body = f"""%v = memref.load %x[%t] : memref<?xf32>
        %w, %valid = gpu.shuffle {mode} %v, %i5, %i{wave} : f32
        memref.store %w, %out[%t] : memref<?xf32>"""
    x, out, lane = random((2, wave)), poisoned((2, wave)), np.arange(wave)
    run(body, arch, 2 * wave, x=x, out=out)
    source = {"xor": lane ^ 5, "up": lane - 5, "down": lane + 5, "idx": lane * 0 + 5}[mode]
    np.testing.assert_array_equal(out, x[:, np.where((source >= 0) & (source < wave), source, lane)])


def test_first_active_lane_and_election():
    body = """%late = arith.cmpi uge, %t, %c3 : index
        scf.if %late {
          %v = memref.load %x[%t] : memref<?xi32>
          %w = rocdl.readfirstlane %v : i32
          memref.store %w, %x[%t] : memref<?xi32>
        }"""
    x = np.arange(128, dtype=np.int32)
    run(body, "gfx942", 128, x=x)
    assert x.tolist() == [0, 1, 2] + [3] * 61 + [64] * 64
    x = np.zeros(64, np.int32)
    run("%one = nvvm.elect.sync -> i1 scf.if %one { memref.store %i1, %x[%t] : memref<?xi32> }", threads=64, x=x)
    assert x.reshape(2, 32).sum(axis=1).tolist() == [1, 1]


def test_shuffle_without_the_lanes_that_it_names_deadlocks():
    body = """%some = arith.cmpi ult, %t, %c7 : index
        %all = arith.constant -1 : i32
        scf.if %some { %v = nvvm.shfl.sync idx %all, %i1, %i0, %i31 : i32 -> i32 }"""
    with faults("deadlock", "0xffffff80"):
        run(body)


TWO_LAUNCHES = """gpu.module @kernels {
  gpu.func @spread(%x: memref<2x3xf32>, %w: memref<?xf32>) private(%own: memref<2xf32, #gpu.address_space<private>>)
      kernel {
    %i = gpu.block_id y
    %j = gpu.thread_id z
    %v = affine.load %x[%i, %j] : memref<2x3xf32>
    affine.for %k = 0 to 2 { affine.store %v, %own[%k] : memref<2xf32, #gpu.address_space<private>> }
    %u = affine.load %own[1] : memref<2xf32, #gpu.address_space<private>>
    affine.store %u, %w[%j * 2 + %i] : memref<?xf32>
    gpu.return
  }
  gpu.func @collect(%w: memref<?xf32>, %out: memref<?xf32>, %n: index) kernel {
    affine.for %k = 0 to %n {
      %v = affine.load %w[%k] : memref<?xf32>
      affine.store %v, %out[%k] : memref<?xf32>
    }
    gpu.return
  }
}"""


def test_launches_share_a_workspace():
    collect = Pointer("w"), Pointer("out"), Integer("w.span // 4", 64)
    launches = (
        Launch("spread", ("1", "m", "1"), (1, 1, 3), (Pointer("x"), Pointer("w"))),
        Launch("collect", ("m - 2", "1", "1"), (1, 1, 1), collect),
        Launch("collect", ("1", "1", "1"), (1, 1, 1), collect),
    )
    arrays, description = (
        {"x": random((2, 3)), "out": poisoned(6)},
        LaunchDescription(launches, (Workspace("w", "24"),)),
    )
    reports = simulator.run(TWO_LAUNCHES, description, find_arch("gfx942"), arrays, {"m": 2})
    assert [(x.entry, x.grid) for x in reports] == [("spread", (1, 2, 1)), ("collect", (1, 1, 1))]
    np.testing.assert_array_equal(arrays["out"], arrays["x"].T.ravel())


@pytest.mark.parametrize("shape", [{"threads": 1025}, {"shared_bytes": 1 << 20}, {"blocks": 3, "cluster": 2}])
def test_impossible_launches(shape):
    with pytest.raises(ArgumentError, match="cannot launch"):
        run("", **shape)


def test_unknown_op_is_named_with_its_line():
    with pytest.raises(UnsupportedError, match=r"math\.sin at kernel\.py:12"):
        run('%one = arith.constant 1.0 : f32  %s = math.sin %one : f32 loc("kernel.py":12:3)')


LONG_LOOP = "scf.for %j = %c0 to %c{} step %c1 {{ %square = arith.muli %j, %t : index }}"
COUNTING_FOR_EVER = """scf.while (%n = %i1) : (i32) -> i32 {
    %odd = arith.trunci %n : i32 to i1
    scf.condition(%odd) %n : i32
  } do { ^bb0(%n: i32):
    %next = arith.addi %n, %i2 : i32
    scf.yield %next : i32
  }"""


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (LONG_LOOP.format(10**10), {}),
        (LONG_LOOP.format(10), {"blocks": 2**31 - 1, "threads": 256}),
        (f"scf.for %outer = %c0 to %c10000000 step %c1 {{ {LONG_LOOP.format(100)} }}", {}),
        (COUNTING_FOR_EVER, {"work_limit": 10_000}),
    ],
)
def test_too_much_work_is_refused(body, options):
    with pytest.raises(UnsupportedError, match=r"rw\.simulate\(work_limit=\.\.\.\)"):
        run(body, **options)


def test_a_loop_that_changes_nothing_is_a_deadlock():
    with faults("deadlock", "endless loop"):
        run(COUNTING_FOR_EVER.replace("%i2", "%i0"))
