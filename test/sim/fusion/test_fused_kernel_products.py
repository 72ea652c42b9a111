"""`fused.kernel` on the products that are more than a matmul, with run-time sizes. Small integers keep them exact."""

import numpy as np
import pytest

import rockwise as rw
from support.sweeps import sampled

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.float16, low=-2, high=3):
    return RANDOM.integers(low, high, shape).astype(dtype)


def convolved(module, x, w, bias):
    if module is rw:
        return rw.relu(rw.conv2d(x, w, bias, stride=2, padding=1))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.maximum(np.einsum("nchwrs,kcrs->nkhw", windows[:, :, ::2, ::2], w) + bias[:, None, None], 0)


def grouped(module, a, b, ends):
    if module is rw:
        return rw.grouped_matmul(a, b, ends) + 1
    padded = np.concatenate([b, 0 * b[:1]])
    return np.einsum("mk,mkn->mn", a, padded[np.searchsorted(ends, np.arange(len(a)), "right")]) + 1


def gated(module, x, gate, up):
    return module.maximum(x @ gate.T, 0) * (x @ up.T)


def dequantised(module, x, packed, scales):
    codes = module.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, -1).astype(x.dtype)
    return x @ ((codes - 8) * scales[:, :, None]).reshape(packed.shape[0], -1).T


# By the name of the GPU kernel that it should get: the function, and its arguments for three sizes.
CASES = {
    "convolution": (convolved, lambda m, n, k: (integers(m, k, 7, m + 8), integers(n, k, 3, 3), integers(n))),
    "grouped_matmul": (
        grouped,
        lambda m, n, k: (integers(m, k), integers(3, k, n), np.array([m // 3, m // 3, m * 4 // 5], np.int32)),
    ),
    "paired_gemm": (gated, lambda m, n, k: (integers(m, k), integers(n, k), integers(n, k))),
    "gemm_with_prologue": (
        dequantised,
        lambda m, n, k: (integers(m, 576), integers(n, 288, dtype=np.uint8, low=0, high=256), integers(n, 18)),
    ),
}


def kernel_of(name, arch, dynamic):
    function, arguments = CASES[name]
    return rw.fuse(lambda *x: function(rw, *x)).kernel(*arguments(5, 72, 16), arch=arch, dynamic=dynamic)


def check(kernel, name, sizes, order="C"):
    function, arguments = CASES[name]
    arrays = [x.copy(order) for x in arguments(*sizes)]
    expected = function(np, *(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays)).astype(np.float16)
    np.testing.assert_array_equal(kernel(*arrays, out=np.full(expected.shape, np.nan, np.float16)), expected)


@pytest.mark.parametrize("name", sampled(CASES, "gemm_with_prologue"))
def test_the_first_variant_is_saved_and_loaded(name, tmp_path):
    kernel = kernel_of(name, "sm_80", {0: [0, 3] if name == "convolution" else 0})
    assert name in kernel.ir()
    kernel.variants[0].save(tmp_path / "fused.rock")
    check(rw.load(tmp_path / "fused.rock"), name, (6, 72, 16))


@pytest.mark.long
@pytest.mark.parametrize(("name", "arch"), list(zip(CASES, ["gfx942", "sm_90a"] * 2, strict=True)))
def test_all_sizes_and_strides_after_saving(name, arch, tmp_path):
    kernel_of(name, arch, True).save(tmp_path / "fused.rock")
    kernel = rw.load(tmp_path / "fused.rock")
    for sizes, order in [((6, 72, 16), "C"), ((1, 8, 8), "C"), ((19, 5, 3), "C"), ((3, 9, 24), "F"), ((0, 8, 8), "C")]:
        check(kernel, name, sizes, order)
