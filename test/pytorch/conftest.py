"""Each test with a `device` runs in the simulator, and again on a GPU. PyTorch's own ops are the reference."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    return request.param


@pytest.fixture(autouse=True)
def _fresh_compiler():
    import torch

    import rockwise.torch

    torch.compiler.reset()
    torch.manual_seed(0)
    rockwise.torch.report(clear=True)
