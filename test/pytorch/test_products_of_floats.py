"""Products whose factors would overflow or vanish in some orders, against exact fractions."""

import itertools
import math
import operator
from fractions import Fraction

import pytest
import torch

import rockwise as rw
from support.pytorch import long_cases, poisoned_outputs

DTYPES = [torch.float32, *long_cases([torch.float64, torch.bfloat16])]


def rounded(fractions, dtype):
    most = Fraction(torch.finfo(torch.float64).max)
    return torch.tensor(
        [float(x) if abs(x) <= most else math.inf * (1 if x > 0 else -1) for x in fractions], dtype=dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_factors_of_every_size(dtype, device):
    """Each prefix takes a random size, from below the least number to above the greatest."""
    limits, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    least, most = int(math.log2(limits.tiny * limits.eps)), int(math.log2(limits.max)) - 1
    wanted, exponent, factors = torch.randint(least - 9, most + 9, (150,), generator=generator), 0, []
    for target, noise in zip(wanted.tolist(), torch.randn(150, generator=generator).tolist(), strict=True):
        exponent += (step := min(max(target - exponent, least), most))
        factors.append(math.ldexp(math.copysign(1 + math.tanh(noise) / 8, noise), step))
    x = torch.tensor(factors, dtype=torch.float64).to(dtype)
    exact = rounded(itertools.accumulate(map(Fraction, x.tolist()), operator.mul), dtype)
    with poisoned_outputs():
        prefixes, whole = rw.fuse(lambda x: (rw.cumprod(x, 0), rw.prod(x)))(x.to(device))
    tolerances = {"rtol": limits.eps * (1 if dtype.itemsize == 2 else 20), "atol": limits.tiny * limits.eps}
    torch.testing.assert_close(prefixes.cpu(), exact, **tolerances)
    torch.testing.assert_close(whole.cpu(), exact[-1], **tolerances)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_zero_beats_an_overflow_but_not_an_infinity(dtype, device):
    @rw.fuse
    def products(x, index):
        return rw.cumprod(x, 1), rw.prod(x, 1), rw.scatter_reduce(x[:, :1], 1, index, x[:, 1:], "prod")

    x = torch.arange(300, dtype=dtype, device=device).repeat(2, 1)
    x[1, 200] = math.inf
    with poisoned_outputs():
        prefixes, whole, scattered = products(x, torch.zeros(2, 299, dtype=torch.int32, device=device))
    exact = torch.zeros_like(x)
    exact[1, 200:] = math.nan
    torch.testing.assert_close((prefixes, whole, scattered), (exact, exact[:, -1], exact[:, -1:]), equal_nan=True)
