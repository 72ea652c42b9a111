"""The fields of a float, and the exact operations on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.number import Number, build, select
from rockwise.ir.types import element_type, integer_type


@dataclass(frozen=True)
class Format:
    bits: int
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


_FORMATS = {32: Format(32, 23, 127), 64: Format(64, 52, 1023)}


def width(x: Number) -> int:
    return element_type(x.type).width


def format_of(x: Number) -> Format:
    """Of a float, or of the integer that holds its bits."""
    return _FORMATS[width(x)]


def to_bits(x: Number) -> Number:
    return x.bitcast(integer_type(width(x)))


def from_bits(bits: Number) -> Number:
    return bits.bitcast(ir.F32Type.get() if width(bits) == 32 else ir.F64Type.get())


def intrinsic(name: str, *operands: Number) -> Number:
    """A call by name. The conversions to NVVM and ROCDL forbid most of the `llvm.intr` ops."""
    return Number(llvm.call_intrinsic(operands[0].type, f"llvm.{name}", [x.value for x in operands], [], []))


absolute = functools.partial(intrinsic, "fabs")
copysign = functools.partial(intrinsic, "copysign")
floor = functools.partial(intrinsic, "floor")
ceil = functools.partial(intrinsic, "ceil")
trunc = functools.partial(intrinsic, "trunc")
round_to_even = functools.partial(intrinsic, "rint")
sqrt = functools.partial(intrinsic, "sqrt")


def fma(a: Number, b: Number | float, c: Number | float) -> Number:
    """Always fused, which `vector.fma` does not promise: LLVM may split what that becomes."""
    return build("llvm.intr.fma", a.type, a, a.like(b), a.like(c))


def larger_number(x: Number, y: Number | float) -> Number:
    """A NaN loses."""
    return build("llvm.intr.maxnum", x.type, x, x.like(y))


def smaller_number(x: Number, y: Number | float) -> Number:
    return build("llvm.intr.minnum", x.type, x, x.like(y))


def at_most(x: Number, limit: float) -> Number:
    """A NaN stays."""
    return select(x > limit, limit, x)


def at_least(x: Number, limit: float) -> Number:
    return select(x < limit, limit, x)


def is_finite(x: Number) -> Number:
    return absolute(x) < math.inf


def round_half_away(x: Number) -> Number:
    whole = trunc(x)
    return select(absolute(x - whole) >= 0.5, whole + copysign(x.like(1), x), whole)


def nearest_integer(x: Number, factor: float) -> tuple[Number, Number]:
    """`x * factor`, rounded, as a float and as an integer. It must be small enough to have a fraction."""
    shifter = x.like(1.5 * 2.0 ** format_of(x).fraction_bits)  # Adding it pushes the fraction out.
    shifted = fma(x, factor, shifter)
    return shifted - shifter, to_bits(shifted) - to_bits(shifter)


def power_of_two(exponent: Number) -> Number:
    """The result must be a normal float."""
    form = format_of(exponent)
    return from_bits((exponent + form.bias) << form.fraction_bits)


def scale(x: Number, exponent: Number) -> Number:
    """`x * 2^exponent` for x near 1, in two steps so that it overflows and underflows as it should."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def polynomial(x: Number, table: Mapping[int, Sequence[float]]) -> Number:
    *lower, highest = table[width(x)]
    return functools.reduce(lambda total, coefficient: fma(total, x, coefficient), reversed(lower), x.like(highest))
