"""Logarithms. NVIDIA's instruction has no correct digits near 1, so these are polynomials on every target."""

from __future__ import annotations

import math

from rockwise.backend.math import hardware
from rockwise.backend.math.coefficients import ATANH, LN2, LOG1P, TWO_THIRDS
from rockwise.backend.math.floats import fma, format_of, from_bits, polynomial, to_bits, width
from rockwise.backend.math.pairs import Pair
from rockwise.ir.number import Number, select
from rockwise.ir.types import element_type, integer_type


def _split(x: Number) -> tuple[Number, Number]:
    """The floats n and f for which a positive x is `2^n (1 + f)`, with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = format_of(x)
    is_subnormal = x < form.smallest_normal
    bits = to_bits(select(is_subnormal, x * 2.0**form.fraction_bits, x))
    exponent = (bits - to_bits(x.like(math.sqrt(0.5)))) >> form.fraction_bits
    n = exponent.cast(integer_type(32)).cast(element_type(x.type))
    return select(is_subnormal, n - form.fraction_bits, n), from_bits(bits - (exponent << form.fraction_bits)) - 1


def _log1p_near_zero(f: Number) -> Number:
    if width(f) == 32:
        return fma(f * f, polynomial(f, LOG1P), f)
    s = f / (2 + f)  # Then log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    square = s * s
    return fma(s, fma(square, fma(square, polynomial(square, ATANH), 2 / 3), -f), f)


def _with_special_values(x: Number, logarithm: Number) -> Number:
    return select(x > 0, select(x < math.inf, logarithm, x), select(x == 0, x.like(-math.inf), math.nan))


def _plus_ln2_times(x: Number, n: Number) -> Number:
    high, low = LN2[width(x)]
    return fma(n, high, fma(n, low, x))


def log(x: Number) -> Number:
    n, f = _split(x)
    return _with_special_values(x, _plus_ln2_times(_log1p_near_zero(f), n))


def log2(x: Number) -> Number:
    n, f = _split(x)
    return _with_special_values(x, fma(_log1p_near_zero(f), math.log2(math.e), n))


def log10(x: Number) -> Number:
    return log(x) * math.log10(math.e)


def log1p(x: Number) -> Number:
    total = 1 + x
    n, f = _split(total)
    lost = (x - (total - 1)) * hardware.reciprocal(total)
    result = _with_special_values(total, _plus_ln2_times(_log1p_near_zero(f) + lost, n))
    return select(total == 1, x, result)


def log_as_pair(x: Number) -> Pair:
    """With some 10 bits more than a float has. Where `high` is not finite, `low` means nothing."""
    n, f = _split(x)
    inverse = hardware.reciprocal(2 + f)
    quotient = f * inverse
    s = Pair(quotient, fma(-quotient, f, fma(quotient, -2, f)) * inverse)
    square = s * s
    series = Pair.constant(TWO_THIRDS, x) + square.high * polynomial(square.high, ATANH)
    result = Pair.constant(LN2, x) * n + (Pair(2 * s.high, 2 * s.low) + s * square * series)
    return Pair(_with_special_values(x, result.high), result.low)
