"""A quick set of the random programs, through `torch.compile` against eager mode."""

import pytest

from support.random_programs import check_compiled


@pytest.mark.parametrize("seed", range(6))
def test_random_program(seed, device):
    assert check_compiled(seed, device).startswith("equal")
