"""sin, cos and tan. Each writes x as `quadrant * pi/2 + r`, and takes polynomials in r."""

from __future__ import annotations

import itertools
import math

from mlir.dialects import arith

from rockwise.backend.math.coefficients import COS, HALF_PI, SIN, TWO_OVER_PI
from rockwise.backend.math.divergence import rarely
from rockwise.backend.math.floats import (
    absolute,
    fma,
    format_of,
    is_finite,
    nearest_integer,
    polynomial,
    to_bits,
    width,
)
from rockwise.backend.math.pairs import Pair
from rockwise.ir.number import Number, select
from rockwise.ir.types import element_type

_HUGE = {32: 2.0**17, 64: 2.0**30}  # Up to here, three floats hold enough of pi/2.
_LEADING_ZEROS = 24  # Ahead of the bits of 2/pi, so that the window of the smallest huge number starts inside them.


def sin(x: Number) -> Number:
    return select(x == 0, x, _sine(*_reduce(x)))


def cos(x: Number) -> Number:
    quadrant, r = _reduce(x)
    return _sine(quadrant + 1, r)


def tan(x: Number) -> Number:
    quadrant, r = _reduce(x)
    return select(x == 0, x, _sine(quadrant, r) / _sine(quadrant + 1, r))


def _sine(quadrant: Number, r: Number) -> Number:
    square = r * r
    sine, cosine = fma(r * square, polynomial(square, SIN), r), fma(square, polynomial(square, COS), 1)
    result = select((quadrant & 1) == 0, sine, cosine)
    return select((quadrant & 2) == 0, result, -result)


def _reduce(x: Number) -> list[Number]:
    n, quadrant = nearest_integer(x, 2 / math.pi)
    r = x
    for part in HALF_PI[width(x)]:
        r = fma(n, -part, r)
    return rarely((absolute(x) > _HUGE[width(x)]) & is_finite(x), lambda: _reduce_huge(x), (quadrant, r))


def _reduce_huge(x: Number) -> tuple[Number, Number]:
    """Payne and Hanek's method: multiply the significand by just those bits of 2/pi that matter modulo 4."""
    form, bits = format_of(x), to_bits(absolute(x))
    implicit_one = 1 << form.fraction_bits
    significand = bits & (implicit_one - 1) | implicit_one
    exponent = (bits >> form.fraction_bits) - (form.bias + form.fraction_bits)
    first, second, third = _window_of_two_over_pi(exponent + (_LEADING_ZEROS - 2))

    # Two words of the product, in fixed point with two bits ahead of the point.
    partial = significand * second
    low, carry = _add_with_carry(partial, _high_product(significand, third))
    high = significand * first + _high_product(significand, second) + carry
    quadrant = (high + (1 << form.bits - 3)) >> form.bits - 2
    high -= quadrant << form.bits - 2

    # Half a word converts exactly, so nothing is lost when the leading bits cancel.
    half = form.bits // 2
    halves = high >> half, high & (1 << half) - 1, low.shift_right_unsigned(half), low & (1 << half) - 1
    a, b, c, d = (part.cast(element_type(x.type)) * 2.0 ** (2 - half * k) for k, part in enumerate(halves, 1))
    r = ((Pair.sum(a, b) + c + d) * Pair.constant(HALF_PI, x)).rounded()
    return select(x < 0, -quadrant, quadrant), select(x < 0, -r, r)


def _window_of_two_over_pi(start: Number) -> list[Number]:
    """Three words from the bit `start` on. Selects pick them, because a table would need memory."""
    size = width(start)
    digits, step = "0" * (_LEADING_ZEROS // 4) + TWO_OVER_PI, size // 4
    choices = (format_of(start).bias + 1) // size
    words = [start.like(int(digits[k * step : (k + 1) * step], 16)) for k in range(choices + 3)]
    while choices := choices // 2:
        skips = (start & choices * size) != 0
        words = [select(skips, later, word) for word, later in zip(words, words[choices:], strict=False)]
    shift = start & size - 1
    return [
        word << shift | following.shift_right_unsigned(1).shift_right_unsigned(size - 1 - shift)
        for word, following in itertools.pairwise(words)
    ]


def _high_product(a: Number, b: Number) -> Number:
    return Number(arith.MulUIExtendedOp(a.value, b.value).high)


def _add_with_carry(a: Number, b: Number) -> tuple[Number, Number]:
    total = a + b
    return total, Number(arith.cmpi(arith.CmpIPredicate.ult, total.value, a.value)).cast(element_type(a.type))
