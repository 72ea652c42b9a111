"""The integer expressions of launch descriptions, such as `min(ceil_div(m, 128), multiprocessors)`.

They have integers, names, `+ - * // %`, comparisons, `and`, `or`, `min`, `max`, `ceil_div`, and `reciprocal` and
`reciprocal_shift`, with which a kernel divides by multiplying. The syntax is Python's, but the text is never
executed, because it may come from a file.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from rockwise.errors import ArgumentError

_MAX_LENGTH = 4096
_Evaluator: TypeAlias = Callable[[Mapping[str, int]], int]
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "ceil_div": lambda a, b: -(-a // b)}


def _reciprocal_shift(divisor: int) -> int:
    return (max(divisor, 1) - 1).bit_length()


def _reciprocal(divisor: int) -> int:
    """Below 2^32, and such that `n // divisor == (n * it) >> (31 + shift)` for every n from 0 up to 2^31."""
    return -(-(1 << 31 + _reciprocal_shift(divisor)) // max(divisor, 1))


_UNARY_FUNCTIONS = {"reciprocal": _reciprocal, "reciprocal_shift": _reciprocal_shift}


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    """The value of a formula. The values are integers, or anything with their operators."""
    try:
        return _parse(formula)[0](values)
    except KeyError as missing:
        raise ArgumentError(f"the formula '{formula}' uses the unknown name {missing}") from None
    except ZeroDivisionError:
        raise ArgumentError(f"the formula '{formula}' divides by zero") from None


def names_in(formula: str) -> frozenset[str]:
    """The names that a formula reads. Raises if the text is no formula."""
    return _parse(formula)[1]


@functools.lru_cache(maxsize=4096)
def _parse(formula: str) -> tuple[_Evaluator, frozenset[str]]:
    if len(formula) > _MAX_LENGTH:
        raise ArgumentError(f"a formula of {len(formula)} characters is over the limit of {_MAX_LENGTH}")
    names: set[str] = set()
    try:
        return _build(ast.parse(formula.strip(), mode="eval").body, names), frozenset(names)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(f"'{formula}' is not an integer formula") from None


def _build(node: ast.expr, names: set[str]) -> _Evaluator:
    def apply(function: Callable[[int, int], int], left: ast.expr, right: ast.expr) -> _Evaluator:
        first, second = _build(left, names), _build(right, names)
        return lambda values: function(first(values), second(values))

    match node:
        case ast.Constant(value=int(number)):
            return lambda values: number
        case ast.Name() | ast.Attribute(value=ast.Name()):
            names.add(name := ast.unparse(node))
            return operator.itemgetter(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return apply(operator.sub, ast.Constant(0), operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], left, right)
        case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
            return apply(_OPERATORS[type(test)], left, right)
        case ast.Call(func=ast.Name(id=function), args=[left, right], keywords=[]) if function in _FUNCTIONS:
            return apply(_FUNCTIONS[function], left, right)
        case ast.Call(func=ast.Name(id=function), args=[argument], keywords=[]) if function in _UNARY_FUNCTIONS:
            unary, inner = _UNARY_FUNCTIONS[function], _build(argument, names)
            return lambda values: unary(inner(values))
        case ast.BoolOp(op=logic, values=operands):
            combine, parts = all if isinstance(logic, ast.And) else any, [_build(x, names) for x in operands]
            return lambda values: combine(part(values) for part in parts)
    raise SyntaxError
