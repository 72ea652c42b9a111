"""Powers, roots and remainders."""

from __future__ import annotations

import math

from mlir import ir

from rockwise.backend.math import hardware
from rockwise.backend.math.coefficients import TWO_THIRDS
from rockwise.backend.math.divergence import count_down
from rockwise.backend.math.exponentials import exp_of_pair
from rockwise.backend.math.floats import (
    absolute,
    copysign,
    format_of,
    from_bits,
    is_finite,
    sqrt,
    to_bits,
    trunc,
    width,
)
from rockwise.backend.math.logarithms import log_as_pair
from rockwise.backend.math.pairs import Pair
from rockwise.ir.number import Number, select
from rockwise.ir.types import element_type


def rsqrt(x: Number) -> Number:
    if width(x) == 64:
        return 1 / sqrt(x)
    is_subnormal = x < format_of(x).smallest_normal
    root = hardware.rsqrt(select(is_subnormal, x * 2.0**24, x))
    return select(is_subnormal, root * 2.0**12, root)


def cbrt(x: Number) -> Number:
    return copysign(exp_of_pair(log_as_pair(absolute(x)) * (Pair.constant(TWO_THIRDS, x) * x.like(0.5))), x)


def _multiplied_out(x: Number, exponent: Number) -> Number | None:
    count = exponent.constant
    return math.prod([x] * (int(count) - 1), start=x) if count is not None and count in (1, 2, 3) else None


def _signed_power(x: Number, y: Number, is_odd: Number) -> Number:
    base = absolute(x)
    magnitude = select((base == 1) | (y == 0), 1, exp_of_pair(log_as_pair(base) * y))
    return select(is_odd, copysign(magnitude, x), magnitude)


def power(x: Number, y: Number) -> Number:
    """With the special cases of C's `pow`."""
    if (product := _multiplied_out(x, y)) is not None:
        return product
    is_whole, half = trunc(y) == y, y * 0.5
    result = _signed_power(x, y, is_odd=is_whole & (trunc(half) != half))
    return select((x < 0) & is_finite(x) & ~is_whole, math.nan, result)


def float_to_integer_power(x: Number, n: Number) -> Number:
    """In f64, because an f32 would round a large exponent."""
    if (product := _multiplied_out(x, n)) is not None:
        return product
    f64 = ir.F64Type.get()
    return _signed_power(x.cast(f64), n.cast(f64), is_odd=(n & 1) != 0).cast(element_type(x.type))


def integer_power(x: Number, n: Number) -> Number:
    """Wraps around. A negative power is truncated, so it is 0 unless x is 1 or -1."""
    if (product := _multiplied_out(x, n)) is not None:
        return product

    def square_and_multiply(rest: Number, square: Number, product: Number) -> tuple[Number, ...]:
        return rest >> 1, square * square, select((rest & 1) != 0, product * square, product)

    *_, result = count_down(square_and_multiply, select(n < 0, n & 1, n), x, x.like(1))
    return select((n < 0) & (x != 1) & (x != -1), 0, result)


def _significand_and_exponent(x: Number) -> tuple[Number, Number]:
    """As integers. The exponent is biased, and that of a subnormal is 1."""
    bits, fraction_bits = to_bits(x), format_of(x).fraction_bits
    exponent = (bits >> fraction_bits).maximum(1)
    return bits - ((exponent - 1) << fraction_bits), exponent


def remainder(x: Number, y: Number) -> Number:
    """C's `fmod`, which is exact: a long division of the significands, in steps of a word's spare bits."""
    form, a, b = format_of(x), absolute(x), absolute(y)
    (dividend, high), (divisor, low) = _significand_and_exponent(a), _significand_and_exponent(b)
    divisor = divisor.maximum(1)

    def bring_down(distance: Number, rest: Number) -> tuple[Number, Number]:
        shift = distance.maximum(0).minimum(form.bits - form.fraction_bits - 1)
        return distance - shift, (rest << shift).remainder_unsigned(divisor)

    _, rest = count_down(bring_down, high - low, dividend.remainder_unsigned(divisor))
    magnitude = rest.cast(element_type(x.type)) * 2.0**-form.fraction_bits * from_bits(low << form.fraction_bits)
    return select(is_finite(x) & (b > 0), select(a < b, x, copysign(magnitude, x)), math.nan)
