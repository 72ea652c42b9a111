"""Python numbers that are passed to a fused function. The host evaluates arithmetic on them at each call."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rockwise.errors import ArgumentError


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | numbers.Real) for other in others):
            return NotImplemented
        return derive(function, *((*others, self) if is_reflected else (self, *others)))

    return apply


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, is_reflected=True)


class Scalar:
    """Its value is that of the call being traced.

    Using it as a size or an axis, or handing it to `math`, *pins* the arguments that it comes from: the function
    is then traced again for other values of them. That still compiles nothing unless the structure changes.
    """

    __array_ufunc__ = None

    def __init__(
        self, value: Any, evaluate: Callable[[Sequence[Any]], Any], sources: frozenset[int], pinned: set[int]
    ) -> None:
        self._value, self._evaluate, self._sources, self._pinned = value, evaluate, sources, pinned

    def _pin(self) -> Any:
        self._pinned |= self._sources
        return self._value

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __neg__, __pos__, __abs__ = _operator(operator.neg), _operator(operator.pos), _operator(operator.abs)
    __invert__, __round__, __trunc__ = _operator(operator.invert), _operator(round), _operator(math.trunc)
    __hash__ = object.__hash__

    def __index__(self) -> int:
        return operator.index(self._pin())

    def __int__(self) -> int:
        return int(self._pin())

    def __float__(self) -> float:
        return float(self._pin())

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            "Python cannot branch on a number that was passed to a fused function, since it is a run-time value; "
            "use rw.where, or name the argument in rw.fuse(..., static=...)"
        )

    def __repr__(self) -> str:
        return f"<run-time {type(self._value).__name__}, now {self._value}>"


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of numbers, some of which may be run-time ones."""
    traced = [operand for operand in operands if isinstance(operand, Scalar)]
    if not traced:
        return function(*operands)
    parts = [x._evaluate if isinstance(x, Scalar) else (lambda _, fixed=x: fixed) for x in operands]
    value = function(*map(current_value, operands))
    if function is operator.pow and isinstance(operands[1], Scalar) and isinstance(operands[1]._value, int):
        operands[1]._pin()  # Its sign decides whether the result is an integer.
    sources = frozenset[int]().union(*(scalar._sources for scalar in traced))
    return Scalar(value, lambda arguments: function(*(part(arguments) for part in parts)), sources, traced[0]._pinned)


def current_value(number: Any) -> Any:
    return number._value if isinstance(number, Scalar) else number


def pinned_value(number: Any) -> Any:
    return number._pin() if isinstance(number, Scalar) else number


def is_number(value: Any) -> bool:
    return isinstance(value, Scalar | numbers.Real)


def as_integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, not {current_value(value)!r}") from None


def as_integers(values: Any, what: str) -> tuple[int, ...]:
    """One integer, or a sequence of them."""
    return tuple(as_integer(value, what) for value in (values if isinstance(values, Sequence) else (values,)))


def as_word(name: str, value: Any) -> int:
    """A seed or an offset, which may be written signed or unsigned, as a signed integer of 64 bits."""
    if not (isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64):
        raise ArgumentError(f"the {name} must be an integer of 64 bits or an array that holds one, not {value!r}")
    return (int(value) + 2**63) % 2**64 - 2**63
