"""`rw.reduce_kernel` and the softmax kernel in the simulator, against NumPy in float64."""

import math

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from rockwise.api.reduce_kernel import softmax_kernel
from support.archs import MAIN_ARCHS

both_vendors = pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
OPS = ["sum", "prod", "max", "min", "mean", "argmax", "argmin"]
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def data(shape, dtype, op="sum"):
    generator = np.random.default_rng(math.prod(shape))
    if op == "prod":
        return generator.choice([-1, 1, 2], shape, p=[0.48, 0.48, 0.04]).astype(dtype)
    if dtype is np.bool_:
        return generator.random(shape) < 0.1
    if np.dtype(dtype).kind in "iu":
        return generator.integers(np.iinfo(dtype).min // 1024 - 100, np.iinfo(dtype).max // 1024 + 100, shape).astype(
            dtype
        )
    return (generator.standard_normal(shape) + {"max": -9, "min": 9}.get(op, 0)).astype(dtype)  # Padding must not win.


def check(kernel, x, axes, op, dtype=None):
    is_float = x.dtype.kind not in "iub"
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    lines = np.moveaxis(x.astype(np.float64 if is_float else np.int64), axes, range(len(kept), x.ndim))
    lines = lines.reshape(*kept, math.prod(x.shape[axis] for axis in axes))
    if op == "softmax":
        weights = np.exp(x.astype(np.float64) - x.astype(np.float64).max(axes, keepdims=True, initial=-np.inf))
        wanted = weights / weights.sum(axes, keepdims=True)
    else:
        wanted = getattr(np, op)(lines, axis=-1)
    if dtype is None:
        is_count = op.startswith("arg") or (op in ("sum", "prod") and not is_float)
        dtype = np.int64 if is_count else np.float32 if op in ("mean", "softmax") and not is_float else x.dtype
    y = np.full(np.shape(wanted), 77, dtype)
    kernel(x, out=y)
    if y.dtype.kind in "iub" or op in ("max", "min"):
        np.testing.assert_array_equal(y.astype(wanted.dtype), wanted)
        return
    noise = 1e-14 if dtype == np.float64 else 2e-6
    terms = {"sum": 1, "mean": 1 / max(lines.shape[-1], 1)}.get(op, 0) * np.linalg.norm(lines, axis=-1).max(initial=0)
    limits = ml_dtypes.finfo(dtype)
    bounds = {"rtol": float(limits.eps) + noise, "atol": noise * terms + float(limits.smallest_subnormal)}
    np.testing.assert_allclose(y.astype(np.float64), wanted, **bounds)


def kernel_for(shape, axes, op, dtype, arch):
    return (
        softmax_kernel(shape, axes, dtype, arch) if op == "softmax" else rw.reduce_kernel(shape, axes, op, dtype, arch)
    )


@both_vendors
@pytest.mark.parametrize("op", [*OPS, "softmax"])
@pytest.mark.parametrize("declared, shape, axes", [((None, 200), (7, 200), (1,)), ((None, None), (70, 9), (0,))])
def test_each_op(arch, op, declared, shape, axes):
    check(kernel_for(declared, axes, op, "f32", arch), data(shape, np.float32, op), axes, op)


@both_vendors
@pytest.mark.parametrize(
    "dtype, op",
    [
        (np.float64, "sum"),
        (np.float16, "mean"),
        (BF16, "argmax"),
        (BF16, "softmax"),
        (E4M3, "max"),
        (np.int8, "sum"),
        (np.uint8, "min"),
        (np.int32, "mean"),
        (np.int64, "prod"),
        (np.bool_, "max"),
    ],
)
def test_each_dtype(arch, dtype, op):
    check(kernel_for((5, 48), (1,), op, dtype, arch), data((5, 48), dtype, op), (1,), op)


@both_vendors
@pytest.mark.parametrize(
    "declared, shape, axes, op",
    [
        ((3, 5, 8), (3, 5, 8), (0, 2), "argmin"),
        ((None, 5, None), (3, 5, 12), (1,), "sum"),
        ((None, 5, 6), (3, 5, 6), (0, 1, 2), "max"),
        ((1, 1), (1, 1), (1,), "mean"),
        ((None,), (40_000,), (0,), "sum"),  # Blocks share the row.
        ((None, 5, 8), (3, 5, 8), (0, 2), "softmax"),
    ],
)
def test_axes(arch, declared, shape, axes, op):
    check(kernel_for(declared, axes, op, "f32", arch), data(shape, np.float32, op), axes, op)


@both_vendors
def test_one_kernel_takes_any_size_and_any_strides(arch):
    kernel, x = rw.reduce_kernel((None, None), -1, "sum", "f16", arch), data((6, 80), np.float16)
    misaligned = data((481,), np.float16)[1:].reshape(6, 80)
    for view in (
        x,
        x[:1, :8],
        x[:, :1],
        x.T[:9],
        x[::-2, 1::3],
        misaligned,
        np.broadcast_to(x[0], (3, 80)),
        x[:0],
        x[:, :0],
    ):
        check(kernel, view, (1,), "sum")
    out = np.full(12, 77, np.float16)
    kernel(x, out=out[::2])
    assert (out[::2] == kernel(x)).all() and (out[1::2] == 77).all()


@both_vendors
@pytest.mark.parametrize("op", ["argmax", "softmax"])
def test_the_variants_for_huge_arrays(arch, op):
    variants = [x for x in kernel_for((None, None), 1, op, "f32", arch).variants if "64-bit" in repr(x)]
    assert len(variants) == 2
    for variant in variants:
        check(variant, data((4, 40), np.float32), (1,), op)


@both_vendors
def test_empty_axes(arch):
    empty = np.zeros((3, 0), np.float32)
    assert rw.reduce_kernel((3, 0), 1, "prod", arch=arch)(empty).tolist() == [1, 1, 1]
    assert np.isnan(rw.reduce_kernel((None, None), 1, "mean", arch=arch)(empty)).tolist() == [True] * 3
    assert rw.reduce_kernel((3, 0), 0, "max", arch=arch)(empty).shape == (0,)
    with pytest.raises(rw.ArgumentError, match="d1 > 0"):
        rw.reduce_kernel((None, None), 1, "max", arch=arch)(empty)


@both_vendors
@pytest.mark.parametrize("op", ["max", "argmin"])
def test_nans_infinities_and_ties(arch, op):
    x = data((7, 200), np.float32)
    x[0, [150, 30]], x[1], x[2], x[3] = np.nan, -np.inf, np.inf, 0
    check(rw.reduce_kernel((None, 200), 1, op, "f32", arch), x, (1,), op)


def test_out_dtype():
    with pytest.raises(rw.UnsupportedError, match="cannot round its result to e8m0"):
        rw.reduce_kernel((5, 48), 1, "sum", "e8m0")
    check(rw.reduce_kernel((5, 48), 1, "sum", "bf16", out_dtype="f32"), data((5, 48), BF16), (1,), "sum", np.float32)


@both_vendors
def test_save_and_load(arch, tmp_path):
    kernel, x = rw.reduce_kernel((5, 48), 1, "sum", "f32", arch), data((5, 96), np.float32)
    kernel.save(tmp_path / "sum.rock")
    loaded = rw.load(tmp_path / "sum.rock")
    assert (loaded.config, loaded.binary) == (kernel.config, kernel.binary)
    for view in x[:, :48], x[:, ::2]:
        check(loaded, view, (1,), "sum")


@pytest.mark.parametrize("arch", MAIN_ARCHS)
def test_every_arch_gives_a_binary(arch):
    kernel = rw.reduce_kernel((None, 4096), (1,), "sum", "bf16", arch)
    assert kernel.binary.startswith(b"\x7fELF") and kernel.resources.spill_bytes == 0


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"op": "median"}, "unknown reduction 'median'"),
        ({"op": ["sum"]}, "unknown reduction"),
        ({"axes": 2}, "not distinct axes"),
        ({"axes": (1, -1)}, "not distinct axes"),
        ({"axes": ()}, "not distinct axes"),
        ({"shape": (4, -1)}, "the shape must have"),
        ({"shape": 4}, "the shape must have"),
        ({"shape": (4, 0), "op": "max"}, "max has no result over the empty axes"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(rw.ArgumentError, match=message):
        rw.reduce_kernel(**{"shape": (4, 8), "axes": 1} | arguments)


@pytest.mark.parametrize("x", [np.ones((4, 9), np.float32), np.ones((4, 8), np.float16), np.ones(8, np.float32)])
def test_an_array_that_does_not_fit(x):
    with pytest.raises(rw.ArgumentError):
        rw.reduce_kernel((None, 8), 1)(x)
