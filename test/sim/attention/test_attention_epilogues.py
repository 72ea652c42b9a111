"""Pointwise work on attention's result, in its kernel."""

import re

import ml_dtypes
import numpy as np
import pytest

import rockwise as rw
from support.attention_cases import operands, reference
from support.sweeps import sampled

RANDOM = np.random.default_rng(0)
SHAPES = {
    "prefill": (2, 4, 2, 70, 80, 32, 40),
    "decoding": (2, 4, 2, 1, 600, 32, 40),
    "one split": (2, 4, 2, 1, 50, 32, 40),
    "wide heads": (1, 2, 1, 1, 20, 32, 264),
}


def families(function, *arguments):
    return re.findall(r"^\d+ +(\w+)", str(function.explain(*arguments)), re.MULTILINE)


def gated(library, out, gate, scales):
    by_token = library.permute_dims(out * scales[:, None, None], (0, 2, 1, 3)).reshape(gate.shape)
    return by_token / (1 + library.exp(-gate)) + library.arange(gate.shape[2]) % 7 * 0.125


def gated_arguments(shape):
    (batch, heads, _, queries, _, _, size), (q, k, v, _) = shape, operands(shape, "f16")
    gate = RANDOM.normal(size=(batch, queries, heads * size)).astype(np.float16)
    return q, k, v, gate, RANDOM.normal(size=heads).astype(np.float32)


@pytest.mark.parametrize("arch", sampled(["sm_90a", "sm_80", "gfx942", "gfx1201"], "sm_90a"))
@pytest.mark.parametrize("name", sampled(SHAPES, "decoding"))
def test_a_gate_after_the_heads_are_joined(name, arch):
    q, k, v, *others = arguments = gated_arguments(SHAPES[name])
    function = rw.fuse(lambda q, k, v, *others: gated(rw, rw.attention(q, k, v), *others))
    expected = gated(np, reference(*operands(SHAPES[name], "f16"))[0], *(x.astype(np.float64) for x in others))
    with rw.simulate(arch, multiprocessors=12):
        np.testing.assert_allclose(function(q, k, v, *others), expected, rtol=0, atol=5e-3)
        assert families(function, *arguments) == ["attention"]


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_the_bits_are_those_of_separate_calls(arch):
    (q, k, v, residual), mask = operands((1, 2, 2, 9, 30, 32, 32), "f16"), RANDOM.normal(size=30).astype(np.float16)

    def work(out, residual, scale):
        return ((out + residual) * scale).astype("e4m3")

    function = rw.fuse(lambda q, k, v, mask, *x: work(rw.attention(q, k, v, mask=mask, softcap=2.0), *x))
    with rw.simulate(arch):
        for scale in (3.0, 200.0):
            expected = rw.fuse(work)(rw.attention(q, k, v, mask=mask, softcap=2.0), residual, scale)
            actual = function(q, k, v, mask, residual, scale)
            assert actual.dtype == ml_dtypes.float8_e4m3fn
            np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))
        assert families(function, q, k, v, mask, residual, 1.0) == ["attention"]


@pytest.mark.long
def test_layers_that_update_their_input_and_add_two_results():
    @rw.fuse
    def layers(x, k, v):
        x += rw.attention(x, k, v)
        return rw.attention(x, k, v) * 2 - rw.attention(x, v, k)

    x, k, v, grad = operands((1, 2, 2, 5, 7, 16, 16), "f32")
    updated = x + reference(x, k, v, grad)[0]
    expected = reference(updated, k, v, grad)[0] * 2 - reference(updated, v, k, grad)[0]
    np.testing.assert_allclose(layers(x, k, v), expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(x, updated, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "work",
    [
        lambda out, lse, w: (out * 2, out),
        lambda out, lse, w: out * lse[..., None],
        lambda out, lse, w: out + rw.flip(out, 3),
        lambda out, lse, w: (out * 2).sum(3),
        lambda out, lse, w: out * (w[..., :5] @ w),
        lambda out, lse, w: out[:, :1] * 2,
    ],
    ids=["used twice", "lse", "rearranged", "reduced", "beside a matmul", "a part"],
)
def test_other_work_stays_outside(work):
    function = rw.fuse(lambda q, k, v, w: work(*rw.attention(q, k, v, return_lse=True), w))
    arguments = operands((1, 2, 2, 5, 7, 16, 16), "f16")
    assert families(function, *arguments)[-1] != "attention"


@pytest.mark.long
@pytest.mark.parametrize(("arch", "size"), [("sm_90a", 64), ("sm_90a", 128), ("sm_80", 64), ("gfx942", 64)])
def test_a_gate_does_not_spill(arch, size):
    x = np.empty((2, 4, 4096, size), np.float16)
    function = rw.fuse(lambda q, k, v, gate: rw.attention(q, k, v, causal=True) * rw.sigmoid(gate))
    assert function.kernel(x, x, x, x, arch=arch).resources.spill_bytes == 0
    with rw.simulate(arch):
        assert families(function, x, x, x, x) == ["attention"]
        assert families(function, *[np.empty((1, 1, 9, 4 * size), np.float16)] * 4) == ["attention", "pointwise"]
