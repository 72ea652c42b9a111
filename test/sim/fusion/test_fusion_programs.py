"""A quick set of the random programs, through `@rw.fuse` against NumPy."""

import pytest

from support.random_programs import check_fused


@pytest.mark.parametrize("seed", range(16))
def test_random_program(seed):
    assert check_fused(seed) == "equal"
