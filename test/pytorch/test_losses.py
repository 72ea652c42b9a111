"""The gradients of the losses over classes."""

import pytest
import torch
from torch.nn import functional as F

import rockwise.torch
from support.pytorch import assert_compiles_as_eager, long_cases


@pytest.mark.parametrize(
    ("shape", "reduction", "smoothing"),
    [((6, 5), "mean", 0.0), *long_cases([((5,), "none", 0.0), ((2, 5, 3, 2), "none", 0.0), ((3, 5, 2), "sum", 0.1)])],
)
def test_cross_entropy_with_weights_and_ignored_labels(device, shape, reduction, smoothing):
    def function(logits, labels, weight):
        return F.cross_entropy(logits, labels, weight, ignore_index=2, reduction=reduction, label_smoothing=smoothing)

    torch.manual_seed(0)
    logits, weight = torch.randn(shape, device=device, requires_grad=True), torch.rand(5, device=device)
    labels = torch.randint(5, shape[:1] + shape[2:] if len(shape) > 1 else (), device=device)
    for each in (labels, torch.full_like(labels, 2)):
        assert_compiles_as_eager(function, logits, each, weight)


def test_the_gradient_of_a_cross_entropy_reduces_nothing():
    logits, labels = torch.randn(6, 5, requires_grad=True), torch.randint(5, (6,))
    loss = torch.compile(lambda *x: F.cross_entropy(*x), backend="rockwise")(logits, labels)
    with rockwise.torch.profile() as profile:
        loss.backward()
    assert {x.name.partition("_")[0] for x in profile.kernels} == {"pointwise"}


def test_the_sum_of_a_line_with_one_scattered_value(device):
    def function(x, index, values):
        one_hot = torch.zeros_like(x).scatter(1, index, values)
        return one_hot * one_hot.sum(1, keepdim=True), one_hot.sum(0, keepdim=True)

    index = torch.randint(4, (4, 1), device=device)
    assert_compiles_as_eager(function, torch.randn(4, 4, device=device), index, torch.randn(4, 1, device=device))
