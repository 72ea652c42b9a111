"""Under the back end each random draw runs once, in its own pass and in program order, as in eager mode."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from support.pytorch import with_gradients


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sigmoid())
        return x * torch.rand_like(x)

    @staticmethod
    def backward(ctx, grad):
        first, second = (torch.randn(grad.shape, device=grad.device) for _ in range(2))
        return grad * torch.bernoulli(*ctx.saved_tensors) + first - second


@torch.library.custom_op("test_draws::untagged", mutates_args=())
def untagged(x: torch.Tensor) -> torch.Tensor:
    untagged_calls.append(x.shape)
    return torch.rand_like(x)


untagged.register_fake(lambda x: torch.empty_like(x))
untagged_calls = []


def dropped(x):
    return F.dropout(x.sin(), 0.5).sin(), x * (untagged(x.detach()) - untagged(x.detach()))


def equal_and_unused(x):
    F.dropout(x, 0.5)
    with torch.no_grad():
        noise = torch.empty_like(x).uniform_() - torch.empty_like(x).uniform_()
    return F.dropout(x, 0.5) * (torch.randn_like(x) - torch.randn_like(x)), x * noise, F.dropout(x, 1.0)


def in_place_and_strided(x):
    return F.dropout(x.t(), 0.5), x[:, ::2] * x.new_zeros(8, 6)[:, ::2].normal_(), F.rrelu(x, training=True)


def checkpointed(x):
    def block(x):
        return torch.native_dropout(x, 0.25, True)[0] * F.dropout(x, 0.5)

    return checkpoint(block, x, use_reentrant=False), torch.rand_like(x)


def in_a_custom_function(x):
    return Noisy.apply(x)


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        *((equal_and_unused, budget) for budget in (1, 0, None)),
        (dropped, 0.5),
        (in_place_and_strided, 1),
        (checkpointed, 1),
        (checkpointed, None),
        (in_a_custom_function, 1),
    ],
)
def test_draws_give_eager_modes_numbers(function, budget, device):
    """With no budget, nothing needs a gradient."""
    x, results = torch.randn(8, 6, device=device, requires_grad=budget is not None), []
    with torch._functorch.config.patch(activation_memory_budget=1 if budget is None else budget):
        for each in (function, torch.compile(function, backend="rockwise", fullgraph=True)):
            torch.manual_seed(3)
            results.append([*with_gradients(each, [x]), torch.rand(4, device=device)])
    torch.testing.assert_close(results[1], results[0])


def test_a_checkpointed_custom_op_runs_again_with_the_same_numbers(device):
    def block(x):
        return x * untagged(x.detach()) * untagged(x.detach())

    def function(x):
        return checkpoint(block, x, use_reentrant=False), torch.rand_like(x)

    x, results = torch.randn(8, device=device, requires_grad=True), []
    for each in (function, torch.compile(function, backend="rockwise", fullgraph=True)):
        torch.manual_seed(3)
        untagged_calls.clear()
        results.append([*with_gradients(each, [x]), torch.rand(4, device=device), len(untagged_calls)])
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize(("budget", "is_checkpointed"), [(0.5, False), (0, False), (1, True)])
def test_attentions_gradients_use_the_forward_mask(budget, is_checkpointed, device):
    """With the identity as values, the result is the dropped weights, and those give the gradient of the values."""

    def attend(q, v):
        return tuple(F.scaled_dot_product_attention(q, q, v, dropout_p=0.5) for _ in range(2))

    def function(q, v):
        return checkpoint(attend, q, v, use_reentrant=False) if is_checkpointed else attend(q, v)

    q, grad = torch.randn(2, 1, 1, 16, 16, device=device)
    v = torch.eye(16, device=device)[None, None].requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        first, second = torch.compile(function, backend="rockwise", fullgraph=True)(q, v)
    assert not torch.equal(first == 0, second == 0)
    torch.testing.assert_close(torch.autograd.grad((first, second), v, (grad, grad))[0], (first + second).mT @ grad)
