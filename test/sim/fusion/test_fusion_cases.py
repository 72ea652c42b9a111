"""Inputs that are known to break GPU kernels."""

import numpy as np
import pytest

import rockwise as rw
from support.fusion_cases import CASES


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
@pytest.mark.parametrize("case", CASES)
def test_case(case, arch):
    with rw.simulate(arch):
        case(lambda function, *arrays: function(*arrays))


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
def test_offsets_beyond_32_bits(arch):
    memory = np.zeros(2**31 + 4, np.int8)  # Only the pages that are touched take memory.
    x = np.lib.stride_tricks.as_strided(memory, (3, 4), (2**30, 1))
    x[...] = [[1], [2], [3]]
    with rw.simulate(arch):
        assert rw.sum(x, 1).tolist() == [4, 8, 12]
        rw.fuse(lambda x: x.copy_(x * 2))(x[::-1])
    assert x.tolist() == [[2] * 4, [4] * 4, [6] * 4]
