"""A quick set of the random programs, through `torch.compile` against eager mode."""

import pytest

from support.random_programs import check_compiled
from support.sweeps import sampled


@pytest.mark.parametrize("seed", sampled(range(6), 0, 1, 2))
def test_random_program(seed, device):
    assert check_compiled(seed, device).startswith("equal")
