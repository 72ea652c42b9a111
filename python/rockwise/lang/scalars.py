"""The operators of run-time scalars, where a kernel's author writes them.

`Number` gives the bare instructions, whose operands the compiler and the library keep in range. An author's operands
may be anything, so each operator here has a defined result, or else is marked so that its overflow is seen.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mlir import ir

from rockwise.base.dtypes import DType
from rockwise.ir.facts import Facts, facts_of
from rockwise.ir.indices import NO_OVERFLOW
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build, scalar_operators, select
from rockwise.ir.structure import enclosing, insertion_op
from rockwise.ir.types import element_type, index_type, integer_type
from rockwise.lang.locations import here, is_user_code, kernel_frame

# These apply operators on behalf of their callers, as `ceil_div` does.
_FORWARDING = {f"rockwise.{name}" for name in ("ir.number", "layout.expr", "lang.locations", "lang.math")}


@contextlib.contextmanager
def checking_scalars() -> Iterator[list[ir.Value]]:
    """Gives a list that collects the integer results which may overflow."""
    growing: list[ir.Value] = []

    def apply(function: Callable[[Any, Any], Number], left: Any, right: Any) -> Number | None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__") in _FORWARDING:
            frame = frame.f_back
        if not is_user_code(frame):
            return None
        with here():
            if function is operator.truediv or _is_float(left) or _is_float(right):
                return _on_floats(function, left, right)
            return _on_integers(function, left, right, growing)

    token = scalar_operators.set(apply)
    try:
        yield growing
    finally:
        scalar_operators.reset(token)


def is_in_combine() -> bool:
    """Whether a reduction's `combine` is being traced. Its scalars are elements of tiles, not indices."""
    return enclosing(insertion_op(), "rock.blockwise_broadcast_reduce") is not None


def is_narrowed(value: Any, dtype: DType) -> bool:
    """Whether it is an author's index, and the dtype is an integer of fewer bits."""
    if not (isinstance(value, Number) and value.type == index_type() and dtype.numpy.kind in "iu"):
        return False
    return dtype.bits < KernelFunction.current().index_bits and is_user_code(kernel_frame())


def fitted(value: Any, dtype: DType) -> Any:
    """For an index that is to keep its value as an element of a tile. The simulator reports one that does not fit."""
    if not is_narrowed(value, dtype):
        return value
    narrow = value.cast(integer_type(KernelFunction.current().index_bits)).cast(integer_type(dtype.bits))
    flags = "#arith.overflow<nuw>" if dtype.is_unsigned else NO_OVERFLOW
    narrow.value.owner.attributes["overflowFlags"] = ir.Attribute.parse(flags)
    return narrow


def _is_float(value: Any) -> bool:
    return value.is_float if isinstance(value, Number) else isinstance(value, float)


def _on_floats(function: Callable[[Any, Any], Number], left: Any, right: Any) -> Number:
    """As with tiles, a 16-bit float does not narrow the number that it meets."""
    floats = [x for x in (left, right) if isinstance(x, Number) and x.is_float]
    if len(floats) != 1 or floats[0].type.width >= 32:
        return function(left, right)
    return function(*(x.cast(ir.F32Type.get()) if x is floats[0] else x for x in (left, right))).cast(floats[0].type)


def _on_integers(function: Callable[[Any, Any], Number], left: Any, right: Any, growing: list[ir.Value]) -> Number:
    if function is not operator.mul and not (_has_dtype(left) or _has_dtype(right)):  # Conditions count as 0 and 1.
        left, right = (x.cast(index_type()) if isinstance(x, Number) else x for x in (left, right))
    if function in (operator.floordiv, operator.mod):
        return _divide(function, left, right)
    if function in (operator.lshift, operator.rshift):
        first, amount = left.unify(right) if isinstance(left, Number) else right.unify(left)[::-1]
        if function is operator.rshift:
            return shift_right(first, amount)
        if first.type != index_type() and is_in_combine():
            return shift_left(first, amount)
    result = function(left, right)
    if not any(isinstance(x, Number) and x.value == result.value for x in (left, right)):
        if result.type == index_type() or not is_in_combine():
            growing.append(result.value)
        if result.type == index_type() and KernelFunction.current().index_bits == 64:
            result.value.owner.attributes["overflowFlags"] = ir.Attribute.parse(NO_OVERFLOW)
    return result


def _has_dtype(value: Any) -> bool:
    """Whether it is an integer that wraps, as the elements of a tile do."""
    return isinstance(value, Number) and value.type not in (index_type(), integer_type(1))


def _facts(value: Number | int) -> Facts:
    return facts_of(value.value) if isinstance(value, Number) else Facts(value, value)


def _divide(function: Callable[[Any, Any], Number], left: Any, right: Any) -> Number:
    if not isinstance(right, Number) or _facts(right).low > 0:
        return function(left, right)
    if right.is_natural and _facts(left).low >= 0:  # In these terms the host can compute it too, for a grid.
        result = function(left, right.maximum(1))
        return result if function is operator.mod else result * right.minimum(1)
    return divide(function, *right.unify(left)[::-1])


def divide(function: Callable[[Number, Number], Number], left: Number, right: Number) -> Number:
    """`//` or `%`. A divisor of 0 gives 0, as in NumPy, and the lowest integer over -1 wraps.

    LLVM may assume that neither occurs, but padding makes divisors of 0.
    """
    if right.constant not in (None, 0, -1):
        return function(left, right)
    is_special = (right == 0) | (right == -1)
    result = function(left, select(is_special, 1, right))
    return result if function is operator.mod else select(is_special, left * right, result)


floor_divide, modulo = functools.partial(divide, operator.floordiv), functools.partial(divide, operator.mod)


def power(base: Number, exponent: Number) -> Number:
    return build("math.powf" if base.is_float else "math.ipowi", base.type, base, exponent)


def absolute(value: Number) -> Number:
    return build("math.absf" if value.is_float else "math.absi", value.type, value)


def shift_left(value: Number, amount: Number) -> Number:
    """An amount that is negative, or the width or more, shifts all bits out."""
    if _is_within_width(amount):
        return value << amount
    return select((amount < 0) | (amount >= _width(amount)), 0, value << (amount & _width(amount) - 1))


def shift_right(value: Number, amount: Number) -> Number:
    if _is_within_width(amount):
        return value >> amount
    return value >> select((amount < 0) | (amount >= _width(amount)), _width(amount) - 1, amount)


def _width(value: Number) -> int:
    element = element_type(value.type)
    return KernelFunction.current().index_bits if element == index_type() else element.width


def _is_within_width(amount: Number) -> bool:
    low, high, _ = _facts(amount)
    return low >= 0 and high < _width(amount)
