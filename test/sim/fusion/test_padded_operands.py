"""An operand with rows of an odd length, which several matmuls read, is padded once."""

import numpy as np
import pytest

import rockwise as rw
from rockwise.fusion import padding


def gradients(logits, x, w, scale):
    grad = logits if scale is None else (logits * scale).astype("f16")
    return grad.T @ x, grad @ w + 1, x.T @ grad[:, :], w.T @ grad[2:].T


@pytest.mark.parametrize("is_computed", [False, True])
def test_values(monkeypatch, is_computed):
    monkeypatch.setattr(padding, "LAUNCH_SECONDS", -1)  # So that small arrays are padded too.
    random = np.random.default_rng(0)
    logits, x, w = (random.normal(size=x).astype(np.float16) for x in [(40, 37), (40, 24), (37, 24)])
    fused, scale = rw.fuse(gradients), 2.0 if is_computed else None
    assert "[40, 40]" in str(fused.explain(logits, x, w, scale))
    grad, wide_x, wide_w = np.float64(logits) * (scale or 1), np.float64(x), np.float64(w)
    for ours, exact in zip(fused(logits, x, w, scale), gradients(grad, wide_x, wide_w, None), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "rearrange", [lambda x: x, lambda x: x.T, lambda x: x.reshape(-1, 13)], ids=["as it is", "transposed", "reshaped"]
)
def test_an_operand_that_is_a_padded_product(monkeypatch, rearrange):
    def function(x, a, b):
        return rearrange(x @ a).astype(np.float32) @ b

    monkeypatch.setattr(padding, "LAUNCH_SECONDS", -1)
    random = np.random.default_rng(0)
    x, a = (random.integers(1, 4, shape).astype(np.float16) for shape in [(21, 24), (24, 39)])
    b = random.integers(1, 4, (rearrange(x @ a).shape[1], 17)).astype(np.float32)
    x[0, 0] = np.inf  # It makes NaN of the first product's padding.
    with np.errstate(invalid="ignore"):
        expected = function(x, a, b)
    np.testing.assert_array_equal(rw.fuse(function)(x, a, b), expected)


def test_the_kernel_that_computes_an_operand_pads_it():
    @rw.fuse
    def head(logits, x, w):
        grad = rw.exp(logits).astype("f16")
        return grad.T @ x, grad @ w

    arrays = [np.empty(x, np.float16) for x in [(4096, 5001), (4096, 64), (5001, 64)]]
    text = str(head.explain(*arrays))
    assert "[4096, 5008]" in text
    assert "repack" not in text
