"""Attention inside `@rw.fuse`, where it is a kernel among the others."""

import numpy as np
import pytest

import rockwise as rw
from support.attention_cases import operands, reference


@pytest.fixture(autouse=True)
def _on_sm_80():
    with rw.simulate("sm_80"):
        yield


def assert_close(result, expected):
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=5e-3 * abs(expected).max(initial=0))


def test_a_layer_reads_the_projection_and_the_heads_in_place():
    @rw.fuse
    def layer(x, w):
        q, k, v = (
            rw.permute_dims(rw.linear(x, w).reshape(2, 9, 3, 2, 16)[:, :, part], (0, 2, 1, 3)) for part in range(3)
        )
        return x + rw.permute_dims(rw.attention(q, k, v, causal=True), (0, 2, 1, 3)).reshape(2, 9, 32)

    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 9, 32)).astype(np.float16), random.normal(0, 0.2, (96, 32)).astype(np.float16)
    q, k, v = (x.astype(np.float64) @ w.T).reshape(2, 9, 3, 2, 16).transpose(2, 0, 3, 1, 4)
    assert_close(layer(x, w), x + reference(q, k, v, q, causal=True)[0].transpose(0, 2, 1, 3).reshape(2, 9, 32))
    plan = layer.explain(x, w)
    assert len(plan.kernels) == 2  # The residual is added in the kernel of attention.
    assert "attention" in str(plan).splitlines()[2]


@pytest.mark.long
def test_a_training_step_takes_its_seed_at_run_time():
    @rw.fuse
    def step(q, k, v, grad, seed):
        options = {"mask": rw.arange(7, like=q) != 2, "dropout": 0.25, "seed": seed + 1}
        saved = rw.attention(q, k, v, return_lse=True, **options)
        _, dk, dv = rw.attention_backward(grad, q, k, v, *saved, **options)
        k.copy_(k - dk)  # The kernels above must have read k by then.
        return dv

    for seed in (1, 2):
        q, k, v, grad = operands((1, 2, 1, 5, 7, 16, 16), "f16")
        *_, dk, dv = reference(q, k, v, grad, mask=np.arange(7) != 2, dropout=0.25, seed=seed + 1)
        updated = k - dk
        assert_close(step(q, k, v, grad, seed), dv)
        assert_close(k, updated)
    assert step.cache_info().misses == 1


def test_a_growing_cache_needs_few_plans():
    decode = rw.fuse(lambda q, k, v, length: rw.attention(q, k[:, :, :length], v[:, :, :length]))
    q, k, v, grad = operands((1, 2, 1, 1, 1024, 16, 16), "f16")
    for length in (0, 1, 2, 33, 600, 1024):
        assert_close(decode(q, k, v, length), reference(q, k[:, :, :length], v[:, :, :length], grad)[0])
    assert decode.cache_info().misses <= 3
