"""Layer norm's gradient, and the statistics under `torch.compile`, on large rows of equal values."""

import torch

import rockwise as rw


def constant_rows():
    return torch.tensor([[1e10], [-1.3e30], [torch.finfo(torch.float32).max]]).repeat(1, 77)


def test_layer_norm_gradient():
    x, grad = constant_rows().requires_grad_(), torch.randn(3, 77, generator=torch.Generator().manual_seed(0))
    with rw.simulate("sm_90a"):
        rw.layer_norm(x, eps=0.25).backward(grad)
    torch.testing.assert_close(x.grad.double(), 2 * (grad - grad.double().mean(1, keepdim=True)), rtol=0, atol=1e-5)


def test_compiled_std():
    with rw.simulate("sm_90a") as sim:
        deviation = torch.compile(lambda x: x.std(1), backend="rockwise")(constant_rows())
    assert sim.launches
    assert deviation.tolist() == [0, 0, 0]
