"""Compares a function with its reference, in values and in gradients."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

from rockwise.runtime.arrays import ArrayAdapter, _PyTorch


def long_cases(cases):
    """For `parametrize`, with the mark `long`."""
    return [pytest.param(*(x if isinstance(x, tuple) else [x]), marks=pytest.mark.long) for x in cases]


@contextlib.contextmanager
def poisoned_outputs():
    """Each tensor that Rockwise allocates starts as NaN, or as 99."""

    def poisoned(allocate):
        def call(*arguments, **options):
            tensor = allocate(*arguments, **options)
            if type(tensor) is torch.Tensor and not torch.compiler.is_compiling():
                tensor.fill_(math.nan if tensor.is_floating_point() else 99)
            return tensor

        return call

    with mock.patch.multiple(_PyTorch, empty=poisoned(_PyTorch.empty), empties=ArrayAdapter.empties):
        yield


def with_gradients(function, inputs):
    """The results, and then the gradients of the inputs that require one, for random gradients of the results."""
    results = pytree.tree_leaves(function(*inputs))
    differentiable = [x for x in results if x.requires_grad]
    if not differentiable:
        return results
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randint(-8, 9, x.shape, generator=generator).div(8).to(x) for x in differentiable]
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [*results, *torch.autograd.grad(differentiable, leaves, grads, allow_unused=True, materialize_grads=True)]


def widened(value):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def assert_near_float64(function, reference, *inputs):
    """Within a few roundings, of the narrowest input, of each result's largest element."""
    with poisoned_outputs():
        actual = with_gradients(function, inputs)
    eps = max(torch.finfo(x.dtype).eps for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point())
    for ours, exact in zip(actual, with_gradients(reference, [*map(widened, inputs)]), strict=True):
        largest = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(ours.double(), exact.double(), rtol=0, atol=max(2 * eps, 4e-6) * largest)


def assert_compiles_as_eager(function, *inputs, strict=True, **settings):
    """In shapes, dtypes, values, gradients and the results' strides."""
    compiled = torch.compile(function, backend="rockwise", fullgraph=True, options={"strict": strict}, **settings)
    with poisoned_outputs():
        actual = with_gradients(compiled, inputs)
    count = len(pytree.tree_leaves(function(*inputs)))
    for number, (ours, eager) in enumerate(zip(actual, with_gradients(function, inputs), strict=True)):
        tolerances = {"rtol": 2e-5, "atol": 2e-5} if eager.dtype == torch.float32 else {}
        torch.testing.assert_close(ours, eager, equal_nan=True, msg=lambda text, x=number: f"{x}: {text}", **tolerances)
        if number < count:
            steps = [(x, y) for x, y, size in zip(ours.stride(), eager.stride(), eager.shape, strict=True) if size > 1]
            assert all(x == y for x, y in steps) or not eager.numel(), (number, steps)
    return compiled
