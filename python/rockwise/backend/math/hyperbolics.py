"""The hyperbolic functions other than tanh, and the inverses of all three."""

from __future__ import annotations

import math

from rockwise.backend.math.coefficients import LN2
from rockwise.backend.math.exponentials import exp_of_pair, expm1
from rockwise.backend.math.floats import absolute, copysign, fma, sqrt
from rockwise.backend.math.logarithms import log1p
from rockwise.backend.math.pairs import Pair
from rockwise.ir.number import Number, select

_ONE_IS_NEGLIGIBLE = 2.0**60


def _half_exp(a: Number) -> Number:
    """It overflows later than `exp(a) / 2` does."""
    return exp_of_pair(Pair.constant(LN2, a) * a.like(-1) + a)


def sinh(x: Number) -> Number:
    a = absolute(x)
    growth = expm1(a)
    return copysign(select(a < 20, 0.5 * (growth + growth / (growth + 1)), _half_exp(a)), x)


def cosh(x: Number) -> Number:
    half = _half_exp(absolute(x))
    return half + 0.25 / half


def _log_of_sum_with_root(a: Number, excess: Number) -> Number:
    """`excess` is `a + sqrt(a^2 +- 1) - 1`, unless the square overflowed."""
    is_large = a > _ONE_IS_NEGLIGIBLE
    logarithm = log1p(select(is_large, a, excess))
    return select(is_large, logarithm + math.log(2), logarithm)


def asinh(x: Number) -> Number:
    a = absolute(x)
    return copysign(_log_of_sum_with_root(a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)), x)


def acosh(x: Number) -> Number:
    return select(x < 1, math.nan, _log_of_sum_with_root(x, (x - 1) + sqrt(fma(x, x, -1))))


def atanh(x: Number) -> Number:
    a = absolute(x)
    return copysign(0.5 * log1p(2 * a / (1 - a)), x)
