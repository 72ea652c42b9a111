"""What a kernel that uses TMA owes the hardware: proxy fences, and strides that a tensor map can hold."""

import mmap

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import rockwise as rw
from rockwise import lang as rl
from rockwise.layout.builders import TopDownBuilder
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


def sum_of_taps(stride, padding, images_beyond=0):
    """The sums of three taps along one axis. With `images_beyond`, the last images are not to be read."""

    @rw.kernel(threads=128, arch="sm_90a")
    def kernel(x: rl.Input("f32", "n", "w", 32), y: rl.Output("f32", 32, 32)):
        n, w, total = x.shape[0].as_index(), x.shape[1].as_index(), rl.full((32, 32), 0.0)
        count, length = n - images_beyond, (w + 2 * padding - 3) // stride + 1
        for tap in rl.pipelined(3):
            builder = TopDownBuilder(pixel=count * length, channel=32).merge("pixel", image=count, place=length)
            builder.const_dim("one", 1, 2).below().embed("n", n, image=1).embed("w", w, one=tap - padding, place=stride)
            view = x.under(builder.build("n", "w", "channel"))
            total += rl.load(rl.prefetch(view.tile((0, 0), (32, 32)))[0], like=total)
        rl.store(total, y)

    return kernel


@pytest.mark.parametrize(
    ("stride", "padding", "beyond", "is_im2col"), [(2, 1, 0, True), (9, 1, 0, False), (1, 0, 1, False)]
)
def test_the_im2col_mode_serves_only_what_it_can(run_once, stride, padding, beyond, is_im2col):
    kernel, x, y = sum_of_taps(stride, padding, beyond), whole_numbers((3, 11, 32)), poisoned((32, 32))
    run_once(kernel, x, y)
    padded = np.pad(x[: 3 - beyond], ((0, 0), (padding, padding), (0, 0)))
    sums = (padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:])[:, ::stride].reshape(-1, 32)
    assert_array_equal(y, np.pad(sums, ((0, 32 - len(sums)), (0, 0))))
    assert ("im2col" in kernel.ir("loops")) == is_im2col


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
