import pytest

import rockwise as rw


@pytest.fixture(params=["gfx942", "sm_90a"])
def arch(request):
    """One arch for each wave size. Kernels without an arch of their own are simulated on it."""
    with rw.simulate(request.param):
        yield request.param


@pytest.fixture
def run(arch):
    """Calls a kernel on NumPy arrays, outputs included. The GPU tests replace it."""
    return lambda kernel, *arguments: kernel(*arguments)


@pytest.fixture
def run_once():
    """The same on one arch, for what does not depend on the wave size."""
    return lambda kernel, *arguments: kernel(*arguments)
