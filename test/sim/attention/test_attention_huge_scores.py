"""Attention whose scores are too large for f32 to hold their scaled max or their log-sum-exp precisely."""

import numpy as np
import pytest

import rockwise as rw
from support.attention_cases import operands, reference
from support.huge_scores import check_huge, check_one_hot

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_the_higher_of_two_huge_scores_wins(arch):
    q, k, v = (np.float16(x).reshape(1, 1, -1, 1) for x in ([30_000, -30_000], [30_000, 15_000], [1, 2]))
    with rw.simulate(arch):
        out, lse = rw.attention(q, k, v, return_lse=True)
    assert out.ravel().tolist() == [1, 2]
    assert lse.ravel().tolist() == [9e8, -4.5e8]


@pytest.mark.parametrize("options", [{"scale": 1.0}, {"scale": 0.3, "causal": True}, {"scale": 1e-30}])
def test_bf16_up_to_the_end_of_the_range(options):
    with rw.simulate("sm_90a", multiprocessors=2):
        check_huge((1, 2, 1, 70, 270, 40, 32), "bf16", **options)


def test_random_huge_scores_give_each_row_one_key():
    with rw.simulate("sm_90a", multiprocessors=2):
        check_one_hot((1, 2, 1, 70, 140, 40, 32), "bf16")


def test_one_huge_row_is_found_among_the_heads_of_a_group():
    q, k, v, grad = operands((2, 4, 2, 40, 50, 40, 32), "bf16")
    q[1, 3, 39] *= 1e12
    with rw.simulate("sm_90a", multiprocessors=2):
        dv = rw.attention_backward(grad, q, k, v, *rw.attention(q, k, v, return_lse=True))[2]
    np.testing.assert_allclose(dv.astype(np.float64), reference(q, k, v, grad)[4], rtol=0, atol=0.03)


@pytest.mark.parametrize("shape", [(1, 1, 1, 70, 270, 16, 16), (1, 8, 1, 1, 1100, 16, 16)])
def test_f16_weights_stay_in_range_in_prefill_and_with_split_keys(shape):
    with rw.simulate("sm_90a", multiprocessors=12):
        check_huge(shape, "f16", backward=False, scale=0.3)


@pytest.mark.long
def test_dropout():
    with rw.simulate("gfx942"):
        check_huge((1, 2, 1, 40, 80, 16, 16), "f16", dropout=0.3, seed=np.int64([3]))


@pytest.mark.long
def test_a_negative_scale_and_a_boolean_mask():
    with rw.simulate("gfx942"):
        check_huge((1, 2, 1, 40, 80, 16, 16), "f16", backward=False, scale=-1.0, mask=RANDOM.random((40, 80)) < 0.7)


@pytest.mark.long
def test_f32_under_an_additive_mask():
    mask = np.where(RANDOM.random((40, 80)) < 0.7, 0, -np.inf).astype(np.float32)
    mask[5] = -np.inf
    with rw.simulate("sm_80"):
        check_huge((1, 2, 1, 40, 80, 16, 16), "f32", mask=mask)
