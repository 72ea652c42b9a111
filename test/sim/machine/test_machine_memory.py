"""Bounds, alignment, uninitialised reads, races and bank conflicts."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from rockwise.abi.description import Workspace
from sim.machine.harness import aligned, faults, poisoned, random, run, without

TILE = "workgroup(%tile: memref<4096xf32, #shared>)"
ONE = "%one = arith.constant 1.0 : f32\n"


def read_at(x, offset, width=1, alignment=1):
    element = {"f": "f32", "i": "i8"}[x.dtype.kind]
    body = f"""%at = arith.constant {offset} : index
        %v = vector.load %x[%at] {{alignment = {alignment}}} : memref<?x{element}>, vector<{width}x{element}>
        vector.store %v, %out[%c0] : memref<?x{element}>, vector<{width}x{element}>"""
    out = poisoned(width, element)
    run(body, threads=1, x=x, out=out)
    return out.tolist()


NUMBERS = np.arange(48, dtype=np.float32)
GRID = NUMBERS.reshape(6, 8)


@pytest.mark.parametrize(
    "view",
    [GRID, GRID[1:4, 2:5], GRID[::-2, ::-1], GRID.T[::3], GRID[2, 3, ...], np.broadcast_to(GRID[1, 1:4], (5, 3))],
)
@pytest.mark.parametrize("width", [1, 3])
def test_only_real_elements_may_be_read(view, width):
    first, elements = int(view.flat[0]), set(view.ravel().tolist())
    for start in range(-1, 49, 2):
        wanted = list(range(start, start + width))
        if elements.issuperset(wanted):
            assert read_at(view, start - first, width) == wanted
        else:
            with faults("out-of-bounds", f"element {start - first} of x"):
                read_at(view, start - first, width)


def test_huge_strides_cost_no_memory():
    x = as_strided(np.empty(2**31 + 4, np.int8), (3, 4), (2**30, 1))
    x[...] = [[1], [2], [3]]
    body = """%at = affine.apply affine_map<(t) -> (t floordiv 4 * 1073741824 + t mod 4)>(%t)
        %v = memref.load %x[%at] : memref<?xi8>
        %w = arith.addi %v, %v : i8
        memref.store %w, %x[%at] : memref<?xi8>"""
    run(body, threads=12, x=x)
    assert x.sum(axis=1).tolist() == [8, 16, 24]
    with faults("overflow", "thread 8 .* overflows 32 bits, and memref.load"):
        run(body, threads=12, index_bits=32, x=x)


def test_alignment_is_of_the_real_address():
    x = aligned(NUMBERS, offset=4)
    assert read_at(x, 3, 4, alignment=16) == [3, 4, 5, 6]
    with faults("misaligned", "4 bytes past a multiple of 16"):
        read_at(x, 4, 4, alignment=16)


VIEW = """%all = gpu.dynamic_shared_memory : memref<?xi8, #shared>
    %view = memref.view %all[%c{}][] : memref<?xi8, #shared> to memref<{}xf32, #shared>
    %v = arith.constant dense<1.0> : vector<2xf32>
    %at = arith.muli %t, %c2 : index
    vector.store %v, %view[%at] {{alignment = 8}} : memref<{}xf32, #shared>, vector<2xf32>"""


@pytest.mark.parametrize(
    ("shift", "size", "kind"), [(0, 63, "out-of-bounds"), (264, 64, "out-of-bounds"), (4, 64, "misaligned")]
)
def test_views_of_shared_memory(shift, size, kind):
    run(VIEW.format(256, 64, 64), shared_bytes=512)
    with faults(kind, "shared memory"):
        run(VIEW.format(shift, size, size), shared_bytes=512)


@pytest.mark.parametrize(
    "buffer", ["%tile[%t] : memref<4096xf32, #shared>", "%own[%t] : memref<32xf32>", "%scratch[%t] : memref<?xf32>"]
)
def test_uninitialised_reads(buffer):
    body = f"""{ONE} %own = memref.alloca() : memref<32xf32>
        %writes = arith.cmpi ne, %t, %cSKIPPED : index
        scf.if %writes {{ memref.store %one, {buffer} }}
        %v = memref.load {buffer}
        memref.store %v, %out[%t] : memref<?xf32>"""
    options = {"attributions": TILE, "workspaces": (Workspace("scratch", "128"),), "out": poisoned(32)}
    run(body.replace("SKIPPED", "99"), **options)
    assert (options["out"] == 1).all()
    with faults("uninitialized", "thread 9 of block"):
        run(body.replace("SKIPPED", "9"), **options)


def exchange(buffer, distance, barrier):
    return f"""%other = arith.xori %t, %c{distance} : index
        %v = memref.load %x[%t] : memref<?xf32>
        memref.store %v, {buffer.format("%t")} loc("swap.py":1:1)
        {barrier} // after the write
        %w = memref.load {buffer.format("%other")} loc("swap.py":2:1)
        {barrier} // after the read
        memref.store %w, {buffer.format("%t")} loc("swap.py":3:1)
        memref.store %w, %x[%t] : memref<?xf32>"""


SHARED, GLOBAL = "%tile[{}] : memref<4096xf32, #shared>", "%x[{}] : memref<?xf32>"
WARP_SYNC = "%ALL = arith.constant -1 : i32 nvvm.bar.warp.sync %ALL : i32"


@pytest.mark.parametrize(
    ("arch", "buffer", "distance", "barrier"),
    [
        ("sm_80", SHARED, 64, "gpu.barrier"),
        ("sm_80", GLOBAL, 64, "gpu.barrier"),
        ("sm_80", SHARED, 1, f"scf.for %once = %c0 to %c1 step %c1 {{ {WARP_SYNC} }}"),
        ("sm_80", SHARED, 32, "nvvm.barrier id = %i3 number_of_threads = %i128"),
        ("gfx942", SHARED, 64, "amdgpu.lds_barrier"),
        ("gfx942", SHARED, 33, 'llvm.fence syncscope("wavefront") acq_rel'),
        ("gfx1100", GLOBAL, 32, "gpu.barrier"),
    ],
)
def test_each_barrier_of_an_exchange_is_needed(arch, buffer, distance, barrier):
    body, x = exchange(buffer, distance, barrier), random(128)
    expected = x[np.arange(128) ^ distance]
    run(body, arch, 128, attributions=TILE, x=x)
    np.testing.assert_array_equal(x, expected)
    with faults("race", r"swap\.py:2, thread \d+ .* reads .* write by thread \d+ .*swap\.py:1"):
        run(without(body, "after the write"), arch, 128, attributions=TILE, x=x)
    with faults("race", r"swap\.py:3, thread \d+ .* writes .* read by thread \d+ .*swap\.py:2"):
        run(without(body, "after the read"), arch, 128, attributions=TILE, x=x)


@pytest.mark.parametrize(
    ("arch", "buffer", "barrier"),
    [
        ("sm_80", SHARED, f"scf.for %once = %c0 to %c1 step %c1 {{ {WARP_SYNC} }}"),
        ("gfx942", GLOBAL, "amdgpu.lds_barrier"),
        ("gfx942", SHARED, 'llvm.fence syncscope("wavefront") acq_rel'),
    ],
)
def test_a_barrier_that_is_too_weak(arch, buffer, barrier):
    with faults("race"):
        run(exchange(buffer, 64, barrier), arch, 128, attributions=TILE, x=random(128))


@pytest.mark.parametrize("buffer", [SHARED, GLOBAL])
def test_one_store_may_repeat_only_a_value(buffer):
    body = f"%v = memref.load %y[%t] : memref<?xf32>  memref.store %v, {buffer.format('%c0')}"
    run(body, attributions=TILE, x=poisoned(1), y=np.ones(32, np.float32))
    with faults("race"):
        run(body, attributions=TILE, x=poisoned(1), y=random(32))


@pytest.mark.parametrize("blocks", [2, 40])  # In one cohort, and in several.
def test_blocks_are_not_ordered(blocks):
    body = f"""%v = memref.load %x[%c0] : memref<?xf32>
        gpu.barrier
        %at = affine.apply affine_map<(t, b) -> (t + ({blocks - 1} - b))>(%t, %b)
        %last = arith.cmpi eq, %at, %c0 : index
        scf.if %last {{ memref.store %v, %x[%c0] : memref<?xf32> }}"""
    with faults("race", rf"block \({blocks - 1}, 0, 0\) writes element 0 of x during the read .* block \(0, 0, 0\)"):
        run(body, "sm_80", 1024, blocks, x=random(1))


@pytest.mark.parametrize("blocks", [1, 3])
def test_a_write_races_with_any_of_many_readers(blocks):
    """Four waves read. The second, which has neither the lowest nor the highest thread, misses the barrier."""
    body = """%second = affine.apply affine_map<(t) -> (t floordiv 32)>(%t)
        %is_late = arith.cmpi eq, %second, %c1 : index    %leads = arith.cmpi eq, %t, %c0 : index
        %v = memref.load %x[%b] : memref<?xi32>
        gpu.barrier // all
        scf.if %is_late {} else { nvvm.barrier id = %i1 number_of_threads = %i96 }
        %w = arith.addi %v, %i1 : i32
        scf.if %leads { memref.store %w, %x[%b] : memref<?xi32> }"""
    run(body, threads=128, blocks=blocks, x=(x := np.arange(blocks, dtype=np.int32)))
    assert x.tolist() == list(range(1, blocks + 1))
    with faults("race", "read by thread 32 "):
        run(without(body, "all"), threads=128, blocks=blocks, x=x)


def test_a_barrier_that_some_never_reach():
    with faults("deadlock", "thread 0 .* and 31 more wait in gpu.barrier"):
        run("%some = arith.cmpi ult, %t, %c32 : index  scf.if %some { gpu.barrier }", threads=64)


def test_roles_in_separate_branches_run_side_by_side():
    body = """%consumes = arith.cmpi ult, %t, %c32 : index
        %produces = arith.cmpi uge, %t, %c32 : index
        %lane = gpu.lane_id
        scf.if %consumes {
          nvvm.barrier id = %i1 number_of_threads = %i64
          %v = memref.load %tile[%lane] : memref<4096xf32, #shared>
          memref.store %v, %out[%lane] : memref<?xf32>
        }
        scf.if %produces {
          %v = memref.load %x[%lane] : memref<?xf32>
          memref.store %v, %tile[%lane] : memref<4096xf32, #shared>
          nvvm.barrier.arrive id = %i1 number_of_threads = %i64
        }"""
    x, out = random(32), poisoned(32)
    run(body, threads=64, attributions=TILE, x=x, out=out)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(("kind", "fold"), [("addi", np.add), ("maxs", np.maximum), ("xori", np.bitwise_xor)])
@pytest.mark.parametrize("bins", [2, 100])
def test_atomics_in_shared_and_global_memory(kind, fold, bins):
    body = f"""%at = affine.apply affine_map<(t, b) -> (b * 128 + t)>(%t, %b)
        %bin = arith.remui %t, %c{bins} : index
        %v = memref.load %x[%at] : memref<?xi32>
        memref.store %i0, %bins[%t] : memref<128xi32, #shared>
        gpu.barrier
        %old = memref.atomic_rmw {kind} %v, %bins[%bin] : (i32, memref<128xi32, #shared>) -> i32
        gpu.barrier // done
        %owns = arith.cmpi ult, %t, %c{bins} : index
        scf.if %owns {{
          %part = memref.load %bins[%t] : memref<128xi32, #shared>
          %older = memref.atomic_rmw {kind} %part, %out[%t] : (i32, memref<?xi32>) -> i32
        }}"""
    x, out, expected = random(384, "i32"), np.zeros(bins, np.int32), np.zeros(bins, np.int32)
    fold.at(expected, np.arange(384) % 128 % bins, x)
    options = {"attributions": "workgroup(%bins: memref<128xi32, #shared>)", "x": x, "out": out}
    run(body, "sm_80", 128, 3, **options)
    np.testing.assert_array_equal(out, expected)
    with faults("race"):
        run(without(body, "done"), "sm_80", 128, 3, **options)


LAST_BLOCK_SUMS = """%blocks = gpu.grid_dim x
    %at = affine.apply affine_map<(t, b) -> (b * 512 + t)>(%t, %b)
    %v = memref.load %x[%at] : memref<?xf32>
    memref.store %v, %parts[%at] : memref<?xf32>
    gpu.barrier // gather
    %leads = arith.cmpi eq, %t, %c0 : index
    scf.if %leads {
      llvm.fence syncscope("SCOPE") release // release
      %counter = builtin.unrealized_conversion_cast %count : memref<?xi32> to !llvm.ptr<1>
      %ticket = llvm.atomicrmw add %counter, %i1 syncscope("SCOPE") monotonic : !llvm.ptr<1>, i32
      llvm.fence syncscope("SCOPE") acquire // acquire
      memref.store %ticket, %flag[] : memref<i32, #shared>
    }
    gpu.barrier
    %ticket = memref.load %flag[] : memref<i32, #shared>
    %before = arith.index_cast %ticket : i32 to index
    %arrived = arith.addi %before, %c1 : index
    %last = arith.cmpi eq, %arrived, %blocks : index
    scf.if %last {
      gpu.barrier
      %zero = arith.constant 0.0 : f32
      %sum = scf.for %block = %c0 to %blocks step %c1 iter_args(%s = %zero) -> f32 {
        %from = affine.apply affine_map<(t, b) -> (b * 512 + t)>(%t, %block)
        %part = memref.load %parts[%from] : memref<?xf32>
        %added = arith.addf %s, %part : f32
        scf.yield %added : f32
      }
      memref.store %sum, %out[%t] : memref<?xf32>
      scf.if %leads { memref.store %i0, %count[%c0] : memref<?xi32> }
    }"""


@pytest.mark.parametrize(("arch", "scope", "blocks"), [("sm_80", "device", 3), ("gfx942", "agent", 35)])
def test_the_last_block_to_arrive_sums_the_parts(arch, scope, blocks):
    def launch(body):
        x, out, count = random((blocks, 512)), poisoned(512), np.zeros(1, np.int32)
        flag, parts = "workgroup(%flag: memref<i32, #shared>)", (Workspace("parts", str(x.nbytes)),)
        run(body, arch, 512, blocks, attributions=flag, workspaces=parts, x=x, out=out, count=count)
        np.testing.assert_allclose(out, x.sum(axis=0, dtype=float), atol=1e-5)

    body = LAST_BLOCK_SUMS.replace("SCOPE", scope)
    launch(body)
    for tag in ("gather", "release", "acquire"):
        with faults("race", "of parts"):
            launch(without(body, tag))
    with faults("race", "of parts"):
        launch(LAST_BLOCK_SUMS.replace("SCOPE", "workgroup"))


@pytest.mark.parametrize(
    ("arch", "width", "element", "conflicts"),
    [
        ("sm_80", 1, "t", 0),
        ("sm_80", 1, "0", 0),
        ("sm_80", 1, "t * 2", 2),
        ("sm_80", 1, "t * 32", 62),
        ("sm_80", 1, "t * 33", 0),
        ("sm_80", 4, "t * 4", 0),
        ("sm_80", 4, "t * 32", 56),
        ("gfx942", 2, "t * 2", 0),
        ("gfx942", 2, "t * 4", 4),
        ("gfx950", 4, "t * 4", 0),
        ("gfx950", 4, "t * 64", 60),
        # Any 16 consecutive lanes cover the banks, but lanes 0 to 3 and 20 to 23 are served together.
        ("gfx950", 4, "(t floordiv 16 * 16 + (t + t floordiv 16 * 12) mod 16) * 4", 4),
    ],
)
def test_bank_conflicts(arch, width, element, conflicts):
    body = f"""{ONE} scf.for %j = %t to %c4096 step %c64 {{ memref.store %one, %tile[%j] : memref<4096xf32, #shared> }}
        gpu.barrier
        %at = affine.apply affine_map<(t) -> ({element})>(%t)
        %v = vector.load %tile[%at] {{alignment = {4 * width}}} : memref<4096xf32, #shared>, vector<{width}xf32>"""
    assert run(body, arch, 64, 3, attributions=TILE) == 3 * conflicts
