"""exp and its kin. An f32 leans on the hardware's exp2; an f64 has none, and takes a polynomial."""

from __future__ import annotations

import math

from rockwise.backend.math import hardware
from rockwise.backend.math.coefficients import EXPM1, LN2, TANH
from rockwise.backend.math.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    fma,
    format_of,
    intrinsic,
    larger_number,
    nearest_integer,
    polynomial,
    power_of_two,
    scale,
    width,
)
from rockwise.backend.math.pairs import Pair
from rockwise.ir.number import Number, select

LOG2_E = math.log2(math.e)


def _saturating_exponent(x: Number) -> int:
    """2 to this power overflows, and its reciprocal rounds to 0."""
    return format_of(x).bias + format_of(x).fraction_bits + 2


def _clamp(x: Number, limit: float) -> Number:
    return at_most(at_least(x, -limit), limit)


def _less_ln2_times(x: Number, n: Number) -> Number:
    high, low = LN2[width(x)]
    return fma(n, -low, fma(n, -high, x))


def _expm1_near_zero(r: Number) -> Number:
    return fma(r * r, polynomial(r, EXPM1), r)


def exp2(x: Number) -> Number:
    if width(x) == 32:
        return intrinsic("exp2.f32", x)  # The instruction, with a scaling for subnormal results.
    x = _clamp(x, _saturating_exponent(x))
    n, exponent = nearest_integer(x, 1)
    return scale(1 + _expm1_near_zero((x - n) * math.log(2)), exponent)


def exp(x: Number) -> Number:
    if width(x) == 32:
        # exp(x) = 2^t exp(x - t ln 2), where the last factor undoes the rounding of t.
        # For a huge x that factor means nothing, and need only be positive.
        t = x * LOG2_E
        return exp2(t) * larger_number(1 + _less_ln2_times(x, t), 0.5)
    x = _clamp(x, _saturating_exponent(x) / LOG2_E)
    n, exponent = nearest_integer(x, LOG2_E)
    return scale(1 + _expm1_near_zero(_less_ln2_times(x, n)), exponent)


def exp_of_pair(x: Pair) -> Number:
    """Close enough to give the exact result whenever a float can hold it."""
    high = _clamp(x.high, _saturating_exponent(x.high) / LOG2_E)
    n, exponent = nearest_integer(high, LOG2_E)
    ln2_high, ln2_low = LN2[width(high)]
    r = Pair.sum(fma(n, -ln2_high, high), fma(n, -ln2_low, select(high == x.high, x.low, 0)))
    tail = fma(r.high * r.high, polynomial(r.high, EXPM1), fma(r.low, r.high, r.low))
    return scale((Pair(high.like(1), tail) + r.high).rounded(), exponent)


def expm1(x: Number) -> Number:
    form = format_of(x)
    bounded = at_most(at_least(x, -form.fraction_bits), (form.bias + 1.25) / LOG2_E)
    n, exponent = nearest_integer(bounded, LOG2_E)
    half_scale = power_of_two(exponent - 1)  # The whole would overflow a little too early.
    result = 2 * fma(half_scale, _expm1_near_zero(_less_ln2_times(bounded, n)), half_scale - 0.5)
    return select(absolute(x) < 2.0**-form.bits, x, result)


def tanh(x: Number) -> Number:
    if width(x) == 64:
        growth = expm1(2 * at_most(absolute(x), 20))
        return copysign(growth / (growth + 2), x)
    # No sign operation touches x or the result: LLVM would move it across a cast to 16 bits, where it costs more.
    square, t = x * x, x * (2 * LOG2_E)
    near_zero = x * fma(square, polynomial(square, TANH), 1)
    near_one = fma(hardware.reciprocal(hardware.exp2(absolute(t)) + 1), -2, 1)
    return select(square < 0.5625**2, near_zero, copysign(near_one, t))
