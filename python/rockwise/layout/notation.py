"""Maps as text, which is how the dialect stores them: a signature, and one line for each transform.

    (row: 16, column: s0) -> (offset: ?)
    offset = Embed{s1, 1}(row, column)

The symbols `s0`, `s1`... stand for run-time values.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Sequence

from rockwise.layout.expr import Index, bounds, variable
from rockwise.layout.maps import Dim, TransformMap
from rockwise.layout.transforms import KINDS, LayoutError, Transform

_MAX_LENGTH = 2000
_MAX_TERMS = 64  # A short product of sums can multiply out to very many.
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitXor: operator.xor,
}


def symbol(position: int) -> Index:
    return variable(f"s{position}", bounds=(-math.inf, math.inf))


def parse_map(signature: str, transforms: Sequence[str]) -> TransformMap:
    if not (sides := re.fullmatch(r"\s*\((.*)\)\s*->\s*\((.*)\)\s*", signature)):
        raise LayoutError(f"expected a signature such as '(row: 4, column: 8) -> (offset: 32)', not '{signature}'")
    upper, lower = (tuple(map(_parse_dim, _items(side))) for side in sides.groups())
    return TransformMap(upper, lower, tuple(map(_parse_transform, transforms)))


def _parse_dim(text: str) -> Dim:
    if not (parts := re.fullmatch(r"(\w+)\s*:\s*(.+)", text, re.ASCII)):
        raise LayoutError(f"expected a dimension such as 'row: 4', not '{text}'")
    return Dim(parts[1], None if parts[2] == "?" else _parse_index(parts[2]))


def _parse_transform(text: str) -> Transform:
    if not (parts := re.fullmatch(r"(?:([\w, ]*)=)?\s*(\w+)(?:\{(.*)\})?\(([\w, ]*)\)\s*", text)):
        raise LayoutError(f"expected a transform such as 'offset = Unmerge{{4, 8}}(row, column)', not '{text}'")
    lower, kind, parameters, upper = parts.groups("")
    if kind not in KINDS:
        raise LayoutError(f"unknown transform '{kind}'; the transforms are {' '.join(KINDS)}")
    return KINDS[kind](_items(upper), _items(lower), tuple(map(_parse_index, _items(parameters))))


def _parse_index(text: str) -> Index:
    def value(node: ast.expr) -> Index:
        match node:
            case ast.Constant(value=int(number)) if not isinstance(number, bool) and number < 2**64:
                return number
            case ast.Name(id=name) if re.fullmatch(r"s\d{1,4}", name):
                return symbol(int(name[1:]))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                first, second = value(left), value(right)
                if isinstance(op, ast.FloorDiv | ast.Mod) and bounds(second)[1] < 1:
                    raise SyntaxError
                result: Index = _OPERATORS[type(op)](first, second)
                if isinstance(result, int) or len(result.terms) <= _MAX_TERMS:
                    return result
        raise SyntaxError

    try:
        if len(text) <= _MAX_LENGTH:
            return value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        pass
    raise LayoutError(f"'{text[:80]}' is no integer expression in the symbols s0, s1...")


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",")) if text.strip() else ()
