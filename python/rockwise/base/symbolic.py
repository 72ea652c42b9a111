"""Integers that are known only at each call: symbolic sizes, addresses and scalar arguments.

Code that is written for plain integers also runs on these. Arithmetic gives a polynomial. A comparison that cannot
be proved is answered from the examples, and leaves a guard, so the result holds for every call that meets the guards.

    >>> n = symbol("n", least=2)
    >>> (6 * n * n + 3 * n) // (2 * n + 1), divides(4, 6 * n)
    (3 * n, False)
    >>> with assuming({"n": 40}) as guards:
    ...     n > 1, n <= 64
    (True, True)
    >>> [guards.hold({"n": x}) for x in (64, 65)]
    [True, False]

`==` says whether two polynomials are the same, and leaves no guard, so that two sizes which happen to be equal in one
call do not shape the code. Only 0 and 1, for which code takes other paths, are compared by value.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeAlias

from rockwise.base.errors import UnsupportedError

Values: TypeAlias = Mapping[str, Any]
Size: TypeAlias = Any  # An `int` or a `Symbolic`.


@dataclass(frozen=True, order=True)
class _Atom:
    """A symbol, or a function that is no polynomial."""

    text: str
    least: int | None = field(compare=False)
    evaluate: Callable[[Values], Any] = field(compare=False)
    is_integer: bool = field(default=True, compare=False)
    is_stride: bool = field(default=False, compare=False)
    function: Callable[..., Any] | None = field(default=None, compare=False)
    operands: tuple[Any, ...] = field(default=(), compare=False)

    def __hash__(self) -> int:
        return hash(self.text)


_Terms: TypeAlias = dict[tuple[_Atom, ...], int]  # The coefficient of each product of atoms.


class Guards:
    """The comparisons that were answered from the examples, with their answers."""

    def __init__(self, examples: Values) -> None:
        self.examples = examples
        self.answers: dict[tuple[Callable[[Any, int], bool], Symbolic], bool] = {}

    def hold(self, values: Values) -> bool:
        return all(compare(x.evaluate(values), 0) == answer for (compare, x), answer in self.answers.items())

    def checker(self) -> Callable[[Values], bool]:
        """`hold`, for the guards so far. It is quick where hundreds of them say that an address is aligned."""
        multiples, others = dict[int, list[str]](), Guards(self.examples)
        for (compare, number), answer in self.answers.items():
            match compare is operator.eq and answer and taken_apart(number):
                case operator.mod, (Symbolic() as dividend, int(divisor)) if divisor and is_integer(dividend):
                    if type(name := taken_apart(dividend)) is str:
                        multiples.setdefault(divisor, []).append(name)
                        continue
            others.answers[compare, number] = answer
        return lambda values: (
            not any(math.gcd(*map(values.__getitem__, names)) % divisor for divisor, names in multiples.items())
            and others.hold(values)
        )


_current: ContextVar[Guards] = ContextVar("rockwise.guards")


@contextlib.contextmanager
def assuming(examples: Values) -> Iterator[Guards]:
    token = _current.set(guards := Guards(examples))
    try:
        yield guards
    finally:
        _current.reset(token)


def current_guards() -> Guards:
    return _current.get()


class AheadOfTime(NamedTuple):
    """For a plan that cannot be made again when a call fails its guards, and so should leave few.

    Code that tests for a size of 1 or a stride of 0, to take a shortcut, gets False and leaves no guard: its usual
    path is right for those too. The two functions take the name of the module that compares.
    """

    defines_results: Callable[[str], bool]  # Such code takes no mere shortcuts, so its tests for 1 leave guards.
    is_the_users: Callable[[str], bool]  # There `==` compares values, and not polynomials.
    has_classes: bool = False  # Without them `size_class` gives the last class, whose config takes any size.
    has_limits: bool = True  # Without them a size `fits` only what it always does, so indices get 64 bits.


_ahead: ContextVar[AheadOfTime | None] = ContextVar("rockwise.ahead_of_time", default=None)


@contextlib.contextmanager
def planning(ahead: AheadOfTime | None) -> Iterator[None]:
    token = _ahead.set(ahead)
    try:
        yield
    finally:
        _ahead.reset(token)


def _calling_module() -> str:
    return sys._getframe(2).f_globals.get("__name__", "")


def _arithmetic(function: Callable[[Any, Any], Any], on_integers: Callable[[Any, Any], Any] | None = None) -> Any:
    def apply(first: Any, second: Any) -> Any:
        if not (isinstance(first, _NUMBER) and isinstance(second, _NUMBER)):
            return NotImplemented
        if on_integers and is_integer(first) and is_integer(second):
            return on_integers(first, second)
        return applied(function, first, second)

    return apply, lambda self, other: apply(other, self)


def _comparison(difference: Callable[[Any, Any], Any], compare: Callable[[Any, int], bool]) -> Any:
    def apply(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, Symbolic | numbers.Real):
            return NotImplemented
        if isinstance(other, float) and math.isinf(other):
            return compare(difference(0, other), 0)
        if type(excess := difference(self, other)) is not Symbolic:
            return compare(excess, 0)
        if (least := _least(excess)) is not None and compare(least, 0):
            return True
        if (least := _least(-excess)) is not None and not compare(-least, 0):
            return False
        return _ask(compare, excess)

    return apply


def _terms_of(number: Size) -> _Terms:
    return number._terms if type(number) is Symbolic else {(): int(number)} if number else {}


def _of_terms(terms: _Terms) -> Size:
    if 0 in terms.values():
        terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
    return Symbolic(terms) if any(terms) else terms.get((), 0)


def _add(first: Size, second: Size, sign: int = 1) -> Size:
    terms = dict(_terms_of(first))
    for atoms, coefficient in _terms_of(second).items():
        terms[atoms] = terms.get(atoms, 0) + sign * coefficient
    return _of_terms(terms)


def _multiply(first: Size, second: Size) -> Size:
    terms: _Terms = {}
    for left, a in _terms_of(first).items():
        for right, b in _terms_of(second).items():
            atoms = tuple(sorted(left + right)) if left and right else left or right
            terms[atoms] = terms.get(atoms, 0) + a * b
    return _of_terms(terms)


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a rest that make up the dividend. The rest may be negative, or larger than the divisor."""
    leading, scale = max(_terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    quotient: Size = 0
    while True:
        for atoms, coefficient in _terms_of(dividend).items():
            if coefficient % scale == 0 and all(atoms.count(x) >= leading.count(x) for x in leading):
                others = list(atoms)
                for atom in leading:
                    others.remove(atom)
                part = _of_terms({tuple(others): coefficient // scale})
                quotient, dividend = quotient + part, dividend - part * divisor
                break
        else:
            return quotient, dividend


def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if not _terms_of(divisor):
        raise ZeroDivisionError
    if not _is_at_least(divisor, 1):
        return applied(operator.floordiv, dividend, divisor), applied(operator.mod, dividend, divisor)
    quotient, rest = _long_division(dividend, divisor)
    for borrowed in (0, 1):
        if _is_at_least(remainder := rest + borrowed * divisor, 0) and _is_at_least(divisor - remainder, 1):
            return quotient - borrowed, remainder
    remainder = applied(operator.mod, rest, divisor, least=0)
    if type(divisor) is int:  # Equal sizes of strided windows get equal forms, however they were written.
        carried, constant = divmod(_terms_of(rest).get((), 0), divisor)
        quotient, rest = quotient + carried, rest - carried * divisor
        match list(_terms_of(rest - constant).items()):
            case [((_Atom(function=operator.floordiv, operands=(inner, int(first))),), 1)] if first > 0:
                return quotient + (inner + constant * first) // (first * divisor), remainder
    least = _least(rest)
    if least is not None:
        least = least // divisor if type(divisor) is int else 0 if least >= 0 else None
    return quotient + applied(operator.floordiv, rest, divisor, least=least), remainder


class Symbolic:
    """A polynomial in atoms, which is never a constant. It may also stand for a float that depends on such integers."""

    __array_ufunc__ = None

    def __init__(self, terms: _Terms) -> None:
        self._terms, self._hash = terms, hash(frozenset(terms.items()))

    @functools.cached_property
    def evaluate(self) -> Callable[[Values], Any]:
        constant = self._terms.get((), 0)
        terms = [(coefficient, [x.evaluate for x in atoms]) for atoms, coefficient in self._terms.items() if atoms]
        if len(terms) == 1 and len(terms[0][1]) == 1:
            ((scale, (atom,)),) = terms
            return atom if (scale, constant) == (1, 0) else lambda values: scale * atom(values) + constant
        return lambda values: constant + sum([math.prod([x(values) for x in atoms], start=a) for a, atoms in terms])

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, functools.partial(_add, sign=-1))
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, lambda a, b: _divide(a, b)[0])
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda a, b: _divide(a, b)[1])
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __ge__, __gt__ = _comparison(operator.sub, operator.ge), _comparison(operator.sub, operator.gt)
    __le__, __lt__ = _comparison(lambda a, b: b - a, operator.ge), _comparison(lambda a, b: b - a, operator.gt)

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return (_ahead.get() is not None and self._has_strides) or not is_zero(self)

    @property
    def _has_strides(self) -> bool:
        return any(atom.is_stride for atoms in self._terms for atom in atoms)

    def __eq__(self, other: object) -> bool:
        if (ahead := _ahead.get()) is not None and isinstance(other, Symbolic | numbers.Real):
            if ahead.is_the_users(module := _calling_module()):
                return is_zero(self - other)
            is_shortcut = type(other) is int and (other == 1 or (other == 0 and self._has_strides))
            if is_shortcut and not ahead.defines_results(module):
                return False
        if type(other) is Symbolic:
            return self._terms == other._terms
        return isinstance(other, int) and other in (0, 1) and is_zero(self - other)

    def __hash__(self) -> int:
        if (ahead := _ahead.get()) is not None and ahead.is_the_users(_calling_module()):
            self.__index__()  # A dict or a set would not find the number that it stands for.
        return self._hash

    def __index__(self) -> NoReturn:
        raise UnsupportedError(f"it needs a fixed number, and {self!r} changes from call to call")

    __int__ = __float__ = __index__

    def __repr__(self) -> str:
        parts = [[str(a)] * (a != 1 or not atoms) + [x.text for x in atoms] for atoms, a in sorted(self._terms.items())]
        return " + ".join(" * ".join(part) for part in reversed(parts))


_NUMBER = Symbolic | int | numbers.Real  # An `int` is named too, since abstract classes are slow to test.


def symbol(name: str, least: int | None = None, *, is_float: bool = False, is_stride: bool = False) -> Size:
    return Symbolic({(_Atom(name, least, operator.itemgetter(name), not is_float, is_stride),): 1})


def applied(function: Callable[..., Any], *operands: Any, least: int | None = None, gives_float: bool = False) -> Any:
    """Any pure function, which is called again at each call. It is told from others by its identity."""
    if not any(type(x) is Symbolic for x in operands):
        return function(*operands)
    parts = list(map(evaluator, operands))
    name = getattr(function, "__name__", "function")
    name += "" if getattr(operator, name, None) is function or function in (min, max) else f"@{id(function):x}"
    gives_float |= function in (operator.truediv, operator.pow) or (
        getattr(function, "__module__", None) in ("_operator", "builtins") and not all(map(is_integer, operands))
    )

    def evaluate(values: Values) -> Any:
        return function(*[part(values) for part in parts])

    text = f"{name}({', '.join(map(repr, operands))})"
    return Symbolic({(_Atom(text, least, evaluate, not gives_float, function=function, operands=operands),): 1})


def as_difference(number: Size) -> tuple[Size, Size]:
    """Neither part has a negative coefficient."""
    terms = _terms_of(number).items()
    return _of_terms({x: a for x, a in terms if a > 0}), _of_terms({x: -a for x, a in terms if a < 0})


def taken_apart(number: Symbolic) -> str | tuple[Callable[..., Any], Sequence[Any]]:
    """The name of a symbol, or else the function that gives the number, and its operands."""
    added, subtracted = as_difference(number)
    if _terms_of(subtracted):
        return operator.sub, (added, subtracted)
    *others, (atoms, coefficient) = sorted(number._terms.items(), reverse=True)
    if others:
        return operator.add, (_of_terms(dict(others)), _of_terms({atoms: coefficient}))
    if coefficient != 1 or len(atoms) > 1:
        return operator.mul, (_of_terms({atoms[:-1]: coefficient}), _of_terms({atoms[-1:]: 1}))
    return atoms[0].text if atoms[0].function is None else (atoms[0].function, atoms[0].operands)


def is_integer(number: Any) -> bool:
    if type(number) is Symbolic:
        return all(atom.is_integer for atoms in number._terms for atom in atoms)
    return type(number) is int or isinstance(number, numbers.Integral)


def is_symbolic(numbers: Iterable[Any]) -> bool:
    return Symbolic in map(type, numbers)


def evaluator(number: Any) -> Callable[[Values], Any]:
    return number.evaluate if type(number) is Symbolic else lambda values: number


def example(number: Any) -> Any:
    """Its value in the call at hand, with no guard. It serves choices that are right for any value, if not as fast."""
    return number.evaluate(_current.get().examples) if type(number) is Symbolic else number


def fixed(number: Size) -> int:
    """Its value in the call at hand, with a guard. It is for what becomes part of a kernel's code."""
    is_zero(number - (value := example(number)))
    return value


def is_zero(number: Size) -> bool:
    if type(number) is not Symbolic:
        return number == 0
    return not (_is_at_least(number, 1) or _is_at_least(-number, 1)) and _ask(operator.eq, number)


def allows_a_shortcut(difference: Size) -> bool:
    """`is_zero`, but ahead of time it leaves no guard, and holds only for what is zero in every call."""
    return is_zero(difference) if _ahead.get() is None else type(difference) is int and difference == 0


def divides(divisor: Size, number: Size) -> bool:
    """Whether it does so in every call."""
    if type(divisor) is not Symbolic and type(number) is not Symbolic:
        return number % divisor == 0
    return not _terms_of(_long_division(number, divisor)[1])


def common_power_of_two(most: int, *numbers: Size) -> int:
    """The largest that divides all the numbers in every call, up to the power of two `most`."""
    while not all(divides(most, number) for number in numbers):
        most //= 2
    return most


def ceil_div(dividend: Any, divisor: Any) -> Any:
    if type(dividend) is Symbolic and _is_at_least(divisor, 1):  # In this form it has a lower bound.
        return (dividend + divisor - 1) // divisor
    return -(-dividend // divisor)


def maximum(first: Any, second: Any) -> Any:
    """Unlike `max`, it leaves no guard."""
    if not is_symbolic((first, second)):
        return max(first, second)
    if _is_at_least(first - second, 0) or _is_at_least(second - first, 0):
        return first if _is_at_least(first - second, 0) else second
    return applied(
        max, first, second, least=max((x for x in map(_least, (first, second)) if x is not None), default=None)
    )


def minimum(first: Any, second: Any) -> Any:
    if not is_symbolic((first, second)):
        return min(first, second)
    if _is_at_least(first - second, 0) or _is_at_least(second - first, 0):
        return second if _is_at_least(first - second, 0) else first
    bounds: list[Any] = [_least(first), _least(second)]
    return applied(min, first, second, least=None if None in bounds else min(bounds))


def size_class(size: Size, limits: Iterable[int]) -> int:
    """A number to choose a config for: a fixed size itself, or else the first limit that it is within, or the last."""
    if type(size) is not Symbolic:
        return size
    *others, last = limits
    if (ahead := _ahead.get()) is not None and not ahead.has_classes:
        return last
    return next((limit for limit in others if size <= limit), last)


def fits(size: Size, limit: int) -> bool:
    """`size <= limit`, for a choice whose other side is right for any size."""
    if type(size) is Symbolic and (ahead := _ahead.get()) is not None and not ahead.has_limits:
        return _is_at_least(limit - size, 0)
    return size <= limit


def is_always_one(size: Size) -> bool:
    """It leaves no guard, so it serves a shortcut that is not needed."""
    return type(size) is not Symbolic and size == 1


def _ask(compare: Callable[[Any, int], bool], number: Symbolic) -> bool:
    guards = _current.get()
    answer = guards.answers[compare, number] = compare(number.evaluate(guards.examples), 0)
    return answer


def _is_at_least(number: Any, bound: int) -> bool:
    return (least := _least(number)) is not None and least >= bound


def _least(number: Any) -> Any:
    """A lower bound, or None. Each atom is written as its own bound plus something that is not negative."""
    if type(number) is not Symbolic:
        return number
    shifted: _Terms = {}
    for atoms, coefficient in number._terms.items():
        expanded = [((), coefficient)]
        for atom in atoms:
            if atom.least is None or (atom.least < 0 and len(atoms) > 1):
                return None
            expanded = [x for rest, a in expanded for x in (((*rest, atom), a), (rest, a * atom.least))]  # type: ignore[misc]
        for rest, a in expanded:
            shifted[rest] = shifted.get(rest, 0) + a
    return shifted.get((), 0) if all(a >= 0 for atoms, a in shifted.items() if atoms) else None
