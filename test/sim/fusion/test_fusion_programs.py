"""A quick set of the random programs, through `@rw.fuse` against NumPy."""

import pytest

from support.random_programs import check_fused
from support.sweeps import sampled


@pytest.mark.parametrize("seed", sampled(range(16), *range(8)))
def test_random_program(seed):
    assert check_fused(seed) == "equal"
