"""Math on tiles and on scalars. docs/math.md states the errors.

Integers become f32 where a function needs floats.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

from mlir import ir

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.ir.number import Number, build, constant, select
from rockwise.ir.types import dtype_of, element_type, index_type, integer_type, scalar_type, with_element
from rockwise.lang.locations import located
from rockwise.lang.promotion import convert
from rockwise.lang.register_tiles import Tile, elementwise
from rockwise.lang.scalars import absolute, power


def _apply(function: Callable[..., Number], *operands: Any, needs_float: bool = True, **options: Any) -> Any:
    if any(isinstance(operand, Tile) for operand in operands):
        return elementwise(function, *operands, needs_float=needs_float, **options)
    dtype = _scalar_dtype(operands, needs_float)
    is_mixed = not all(isinstance(x, Number) and x.is_float for x in operands)
    working = dtypes.f32 if dtype.is_float and dtype.bits < 32 and is_mixed else dtype
    values = [
        convert(x, dtype_of(x.type), working) if isinstance(x, Number) else constant(x, scalar_type(working))
        for x in operands
    ]
    longest = max(values, key=lambda x: x.is_vector)
    value = function(*(x.unify(longest)[0] for x in values))
    value = value if working is dtype else convert(value, working, dtype)
    is_index = not dtype.is_float and any(isinstance(x, Number) and x.type == index_type() for x in operands)
    return value.cast(index_type()) if is_index else value


def _scalar_dtype(operands: tuple[Any, ...], needs_float: bool) -> DType:
    """A Python number never widens a run-time one."""
    for operand in operands:
        if not isinstance(operand, Number | numbers.Real):
            raise ArgumentError(f"expected a tile or a number, not {operand!r}")
    dtype = functools.reduce(
        dtypes.promote, (dtype_of(x.type) for x in operands if isinstance(x, Number)), dtypes.bool_
    )
    if not dtype.is_float and (needs_float or not all(isinstance(x, Number | numbers.Integral) for x in operands)):
        return dtypes.f32
    return dtypes.i32 if dtype is dtypes.bool_ else dtype


def _op(name: str, *operands: Number) -> Number:
    return build(name, operands[0].type, *operands)


def _approximate_op(name: str, *operands: Number) -> Number:
    return build(name, operands[0].type, *operands, fastmath=ir.Attribute.parse("#arith.fastmath<afn>"))


def _function(
    name: str, doc: str, function: Callable[[Number], Number] | None = None, **options: Any
) -> Callable[[Any], Any]:
    """A function of one operand: the math dialect's op of the same name, unless another is given."""

    def apply(x: Any) -> Any:
        return _apply(function or functools.partial(_op, f"math.{name}"), x, **options)

    apply.__name__, apply.__qualname__, apply.__doc__ = name, name, doc
    return located(apply)


def _rounding(name: str, op: str, doc: str) -> Callable[[Any], Any]:
    return _function(
        name, f"{doc} Integers stay as they are.", lambda x: _op(op, x) if x.is_float else x, needs_float=False
    )


def _predicate(name: str, doc: str) -> Callable[[Any], Any]:
    def test(x: Number) -> Number:
        return build(f"math.{name}", with_element(x.type, integer_type(1)), x)

    return _function(name, doc, test, result=dtypes.bool_)


def _fast_reciprocal(x: Number) -> Number:
    return _approximate_op("arith.divf", x.like(1), x)


def _sigmoid(x: Number) -> Number:
    """The exponential is at most 1, so nothing overflows, and the far left keeps its digits."""
    wide = x.cast(ir.F32Type.get()) if dtype_of(x.type).bits < 32 else x
    decay = _op("math.exp", -absolute(wide))
    right = _fast_reciprocal(1 + decay)
    return select(wide < 0, decay * right, right).cast(element_type(x.type))


exp = _function("exp", "e to the power x.")
exp2 = _function("exp2", "2 to the power x.")
expm1 = _function("expm1", "`exp(x) - 1`, accurate near 0.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
log1p = _function("log1p", "`log(1 + x)`, accurate near 0.")
sqrt = _function("sqrt", "The square root, correctly rounded.")
rsqrt = _function("rsqrt", "`1 / sqrt(x)`.")
sin = _function("sin", "The sine of an angle in radians.")
cos = _function("cos", "The cosine of an angle in radians.")
tanh = _function("tanh", "The hyperbolic tangent.")
log10 = _function("log10", "The logarithm to base 10.")
cbrt = _function("cbrt", "The cube root.")
tan = _function("tan", "The tangent of an angle in radians.")
asin = _function("asin", "The inverse sine.")
acos = _function("acos", "The inverse cosine.")
atan = _function("atan", "The inverse tangent.")
sinh = _function("sinh", "The hyperbolic sine.")
cosh = _function("cosh", "The hyperbolic cosine.")
asinh = _function("asinh", "The inverse hyperbolic sine.")
acosh = _function("acosh", "The inverse hyperbolic cosine.")
atanh = _function("atanh", "The inverse hyperbolic tangent.")
erf = _function("erf", "The error function.")
erfc = _function("erfc", "`1 - erf(x)`, accurate for large x.")
sigmoid = _function("sigmoid", "`1 / (1 + exp(-x))`.", _sigmoid)
abs = _function("abs", "The magnitude. That of the most negative integer wraps around.", absolute, needs_float=False)
floor = _rounding("floor", "math.floor", "Rounds down.")
ceil = _rounding("ceil", "math.ceil", "Rounds up.")
trunc = _rounding("trunc", "math.trunc", "Rounds towards 0.")
round = _rounding("round", "math.roundeven", "Rounds to the nearest whole number, and a tie to the even one.")
isnan = _predicate("isnan", "Whether x is NaN.")
isinf = _predicate("isinf", "Whether x is an infinity of either sign.")

_ONE_INSTRUCTION = "in one instruction, which takes subnormal f32 inputs and results as 0."
fast_exp2 = _function("fast_exp2", f"`exp2` {_ONE_INSTRUCTION}", functools.partial(_approximate_op, "math.exp2"))
fast_log2 = _function("fast_log2", f"`log2` {_ONE_INSTRUCTION}", functools.partial(_approximate_op, "math.log2"))
fast_rsqrt = _function("fast_rsqrt", f"`rsqrt` {_ONE_INSTRUCTION}", functools.partial(_approximate_op, "math.rsqrt"))
fast_reciprocal = _function("fast_reciprocal", f"`1 / x` {_ONE_INSTRUCTION}", _fast_reciprocal)


@located
def pow(base: Any, exponent: Any) -> Any:
    """Floats follow C's `pow`. A power of integers wraps around, and a negative one is truncated towards 0."""
    return _apply(power, base, exponent, needs_float=False, is_exact=True)


@located
def copysign(magnitude: Any, sign: Any) -> Any:
    """The first operand, with the sign bit of the second."""
    return _apply(functools.partial(_op, "math.copysign"), magnitude, sign)


@located
def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in one instruction, which does not round the product."""
    return _apply(lambda x, y, z: _op("math.fma", x, y, z) if x.is_float else x * y + z, a, b, c, needs_float=False)


@located
def fmod(x: Any, y: Any) -> Any:
    """The exact remainder of floats, with the sign of `x`."""
    return _apply(functools.partial(_op, "arith.remf"), x, y)


@located
def atan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y), from -pi to pi."""
    return _apply(functools.partial(_op, "math.atan2"), y, x)


@located
def fmax(x: Any, y: Any) -> Any:
    """The greater of two floats. Unlike in `maximum`, a NaN loses."""
    return _apply(Number.maximum_number, x, y)


@located
def fmin(x: Any, y: Any) -> Any:
    """The lesser of two floats. Unlike in `minimum`, a NaN loses."""
    return _apply(Number.minimum_number, x, y)
