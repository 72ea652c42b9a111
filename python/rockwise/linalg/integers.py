"""Repeats the arithmetic on sizes with symbolic integers, since shapes and offsets cannot be tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from rockwise.base import dtypes
from rockwise.base.errors import UnsupportedError
from rockwise.base.symbolic import Size, ceil_div, maximum, minimum
from rockwise.graph.graph import MAX_RANK
from rockwise.linalg.scope import Integer, Scope
from rockwise.linalg.types import dtype_of, is_tensor

_LONGEST_FORMULA = 1000  # A few products of sums would otherwise have more terms than memory holds.


def _truncating_division(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, int) and divisor < 0:
        return -_truncating_division(dividend, -divisor)
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


_SIGNED: dict[str, Callable[..., Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _truncating_division,
    "arith.remsi": lambda a, b: a - _truncating_division(a, b) * b,
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": ceil_div,
    "arith.maxsi": maximum,
    "arith.minsi": minimum,
    **{f"arith.{name}": lambda x: x for name in ("index_cast", "extsi", "trunci")},
}
_UNSIGNED: dict[str, Callable[..., Size]] = {
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.ceildivui": ceil_div,
    "arith.maxui": maximum,
    "arith.minui": minimum,
    **{f"arith.{name}": lambda x: x for name in ("index_castui", "extui")},
}
_AFFINE: dict[type, Callable[[Size, Size], Size]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: ceil_div,
}


def note_integer(scope: Scope, op: ir.Operation) -> None:
    """Enters the op's result in `scope.integers`, if it is an integer that its operands there decide."""
    if len(op.results) != 1 or not all(x in scope.integers for x in op.operands) or not can_be_a_size(op.result.type):
        return
    operands = [scope.integers[x] for x in op.operands]
    if (found := _computed(op, [x.number for x in operands])) is not None:
        naturals = dict.fromkeys(x for each in (*operands, found) for x in each.naturals)
        scope.integers[op.result] = Integer(found.number, tuple(naturals), any(x.reads_arguments for x in operands))


def can_be_a_size(type_: ir.Type) -> bool:
    return dtype_of(type_) in (dtypes.i32, dtypes.i64)


def margins(number: Size, type_: ir.Type) -> tuple[Size, ...]:
    """One of them is negative if an i32 would wrap."""
    return (2**31 - 1 - number, number + 2**31) if dtype_of(type_) is dtypes.i32 else ()


def _computed(op: ir.Operation, operands: Sequence[Any]) -> Integer | None:
    if op.name == "tensor.from_elements":
        return Integer(operands)
    if is_tensor(type_ := op.result.type):
        is_short = op.name == "arith.constant" and type_.rank == 1 and type_.shape[0] <= MAX_RANK
        return Integer(np.array(op.attributes["value"]).tolist()) if is_short else None
    if op.name == "arith.constant":
        return Integer(op.attributes["value"].value)
    naturals = list(operands) if op.name in _UNSIGNED else []
    if op.name == "affine.apply":
        number = affine_value(op.attributes["map"].value, operands)
    elif function := (_SIGNED | _UNSIGNED).get(op.name):
        if "div" in op.name or "rem" in op.name:
            if isinstance(operands[1], int) and not operands[1]:
                return None
            naturals += [] if isinstance(operands[1], int) else [operands[1] - 1]
        number = function(*operands)
    else:
        return None
    limit = 2 ** (dtype_of(type_).bits - 1)
    if not (-limit <= number < limit if isinstance(number, int) else len(repr(number)) <= _LONGEST_FORMULA):
        return None
    return Integer(number, (*naturals, *margins(number, type_)))


def affine_value(mapping: ir.AffineMap, operands: Sequence[Any]) -> Any:
    """The one result of a map, on sizes or on tensors."""

    def value_of(expression: ir.AffineExpr) -> Any:
        if isinstance(expression, ir.AffineConstantExpr):
            return expression.value
        if isinstance(expression, ir.AffineDimExpr | ir.AffineSymbolExpr):
            return operands[expression.position + mapping.n_dims * isinstance(expression, ir.AffineSymbolExpr)]
        is_division = not isinstance(expression, ir.AffineAddExpr | ir.AffineMulExpr)
        if is_division and not (isinstance(expression.rhs, ir.AffineConstantExpr) and expression.rhs.value > 0):
            raise UnsupportedError(f"the divisor in {expression} must be a positive constant")
        return _AFFINE[type(expression)](value_of(expression.lhs), value_of(expression.rhs))

    return value_of(mapping.results[0])
