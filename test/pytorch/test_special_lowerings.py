"""Special functions, rearrangements and the ops of optimisers through the back end, against eager mode."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

import rockwise.torch
from support.pytorch import assert_compiles_as_eager, long_cases

DTYPES = [torch.float32, *long_cases([torch.float64, torch.bfloat16, torch.float16, torch.int32])]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -0.75, 2.5, -7.0, 80.0, 1e-30, 3e30, -2e38, math.inf, -math.inf, math.nan]
UNARY = "acos acosh asin asinh atan atanh cosh deg2rad erfc log10 logit rad2deg signbit sinh tan"
BINARY = "atan2 copysign fmax fmin heaviside xlogy"


def assert_same_special_values(functions, *inputs):
    def every(*inputs):
        return [function(*inputs) for function in functions.values()]

    found = torch.compile(every, backend="rockwise", fullgraph=True, options={"strict": True})(*inputs)
    for name, ours, eager in zip(functions, found, every(*inputs), strict=True):
        eps = torch.finfo(eager.dtype).eps if eager.is_floating_point() else 0
        rtol = eps * (2 if eager.itemsize == 2 else 12)
        atol = eps * (name == "logaddexp2")  # It cancels at (-1, -1), where eager mode is not exact.
        torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True, msg=lambda x, y=name: f"{y}: {x}")
        if name not in ("fmax", "fmin", "logaddexp2"):  # C leaves open which of two zeros the first two give.
            assert torch.equal(ours.signbit()[eager == 0], eager.signbit()[eager == 0]), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_unary_functions_on_special_values(dtype, device):
    functions = {name: getattr(torch, name) for name in UNARY.split()}
    functions |= {"entr": torch.special.entr, "clamped logit": lambda x: x.logit(0.25)}
    if dtype.is_floating_point:
        functions |= {"frac": torch.frac, "sinc": lambda x: (x.clamp(-0.8, 0.8)).sinc()}
        functions |= {"tenths": lambda x: x.round(decimals=1), "tens": lambda x: x.round(decimals=-1)}
    assert_same_special_values(functions, torch.tensor(SPECIAL, device=device).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_binary_functions_on_special_values(dtype, device):
    names = BINARY.split() + ["hypot", "logaddexp", "logaddexp2"] * dtype.is_floating_point
    functions = {name: getattr(torch, name) for name in names} | {"xlog1py": torch.special.xlog1py}
    functions |= {"sign of a number": lambda a, b: a.copysign(-0.0), "log of a number": lambda a, b: a.xlogy(3)}
    values = torch.tensor(SPECIAL, device=device).to(dtype)
    assert_same_special_values(functions, *torch.cartesian_prod(values, values).T.contiguous())


@pytest.mark.parametrize("dtype", long_cases([torch.float32, torch.float64, torch.bfloat16]))
def test_gamma_functions_and_erfinv(dtype, device):
    sizes = torch.cat([torch.rand(3000) * 12, torch.randn(1000).mul(15).exp(), 1 - torch.rand(500).mul(-16).exp()])
    x = torch.cat([torch.tensor([*SPECIAL, 2, -2.5]).double(), sizes.double(), -sizes.double()]).to(dtype)

    def functions(x):
        return x.erfinv(), x.lgamma(), x.digamma()

    found = torch.compile(functions, backend="rockwise", options={"strict": True})(x.to(device))
    # Beside a root only the absolute error is small, except for those of lgamma at 1 and 2.
    floors, eps = (0, (x < 0) * 8, 1 + (x < 0) * 7), torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 12)
    *references, digamma = functions(wide := x.double())
    # Just above a pole PyTorch's own loses digits, so the reference reflects from the nearest one.
    reflected = (1 - wide).digamma() - math.pi / (math.pi * (wide - wide.round())).tan()
    references.append(reflected.where((wide < 0) & (wide != wide.round()), digamma))
    for ours, exact, floor in zip(found, references, floors, strict=True):
        ours, is_finite = ours.cpu(), exact.to(dtype).isfinite()
        torch.testing.assert_close(ours[~is_finite], exact.to(dtype)[~is_finite], equal_nan=True)
        is_near = (ours - exact).abs() <= eps * (exact.abs() + floor)
        assert not x[is_finite & ~is_near].tolist()


@pytest.mark.parametrize("dtype", long_cases([torch.float32, torch.float64]))
def test_trigamma_and_the_tails_of_the_normal_distribution(dtype, device):
    sizes = torch.cat([torch.rand(2000, dtype=torch.float64) * 30, torch.randn(1000).mul(15).exp().double()])
    x = torch.cat([torch.tensor(SPECIAL).double(), sizes, -sizes]).to(dtype)

    def functions(x):
        return x.polygamma(1), torch.special.erfcx(x), torch.special.log_ndtr(x)

    found = torch.compile(functions, backend="rockwise", options={"strict": True})(x.to(device))
    # PyTorch's own trigamma has only about nine digits, so the reference is Hurwitz's zeta function.
    wide, eps = x.double(), torch.finfo(dtype).eps
    reflected = (math.pi / (math.pi * (wide - wide.round())).sin()) ** 2 - torch.special.zeta(2, 1 - wide)
    trigamma = reflected.where(wide < 0, torch.special.zeta(2, wide.abs())).where(wide != math.inf, 0)
    # Where the result is about exp(x^2) or its inverse, either side may round that exponent.
    growths = 0, wide.clamp(-30, 0) ** 2, wide.clamp(0, 40) ** 2
    for ours, exact, growth in zip(found, [trigamma, *functions(wide)[1:]], growths, strict=True):
        ours, is_finite = ours.cpu(), exact.to(dtype).isfinite()
        torch.testing.assert_close(ours[~is_finite], exact.to(dtype)[~is_finite], equal_nan=True)
        is_near = (ours - exact).abs() <= eps * (12 + 2 * growth) * exact.abs() + torch.finfo(dtype).tiny
        assert not x[is_finite & ~is_near].tolist()


def distributions(x):
    return (x * x + 0.5).digamma(), (x * x + 2).mvlgamma(3), torch.special.erfcx(x), torch.special.log_ndtr(x * 3)


def distances_and_unpooling(x):
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    points = x.detach().reshape(-1, 3)
    return F.max_unpool2d(pooled * 2, indices, 2), torch.cdist(points, points[:5] + 3)


def gradients_of_special_functions(x):
    y = x.flip(0).sigmoid()
    return x.atan2(y) + x.hypot(y) + x.logaddexp(y) + y.logit() + x.fmax(y) + F.softshrink(x) + F.hardshrink(x)


def rearrangements(x):
    last = x.contiguous(memory_format=torch.channels_last)
    return F.pixel_shuffle(last, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2), x.rot90(1, (2, 3))


def sums_and_ranges(x):
    whole = (x.detach() * 50).int()
    steps = [torch.linspace(-1, 2.5, count, device=x.device) for count in (0, 1, 7)]
    filled = torch.empty_like(x).fill_(x.detach()[0, 0, 0, 0])
    sums = x.detach().log().nansum(1), whole.count_nonzero(), x.dist(x.flip(0), 3), torch.ops.aten.norm(x, 1, [2])
    steps.append(torch.logspace(-1, 2, 5, 3, device=x.device))
    return sums, steps, filled, whole << 3, whole >> (whole & 7)


@pytest.mark.parametrize(
    "family", [gradients_of_special_functions, distributions, distances_and_unpooling, rearrangements, sums_and_ranges]
)
@pytest.mark.long
def test_family(family, device):
    assert_compiles_as_eager(family, torch.randn(2, 4, 2, 6, device=device, requires_grad=True))


@pytest.mark.long
def test_foreach_ops(device):
    def function(first, second):
        scaled = torch._foreach_addcdiv(first, second, torch._foreach_exp(first), [0.5, -2])
        torch._foreach_lerp_(scaled, second, 0.25)
        torch._foreach_mul_(scaled, torch.stack(torch._foreach_norm(first)).sum())
        return torch._foreach_maximum(scaled, 0.1), torch._foreach_pow(2.0, torch._foreach_sub(first, second, alpha=3))

    first, second = ([torch.randn(shape, device=device) for shape in [(3, 5), (7,)]] for _ in range(2))
    assert_compiles_as_eager(function, first, second)


@pytest.mark.parametrize("name", ["SGD", *long_cases(["Adam", "AdamW", "RMSprop", "Adagrad"])])
def test_a_step_of_an_optimiser(name, device):
    ours = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in [(3, 5), (7,)]]
    theirs, options = copy.deepcopy(ours), {"momentum": 0.9} if name == "SGD" else {}
    first, second = (
        getattr(torch.optim, name)(x, lr=0.1, weight_decay=0.1, foreach=True, **options) for x in (ours, theirs)
    )
    compiled = torch.compile(first.step, backend="rockwise")
    for step in (first.step, compiled, compiled):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step()
        second.step()
    torch.testing.assert_close(ours, theirs)
    report = rockwise.torch.report()
    assert report.ops and not report.left
