"""What a kernel that uses TMA owes the hardware: proxy fences, and strides that a tensor map can hold."""

import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from sim.lang.arrays import poisoned, whole_numbers

_MAP_NORESERVE = 0x4000


@rw.kernel(threads=128)
def add_bands(x: rl.Input("f32", "m", 64), y: rl.Output("f32", 8, 64)):
    total = rl.full((8, 64), 0.0)
    for step in rl.pipelined(rl.ceil_div(x.shape[0], 8)):
        total += rl.load(rl.prefetch(x.tile((step * 8, 0), (8, 64)))[0], like=total)
    rl.store(total, y)


def product(adds_a):
    @rw.kernel(threads=128)
    def kernel(a: rl.Input("f16", 64, "k"), b: rl.Input("f16", "k", 64), c: rl.Output("f32", 64, 64)):
        sums, extra = rl.accumulator((64, 64), "f16"), rl.full((64, 64), 0.0)
        for step in rl.pipelined(a.shape[1] // 64):
            tiles = rl.prefetch_operands(sums, a.tile((0, step * 64), (64, 64)), b.tile((step * 64, 0), (64, 64)))
            if adds_a:
                extra += rl.load(tiles[0], like=extra)
            rl.gemm(*tiles, sums)
        rl.store(sums + extra, c)

    return kernel


def test_plain_loads_from_a_ring(run_once):
    a, b, c = whole_numbers((64, 320), np.float16), whole_numbers((320, 64), np.float16, seed=1), poisoned((64, 64))
    x, y = whole_numbers((40, 64)), poisoned((8, 64))
    with rw.simulate("sm_90a"):
        run_once(add_bands, x, y)
        run_once(product(adds_a=True), a, b, c)
    assert_array_equal(y, x.reshape(5, 8, 64).sum(0))
    assert_array_equal(c, a.astype(float) @ b.astype(float) + a.astype(float).reshape(64, 5, 64).sum(1))


def test_the_simulator_misses_no_fence_of_a_ring():
    lines = add_bands.for_arch("sm_90a").ir("target").splitlines()
    unfenced = rw.compile_mlir("\n".join(line for line in lines if "fence.proxy" not in line))
    with pytest.raises(rw.SimulationError, match=r"^race: .* no proxy fence"):
        unfenced(whole_numbers((40, 64)))


def test_wgmma_alone_needs_no_fence():
    before, after = (product(adds_a).for_arch("sm_90a").ir("threadwise") for adds_a in (False, True))
    assert after.count("rock.async_fence") == before.count("rock.async_fence") + 1


def _with_rows_apart(values, distance):
    """Only the pages that hold the rows take memory."""
    try:
        memory = mmap.mmap(-1, distance + 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError:
        pytest.skip("needs a terabyte of address space")
    array = as_strided(np.frombuffer(memory, values.dtype), values.shape, (distance, values.itemsize))
    array[...] = values
    return array


def test_strides_that_no_tensor_map_holds():
    a, b, x = (
        whole_numbers((2, 64), np.float16, -4, 4),
        whole_numbers((64, 64), np.float16, -4, 4),
        whole_numbers((2, 64)),
    )
    expected = a.astype(float) @ b.astype(float)
    with rw.simulate("sm_90a"):
        for distance in (2**39, 2**40):
            assert_array_equal(add_bands(_with_rows_apart(x, distance))[:2], x)
        assert_array_equal(rw.matmul(_with_rows_apart(a, 2**40), b), expected)
        assert_array_equal(rw.matmul(a, b, out=_with_rows_apart(poisoned((2, 64), np.float16), 2**40)), expected)
    assert "bulk.tensor" in add_bands.for_arch("sm_90a").variants[1].ir("target")  # 64-bit indices keep TMA.
