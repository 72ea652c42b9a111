"""erf and erfc. Both sides of each range are computed, as that is cheaper than a branch."""

from __future__ import annotations

from rockwise.backend.math import hardware
from rockwise.backend.math.coefficients import ERF, ERFC, LOG2_ERFC
from rockwise.backend.math.exponentials import exp
from rockwise.backend.math.floats import absolute, at_most, copysign, fma, polynomial, width
from rockwise.ir.number import Number, select

_ERFC_VANISHES = {32: 10.5, 64: 27.5}


def erf(x: Number) -> Number:
    a = absolute(x)
    near_zero = fma(a, polynomial(a * a, ERF), a)
    # Past its range the f32 polynomial keeps falling, so it needs no clamp.
    tail = hardware.exp2(polynomial(a, LOG2_ERFC)) if width(x) == 32 else _erfc_of_positive(a)
    return copysign(select(a < 0.625, near_zero, 1 - tail), x)


def erfc(x: Number) -> Number:
    tail = _erfc_of_positive(absolute(x))
    return select(x < 0, 2 - tail, tail)


def _erfc_of_positive(a: Number) -> Number:
    """`(1 + 2 a) exp(a^2) erfc(a)` stays between 1 and 1.3, so a polynomial in a bounded variable fits it."""
    a = at_most(a, _ERFC_VANISHES[width(a)])
    flat = polynomial((a - 3) * hardware.reciprocal(a + 3), ERFC)
    inverse = hardware.reciprocal(fma(a, 2, 1))
    estimate = fma(flat, inverse, inverse)
    residual = fma(estimate, -2 * a, 1 - estimate) + flat
    square = a * a
    correction = fma(estimate, fma(-a, a, square), residual * inverse)  # For the division, and the square's rounding.
    return (estimate + correction) * exp(-square)
