"""A long sum in true f32 is blocked."""

import numpy as np
import pytest

import rockwise as rw
from support.archs import RELATIVES
from support.fusion_fixtures import poison  # noqa: F401
from support.quantised import dequantised, quantised
from support.sweeps import sampled


def error(c, a, b):
    exact = a.astype(float) @ b.astype(float)
    return np.linalg.norm(c - exact) / np.linalg.norm(exact)


def error_of_blocks(a, b, block):
    """Each block is summed in order, and so are the blocks."""
    terms = np.pad(a[:, None] * b.T, ((0, 0), (0, 0), (0, -len(b) % block))).reshape(len(a), b.shape[1], -1, block)
    return error(terms.cumsum(3)[..., -1].cumsum(2)[..., -1], a, b)


def assert_is_blocked(c, a, b):
    assert error(c, a, b) < 1.5 * error_of_blocks(a, b, 512) < error_of_blocks(a, b, len(b))


def operands(k):
    random = np.random.default_rng(k)
    return random.standard_normal((8, k), np.float32), random.standard_normal((k, 16), np.float32)


@pytest.mark.parametrize(
    ("k", "arch"), sampled([(4200, "gfx942"), (50257, "gfx942"), (8200, "gfx1100"), (8200, "sm_90a")], 4200)
)
def test_a_long_product(k, arch):
    a, b = operands(k)
    kernel = rw.gemm_kernel(8, 16, None, "f32", arch, config={"block_m": 32, "block_n": 32, "threads": 64})
    assert_is_blocked(kernel(a, b), a, b)
    if k > 4200:
        with rw.simulate(arch):
            assert_is_blocked(rw.matmul(a, b), a, b)


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
def test_with_an_epilogue_or_a_packed_weight(arch):
    (a, b), parts = operands(8192), quantised(16, 8192, 128, 4, "f32")
    with rw.simulate(arch):
        assert_is_blocked(-rw.fuse(lambda a, b: -(a @ b))(a, b), a, b)
        assert_is_blocked(rw.linear(a, rw.pack_weight(*parts)), a, dequantised(*parts, 4, "f").T.astype("f"))


@pytest.mark.long
def test_parts_of_k_that_are_short_or_empty():
    a, b = operands(4100)
    for split_k in (3, 200):
        config = {"block_m": 32, "block_n": 32, "threads": 64, "split_k": split_k}
        assert error(rw.gemm_kernel(8, 16, 4100, "f32", "gfx942", config=config)(a, b), a, b) < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("arch", [arch for arch in rw.archs() if arch not in RELATIVES])
def test_no_default_kernel_spills(arch):
    for k, a_layout, b_layout in [(4096, "mk", "kn"), (8192, "mk", "kn"), (8192, "mk", "nk"), (8192, "km", "kn")]:
        kernel = rw.gemm_kernel(4096, 4096, k, "f32", arch, a_layout=a_layout, b_layout=b_layout)
        assert kernel.resources.spill_bytes == 0, (k, a_layout, b_layout)
