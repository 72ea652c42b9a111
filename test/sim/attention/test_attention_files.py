"""Attention kernels that were saved and loaded again, against float64."""

import numpy as np
import pytest

import rockwise as rw
from rockwise.base.dtypes import f16
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.variants import backward_kernel, forward_kernel
from rockwise.targets.archs import find_arch
from support.attention_cases import TOLERANCES, operands, reference

SPEC = AttentionSpec(dtype=f16, head_size=32, value_size=16, rows="few")
SHAPE, SCALE, DIAGONAL = (1, 2, 1, 20, 45, 32, 16), 0.25, 25


def saved_and_loaded(kernel, folder):
    """Only the first variant, since saving compiles each one."""
    kernel.variants[0].save(folder / "attention.rock")
    loaded = rw.load(folder / "attention.rock")
    assert (loaded.config, loaded.asm) == (kernel.config, kernel.asm)
    return loaded


def poisoned(like, dtype=np.float16):
    return np.full(like.shape, np.nan, dtype)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=TOLERANCES["f16"] * np.abs(wanted).max())


@pytest.fixture
def case():
    arrays = operands(SHAPE, "f16")
    return *arrays, *reference(*arrays, causal="bottom-right", scale=SCALE)


def test_forward(case, tmp_path):
    q, k, v, _, out, lse, *_ = case
    kernel = saved_and_loaded(forward_kernel(find_arch("sm_90a"), SPEC), tmp_path)
    assert_close(kernel(q, k, v, DIAGONAL, SCALE, out=(poisoned(out), poisoned(lse, np.float32))), (out, lse))


def test_backward(case, tmp_path):
    q, k, v, grad, out, lse, *gradients = case
    kernel = saved_and_loaded(backward_kernel(find_arch("gfx942"), SPEC), tmp_path)
    saved = out.astype(np.float16), lse.astype(np.float32)
    assert_close(kernel(q, k, v, grad, *saved, DIAGONAL, SCALE, out=tuple(map(poisoned, gradients))), gradients)
