import pytest

from rockwise.runtime.device import first_gpu, open_device
from rockwise.targets.archs import find_arch


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def arch(request):
    """The arch that a test is parametrised with, if this GPU runs it; or else the GPU's own."""
    device = open_device(first_gpu())
    name = getattr(request, "param", device.arch.name)
    if not device.can_run(find_arch(name)):
        pytest.skip(f"{device.name} cannot run {name}")
    return name
