"""Each family of ATen ops through the back end, against eager mode. None of these may stay with PyTorch."""

import math

import pytest
import torch
from torch.nn import functional as F

from support.pytorch import assert_compiles_as_eager


def views(x, y):
    first, second, third = x.split([1, 3, 2], -1)
    parts = [first.squeeze(-1), second.permute(2, 0, 1), third[1, ::2], x[0].t(), *y.unbind(0), *x.chunk(2, 1)]
    return [part * 2 for part in (*parts, y[None, :1].expand(3, 5, -1), x.transpose(0, 2).reshape(-1, 4))]


def creation(x, y):
    options = {"device": x.device}
    made = torch.arange(2, 14, 2, **options), torch.full((6,), 0.1, **options), torch.arange(0.0, 0.55, 0.1, **options)
    like = torch.zeros_like(x.mT), torch.full_like(x, 2.5, dtype=torch.int32), x.new_ones(3), torch.eye(3, 4, **options)
    return [x + each for each in made], like


def arithmetic(x, y):
    return [
        torch.add(x, y, alpha=3) - torch.sub(x, y, alpha=0.5) * (2 - x) / (y.abs() + 1),
        x**2 + x**3 + (y.abs() + 1) ** -0.5 + (x.abs() + 1) ** y + 2**x + x.abs().add(1).reciprocal(),
        torch.where(x > y, x.clamp(-0.5, 0.5), x.clamp(min=y).maximum(-y)).masked_fill(y < -1, -math.inf),
        torch.lerp(x, y, 0.25) + torch.addcmul(x, x, y, value=2) + x.sign(),
    ]


def rounding(x, y):
    x, y = x.detach() * 9, y.detach()
    whole, divisor = x.int(), (y * 3).int() | 1
    floats = [x.floor(), x.ceil(), x.round(), x.trunc(), x.div(y, rounding_mode="trunc"), x // y, x % 2.5, x.fmod(y)]
    integers = [whole // divisor, whole.div(divisor, rounding_mode="trunc"), whole % divisor, whole / divisor]
    bits = [whole & divisor, ~whole ^ 5, (x > 0) | (y > 0), torch.logical_not(whole), x.view(torch.int32)]
    return floats, integers, bits, x.half().float(), whole * 0.5, x.log().isnan(), x.log().nan_to_num(7.0)


def activations(x, y):
    smooth = [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.sigmoid(), x.tanh(), F.softplus(x), F.mish(x)]
    others = [x.relu(), F.leaky_relu(x, 0.2), F.elu(x), F.hardtanh(x), F.hardswish(x), F.logsigmoid(x)]
    return torch.stack(smooth), torch.stack(others), F.glu(x), x.exp() + x.abs().sqrt() * y.sin() - y.erf().cos().log()


def reductions(x, y):
    return x.sum(), x.mean((0, 2)), x.amax(1, keepdim=True), x.var(-1), x.std(0, correction=0), x.logsumexp(1), x.norm()


def positions_and_truth(x, y):
    x = x.detach()
    return (
        x.max(1),
        x.argmin(),
        (x > 1).any(2),
        (x > -2).all(),
        (x > 0).sum(0),
        x.prod(-1),
        x.sum(1, dtype=torch.float64),
    )


def normalizations(x, y):
    weight, bias = y[0], y[1]
    return x.softmax(1), x.log_softmax(-1), F.layer_norm(x, [6], weight, bias), F.rms_norm(x, [6], weight)


def norms_of_channels(x, y):
    weight, bias = y[:, 0], y[:, 1]
    return F.group_norm(x, 2, weight, bias), F.batch_norm(x, None, None, weight, bias, training=True)


def arrangements(x, y):
    z = x.clone()
    z[0, :, 1::2] = y[:, :3]
    z[:, 2] += 1
    joined = torch.cat([x, x.new_empty(0), y.expand(2, 4, 6)], 1)
    return z, joined, F.pad(x, (1, -2, 0, 3), value=0.5), x.flip(0, 2).roll(2, 1), y.repeat(2, 1).tril(-1), x.triu()


def lookups(x, y):
    index = torch.arange(6, device=x.device).mul(3).remainder(4).view(2, 3)
    read = F.embedding(index, y, padding_idx=2), x.gather(1, index[:, :, None].expand(2, 3, 5))
    x = x.detach()
    written = y.detach().scatter(0, index[:1], x[0]), x[0].scatter_add(0, index, x[1])
    return read, written, x.index_select(1, index[0]), x[:, index - 2], x[index % 2, -index - 1]


def losses(x, y):
    labels = torch.tensor([5, -100, 0, 2], device=x.device)
    return (
        F.cross_entropy(y, labels),
        F.mse_loss(x[0], y),
        F.binary_cross_entropy_with_logits(x[1], y.detach().sigmoid()),
    )


def products(x, y):
    return x @ y.T, torch.baddbmm(y[0, :4], x, x.mT, beta=0.5, alpha=2), F.linear(x, y, y[:, 0]).relu(), y @ y[0]


FAMILIES = [
    views,
    creation,
    arithmetic,
    rounding,
    activations,
    reductions,
    positions_and_truth,
    normalizations,
    norms_of_channels,
    arrangements,
    lookups,
    losses,
    products,
]


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, device):
    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 4, 6), (4, 6)])
    assert_compiles_as_eager(family, x, y)


def test_each_op_rounds_as_in_eager_mode(device):
    x, y = torch.randn(2, 500, device=device).bfloat16()

    def function(x, y):
        return (x + 256 - 256) * y + x * 0.1

    assert torch.equal(torch.compile(function, backend="rockwise")(x, y), function(x, y))


def test_operands_are_promoted_before_anything_else(device):
    def function(half, whole, byte, tenth):
        compared = half == whole, half / 2560 == tenth, whole + 2**24 == 2.0**24 + 256
        return compared, half - whole, torch.add(half, byte, alpha=2), half.fmod(byte), whole / 3, whole.sqrt()

    half, whole = torch.tensor([256.0, -1024.0], device=device).bfloat16(), torch.tensor([257, 1025], device=device)
    inputs = half, whole, torch.tensor([100, -128], device=device).char(), torch.tensor(0.1, device=device)
    assert_compiles_as_eager(function, *inputs)
    torch.set_default_dtype(torch.float64)
    try:
        assert_compiles_as_eager(function, *inputs)
    finally:
        torch.set_default_dtype(torch.float32)
