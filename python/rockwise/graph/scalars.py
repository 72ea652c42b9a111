"""Python numbers that are passed to a fused function. The host repeats the arithmetic on them at each call."""

from __future__ import annotations

import dis
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import Size, Symbolic, applied, example, is_integer, is_symbolic

_CONTAINS = dis.opmap["CONTAINS_OP"]


class HostArithmetic:
    """What one trace did with its call's numbers, in order. Each argument and each result has a slot."""

    def __init__(self, arguments: Sequence[int | float]) -> None:
        self.arguments = [Scalar(self, slot, value, frozenset([slot])) for slot, value in enumerate(arguments)]
        self.pinned: set[int] = set()  # The arguments whose values Python has seen. The trace holds only for those.
        self.has_ended, self.traced_values = False, list[Any](arguments)
        self._steps: list[tuple[Callable[..., Any], Sequence[Any], type]] = []

    def apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Scalar:
        sources = frozenset[int]().union(*(x._checked()._sources for x in operands if type(x) is Scalar))
        try:
            value = function(*map(current_value, operands))
        except Exception:
            self.pinned |= sources  # The caller may catch it, and go another way.
            raise
        self._steps.append((function, operands, type(value)))
        self.traced_values.append(value)
        return Scalar(self, len(self.traced_values) - 1, value, sources)

    def evaluate(self, arguments: Sequence[int | float]) -> Sequence[Any] | None:
        """The value of each slot for another call. None if that call needs a trace of its own."""
        if not self._steps:
            return arguments
        values = list(arguments)
        try:
            for function, operands, kind in self._steps:
                values.append(function(*[values[x._slot] if type(x) is Scalar else x for x in operands]))
                if type(values[-1]) is not kind:  # As for an integer to a negative power.
                    return None
        except (ArithmeticError, ValueError):  # Tracing raises it again, at the user's line.
            return None
        return values

    def expressions(self, symbols: Sequence[Size]) -> list[Any]:
        """The value of each slot, in terms of a symbol for each argument."""
        values = list(symbols)
        for function, operands, _ in self._steps:
            values.append(derive(function, *[values[x._slot] if type(x) is Scalar else x for x in operands]))
        return values


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Scalar, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        if all(map(is_number, others)):
            return derive(function, *operands)
        if all(isinstance(other, numbers.Number | np.ndarray) for other in others):
            return function(*map(pinned_value, operands))
        return NotImplemented

    return apply


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, is_reflected=True)


def _on_the_value(function: Any) -> Callable[..., Any]:
    return lambda self, *others, **options: function(self._pin(), *map(pinned_value, others), **options)


class Scalar:
    """Its value is that of the call being traced.

    Whatever needs that value, such as a size, an axis, `math` or a dict, *pins* the arguments that it comes from: the
    function is then traced again for other values of them. That still compiles nothing unless the structure changes.
    """

    __slots__ = ("_arithmetic", "_slot", "_sources", "_value")
    __array_ufunc__ = None

    def __init__(self, arithmetic: HostArithmetic, slot: int, value: Any, sources: frozenset[int]) -> None:
        self._arithmetic, self._slot, self._value, self._sources = arithmetic, slot, value, sources

    def _checked(self) -> Scalar:
        if self._arithmetic.has_ended:
            raise ArgumentError("this number belongs to a fused call that has ended; return it from that function")
        return self

    def _pin(self) -> Any:
        self._checked()._arithmetic.pinned |= self._sources
        return self._value

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(pow)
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

    __index__, __int__, __float__, __complex__ = map(_on_the_value, (operator.index, int, float, complex))
    __floor__, __ceil__, __divmod__, __hash__ = map(_on_the_value, (math.floor, math.ceil, divmod, hash))
    __repr__, __str__ = _on_the_value(repr), _on_the_value(str)
    __format__, __array__ = _on_the_value(format), _on_the_value(np.array)
    __rdivmod__ = _on_the_value(lambda value, other: divmod(other, value))
    __reduce_ex__ = _on_the_value(lambda value, protocol: (type(value), (value,)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A trace holds only for numbers of these types."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # A number that lacks it is not pinned by the question.
        return getattr(self._pin(), name)

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        if frame.f_code.co_code[frame.f_lasti] == _CONTAINS:  # `k in (1, 2)` means what `k in {1, 2}` does.
            self._pin()
        if not self._sources <= self._checked()._arithmetic.pinned:
            raise ArgumentError(
                "Python cannot branch on a number that was passed to a fused function, since it is a run-time value; "
                "use rw.where, or name the argument in rw.fuse(..., static=...)"
            )
        return bool(self._value)


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of numbers, some of which may be run-time ones."""
    traced = next((operand for operand in operands if type(operand) is Scalar), None)
    if traced is not None:
        return traced._arithmetic.apply(function, operands)
    value = function(*map(example, operands))
    return applied(function, *operands, gives_float=isinstance(value, float)) if is_symbolic(operands) else value


def current_value(number: Any) -> Any:
    return number._value if type(number) is Scalar else example(number)


def value_among(values: Sequence[Any], number: Any) -> Any:
    """In the call for which `HostArithmetic.evaluate` gave these values."""
    return values[number._slot] if type(number) is Scalar else number


def pinned_value(number: Any) -> Any:
    return number._pin() if type(number) is Scalar else number


def is_number(value: Any) -> bool:
    return type(value) in (Scalar, Symbolic) or isinstance(value, numbers.Real)


def as_integer(value: Any, what: str) -> Size:
    if type(value) is Symbolic and is_integer(value):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, not {current_value(value)!r}") from None


def as_integers(values: Any, what: str) -> tuple[int, ...]:
    """One integer, or a sequence of them."""
    return tuple(as_integer(value, what) for value in (values if isinstance(values, Sequence) else (values,)))


def as_word(name: str, value: Any) -> Size:
    """A seed or an offset, which may be written signed or unsigned, as a signed integer of 64 bits."""
    if not (is_integer(value) and -(2**63) <= (value := as_integer(value, name)) < 2**64):
        raise ArgumentError(f"the {name} must be an integer of 64 bits or an array that holds one, not {value!r}")
    return (value + 2**63) % 2**64 - 2**63
