"""Tensors are recognised only if all that a launch depends on is the same."""

import pytest

from rockwise.runtime.torch_guards import SeenTensors

torch = pytest.importorskip("torch")

ADDRESSES, LAYOUTS = (64, 128), ("first", "second")
CHANGES = {
    "sizes": lambda x: x[:3],
    "strides": lambda x: x.T,
    "rank": lambda x: x[None],
    "dtype": lambda x: x.view(torch.int32),
    "device": lambda x: x.to("meta"),
    "sign": lambda x: torch._neg_view(x),
    "gradient": lambda x: x.detach().requires_grad_(),
    "class": lambda x: x.as_subclass(type("Other", (torch.Tensor,), {})),
    "in place": lambda x: x.t_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_noticed(change):
    seen, a, b = SeenTensors(torch), torch.ones(2), torch.ones(4, 4)
    assert seen.layouts_of((a, b), ADDRESSES) is None
    seen.remember((a, b), ADDRESSES, LAYOUTS)
    assert seen.layouts_of((a, b), ADDRESSES) is LAYOUTS
    assert seen.layouts_of((a, CHANGES[change](b)), ADDRESSES) is None


def test_parameters_are_recognised_only_without_gradients():
    seen, tensors = SeenTensors(torch), (torch.ones(2), torch.nn.Parameter(torch.ones(2)))
    with torch.no_grad():
        seen.remember((torch.ones(2), torch.ones(2)), ADDRESSES, LAYOUTS)
        seen.remember(tensors, ADDRESSES, LAYOUTS)
        assert seen.layouts_of(tensors, ADDRESSES) is LAYOUTS
    assert seen.layouts_of(tensors, ADDRESSES) is None


def test_nothing_is_recognised_without_guards(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    seen, tensors = SeenTensors(torch), (torch.ones(2), torch.ones(2))
    seen.remember(tensors, ADDRESSES, LAYOUTS)
    assert seen.layouts_of(tensors, ADDRESSES) is None
