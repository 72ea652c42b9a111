"""Shapes, strides and special values, on one target for each way of loading tiles."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import rockwise as rw
from sim.gemm.checks import LAYOUTS, TARGETS, assert_is_product, check_product, operand, poisoned, small_kernel

on_each_target = pytest.mark.parametrize("arch", TARGETS)
in_each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def matmul(arch, a, b, **options):
    with rw.simulate(arch):
        return rw.matmul(a, b, **options)


@on_each_target
@in_each_layout
def test_aligned_operands(arch, layout):
    dtype = "f16" if layout.startswith("mk") else "bf16"
    kernel = small_kernel(arch, dtype, layout, out_dtype=dtype, persistent=True)
    config = kernel.config
    # Each block takes several tiles, and each tile goes round the ring more than twice. All three edges are ragged.
    sizes = 2 * config.block_m + 8, config.block_n + 24, (2 * config.stages + 1) * config.block_k + 8
    launch = check_product(kernel, *sizes, dtype, layout, out_dtype=dtype, batch=(2,), padding=8, sms=2)
    assert launch.variant == "aligned, 32-bit"
    check_product(kernel, 8, 8, 8, dtype, layout, out_dtype=dtype)


@pytest.mark.parametrize(  # These loads go through registers on every target.
    ("arch", "layout"), [*(("sm_90a", layout) for layout in LAYOUTS), ("sm_80", "km,nk"), ("gfx942", "mk,kn")]
)
def test_misaligned_views(arch, layout):
    kernel = small_kernel(arch, "f16", layout)
    assert check_product(kernel, 67, 35, 131, "f16", layout, batch=(2,), offset=3, padding=2).variant.startswith("any")
    check_product(kernel, 32, 32, 32, "f16", layout, offset=1)
    check_product(kernel, 27, 43, 35, "f16", layout, padding=5)  # The lines are aligned, but end inside a vector.
    for k in (3, 33, 133, 1001):
        a, _ = poisoned((1, k), "f16", transposed="km" in layout, padding=7)
        b, _ = poisoned((k, 1), "f16", transposed="nk" in layout, padding=7)
        a[...] = b[...] = 1
        assert kernel(a, b).item() == k


@on_each_target
def test_the_default_config(arch):
    check_product(lambda a, b, out: matmul(arch, a, b, out=out), 264, 272, 136, out_dtype="f16")


@on_each_target
def test_zero_and_negative_strides(arch):
    kernel, a, b = small_kernel(arch), operand((2, 40, 48), "f16"), operand((48, 24), "f16")
    for x, y in [
        (a, b),
        (a[::-1, ::-1], b[::-1]),
        (a[0, :, ::-1], b[:, ::-2]),
        (np.broadcast_to(a[0, :1], (40, 48)), np.broadcast_to(b[:1], (48, 24))),
        (np.broadcast_to(a[0, :1, :1], (40, 48)), b),
    ]:
        assert_is_product(kernel(x, y), x, y)
    c = poisoned((40, 24), "f32")[0][::-1, ::-1]
    assert_is_product(kernel(a[0], b, out=c), a[0], b)


@on_each_target
def test_one_row_and_one_step_of_k(arch):
    numbers = np.arange(97, dtype=np.float32)
    assert np.array_equal(matmul(arch, numbers[:, None], numbers[None]), np.outer(numbers, numbers))
    row = np.arange(128, dtype=np.float16)[None]
    assert np.array_equal(small_kernel(arch)(np.full((1, 1), 2, np.float16), row), 2 * row)


@on_each_target
def test_int8_sums_are_i32(arch):
    c = matmul(arch, np.full((1, 2), 100, np.int8), np.full((2, 1), 100, np.int8))
    assert c.dtype == np.int32 and c.item() == 20000


@on_each_target
def test_f32_is_not_tf32(arch):
    a = np.full((64, 64), 1024.5, np.float32)
    assert np.array_equal(matmul(arch, a, np.eye(64, dtype=np.float32)), a)


@on_each_target
def test_old_output_does_not_leak_in(arch):
    kernel, c = small_kernel(arch), np.full((2, 2), np.nan, np.float32)
    for _ in range(2):
        assert (kernel(np.ones((2, 256), np.float16), np.ones((256, 2), np.float16), out=c) == 256).all()


@on_each_target
def test_empty_axes(arch):
    for sizes in [(2, 3, 0), (0, 3, 2), (2, 0, 3)]:
        a, b, c = (poisoned([sizes[axis] for axis in axes], "f16")[0] for axes in [(0, 2), (2, 1), (0, 1)])
        assert (matmul(arch, a, b, out=c) == 0).all()


def test_a_batch_of_65536():
    a, b = operand((65536, 1, 1), "f16", 1), operand((65536, 1, 1), "f16", 2)
    assert np.array_equal(rw.matmul(a, b, out=poisoned(a.shape, "f16")[0]), a * b)


@on_each_target
def test_offsets_past_32_bits(arch):
    memory = np.zeros(2**31 + 32, np.int8)  # Only the pages that are written take memory.
    a = as_strided(memory, (3, 4), (2**30, 1))
    a[...] = [[1], [2], [3]]
    with rw.simulate(arch) as simulation:
        assert rw.matmul(a, np.ones((4, 1), np.int8)).ravel().tolist() == [4, 8, 12]
    assert simulation.launches[0].variant.endswith("64-bit")
    wide = as_strided(memory[-memory.ctypes.data % 16 :], (3, 16), (2**30, 1))
    wide[...], b = operand((3, 16), "i8"), operand((16, 8), "i8", transposed=True)
    with rw.simulate(arch) as simulation:
        assert_is_product(small_kernel(arch, "i8", "mk,nk")(wide, b, out=poisoned((3, 8), "i32")[0]), wide, b)
    assert simulation.launches[0].variant == "aligned, 64-bit"
