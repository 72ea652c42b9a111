"""Random graphs of views, pointwise ops and reductions, against NumPy."""

import pytest

from support.random_graphs import MODES, check_in_simulator
from support.sweeps import sampled


@pytest.mark.parametrize("arch", ["gfx942", "sm_90a"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("number", sampled(range(4), 0, 1))
def test_random_graph(number, mode, arch):
    check_in_simulator(100 * MODES.index(mode) + 2 * number + (arch == "sm_90a"), mode, arch)
