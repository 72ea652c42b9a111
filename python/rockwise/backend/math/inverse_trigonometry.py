"""The angle of a point, and the inverse functions that follow from it."""

from __future__ import annotations

import math

from rockwise.backend.math.coefficients import ATAN
from rockwise.backend.math.floats import absolute, copysign, fma, polynomial, sqrt, to_bits
from rockwise.ir.number import Number, select


def atan2(y: Number, x: Number) -> Number:
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    slope = select(rise == run, select(rise == 0, rise, 1), slope)  # Two zeros, or two infinities, have an angle too.
    square = slope * slope
    angle = fma(slope, square * polynomial(square, ATAN), slope)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return copysign(select(to_bits(x) < 0, math.pi - angle, angle), y)


def atan(x: Number) -> Number:
    return atan2(x, x.like(1))


def asin(x: Number) -> Number:
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Number) -> Number:
    return atan2(sqrt(fma(-x, x, 1)), x)
