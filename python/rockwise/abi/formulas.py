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

from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import applied, ceil_div, is_symbolic, is_zero, maximum, minimum

# A number, a name, or an operation's name and then its operands.
Term: TypeAlias = "int | str | tuple[str, *tuple[Term, ...]]"
_Evaluator: TypeAlias = Callable[[Mapping[str, int]], int]

MAX_FORMULA_LENGTH = 4096
_MAX_DEPTH, _NUMBER_BITS = 200, 64


def _reciprocal_shift(divisor: int) -> int:
    return (max(divisor, 1) - 1).bit_length()


def _reciprocal(divisor: int) -> int:
    """Below 2^32, and such that `n // divisor == (n * it) >> (31 + shift)` for every n from 0 up to 2^31."""
    return -(-(1 << 31 + _reciprocal_shift(divisor)) // max(divisor, 1))


_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": lambda a, b: is_zero(a - b) if is_symbolic((a, b)) else a == b,
    "ne": lambda a, b: not is_zero(a - b) if is_symbolic((a, b)) else a != b,
    "min": minimum,
    "max": maximum,
    "ceil_div": ceil_div,
    "reciprocal": functools.partial(applied, _reciprocal),
    "reciprocal_shift": functools.partial(applied, _reciprocal_shift),
}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.And: "and",
    ast.Or: "or",
}
_ARGUMENT_COUNTS = {"min": 2, "max": 2, "ceil_div": 2, "reciprocal": 1, "reciprocal_shift": 1}


class SharedValues(dict[str, Any]):
    """The values for one of several calls that differ only in their addresses, as those of equal layers do.

    `results` keeps the value of each formula that reads no address, for all of these calls.
    """

    def __init__(self, values: Mapping[str, Any], results: dict[str, Any]) -> None:
        super().__init__(values)
        self.results = results


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    """The value of a formula. The values are integers, or anything with their operators."""
    try:
        if type(values) is not SharedValues or "address" in formula:
            return _compiled(formula)[0](values)
        if formula not in values.results:
            values.results[formula] = _compiled(formula)[0](values)
        return values.results[formula]
    except KeyError as missing:
        raise ArgumentError(f"the formula '{formula}' uses the unknown name {missing}") from None
    except ZeroDivisionError:
        raise ArgumentError(f"the formula '{formula}' divides by zero") from None


def names_in(formula: str) -> frozenset[str]:
    """The names that a formula reads. Raises if the text is no formula."""
    return _compiled(formula)[1]


def parse(formula: str) -> Term:
    if len(formula) > MAX_FORMULA_LENGTH:
        raise ArgumentError(f"a formula of {len(formula)} characters is over the limit of {MAX_FORMULA_LENGTH}")
    try:
        return _term(ast.parse(formula.strip(), mode="eval").body, 0)
    except ArgumentError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArgumentError(f"{formula!r} is not an integer formula") from None


def substituted(formula: str, formulas: Mapping[str, str]) -> str:
    """With these formulas in place of some names, and with what is then constant worked out."""

    def replaced(term: Term) -> Term:
        if isinstance(term, tuple):
            return folded(term[0], *map(replaced, term[1:]))
        return _constants_folded(parse(formulas[term])) if isinstance(term, str) and term in formulas else term

    return text_of(replaced(parse(formula)))


def _constants_folded(term: Term) -> Term:
    return folded(term[0], *map(_constants_folded, term[1:])) if isinstance(term, tuple) else term


def folded(operation: str, *operands: Term) -> Term:
    """The term for an operation, which is left out if it is constant or changes nothing."""
    match (operation, *operands):
        case ("floordiv" | "mod" | "ceil_div", _, 0):  # Its launch may be skipped, and otherwise the call says so.
            pass
        case _ if all(isinstance(x, int) for x in operands):
            return int(_evaluator((operation, *operands), set())({}))
        case ("add" | "sub", x, 0) | ("add", 0, x) | ("mul" | "floordiv" | "ceil_div", x, 1) | ("mul", 1, x):
            return x
    return (operation, *operands)


def text_of(term: Term) -> str:
    return ast.unparse(_syntax(term))


def _syntax(term: Term) -> ast.expr:
    if isinstance(term, str):
        return ast.Name(term)
    if isinstance(term, int):
        if term >> _NUMBER_BITS > 0:  # No number may be written with more bits.
            return _syntax(folded("add", ("mul", term >> 32, 1 << 32), term % (1 << 32)))
        return ast.UnaryOp(ast.USub(), _syntax(-term)) if term < 0 else ast.Constant(term)
    operands = list(map(_syntax, term[1:]))
    if term[0] in _ARGUMENT_COUNTS:
        return ast.Call(ast.Name(term[0]), operands, [])
    match next(kind for kind, name in _OPERATORS.items() if name == term[0])():
        case ast.boolop() as logic:
            return ast.BoolOp(logic, operands)
        case ast.cmpop() as comparison:
            return ast.Compare(operands[0], [comparison], operands[1:])
        case arithmetic:
            return ast.BinOp(operands[0], arithmetic, operands[1])


def _term(node: ast.expr, depth: int) -> Term:
    match node:
        case ast.Constant(value=int(number)):
            if number >> _NUMBER_BITS:
                raise ArgumentError(f"a formula has a number that is over the limit of {_NUMBER_BITS} bits")
            return int(number)
        case ast.Name() | ast.Attribute(value=ast.Name()):
            return ast.unparse(node)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            operation, operands = "sub", [ast.Constant(0), operand]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            operation, operands = _OPERATORS[type(op)], [left, right]
        case ast.BoolOp(op=logic, values=operands):
            operation = _OPERATORS[type(logic)]
        case ast.Call(ast.Name(id=operation), operands, []) if _ARGUMENT_COUNTS.get(operation) == len(operands):
            pass
        case _:
            raise SyntaxError
    if depth == _MAX_DEPTH:
        raise ArgumentError(f"a formula is nested deeper than the limit of {_MAX_DEPTH}")
    return (operation, *[_term(operand, depth + 1) for operand in operands])


@functools.lru_cache(maxsize=4096)
def _compiled(formula: str) -> tuple[_Evaluator, frozenset[str]]:
    names: set[str] = set()
    return _evaluator(parse(formula), names), frozenset(names)


def _evaluator(term: Term, names: set[str]) -> _Evaluator:
    if isinstance(term, int):
        return lambda values: term
    if isinstance(term, str):
        names.add(term)
        return operator.itemgetter(term)
    parts = [_evaluator(operand, names) for operand in term[1:]]
    if term[0] in ("and", "or"):
        combine = all if term[0] == "and" else any
        return lambda values: combine(part(values) for part in parts)
    function, first, last = _OPERATIONS[term[0]], parts[0], parts[-1]
    if len(parts) == 1:
        return lambda values: function(first(values))
    return lambda values: function(first(values), last(values))
