"""Turns expressions of the layout algebra into arithmetic, at the insertion point."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

from mlir import ir

from rockwise.ir.facts import lift
from rockwise.ir.number import Number, build, constant
from rockwise.ir.structure import ancestors, owner_of
from rockwise.ir.types import index_type, integer_type
from rockwise.layout import expr
from rockwise.layout.expr import Atom, Expr, Index
from rockwise.layout.maps import Less


def as_index(value: Any) -> Index:
    if isinstance(value, int | Expr):
        return value
    return lift(value.value if isinstance(value, Number) else value)


def as_value(operand: Any) -> ir.Value:
    if isinstance(operand, ir.Value):
        return operand
    return (operand if isinstance(operand, Number) else emit(operand)).value


def as_number(operand: Any) -> Number:
    return Number(as_value(operand))


def emit(index: Index) -> Number:
    """Terms from outer scopes are summed first, so that loops can hoist them, and the constant comes last, so that
    an address can hold it as an immediate."""
    if isinstance(index, int):
        return constant(index)
    terms = [
        _emit_atom(atom) if weight == 1 else _exact("muli", _emit_atom(atom), constant(weight))
        for atom, weight in sorted(index.terms.items(), key=lambda term: _depth(term[0]))
    ]
    if index.constant:
        terms.append(constant(index.constant))
    return functools.reduce(functools.partial(_exact, "addi"), terms)


def emit_all_hold(conditions: Iterable[Less]) -> Number:
    checks = [emit(left) < emit(right) for left, right in conditions]
    return functools.reduce(operator.and_, checks) if checks else constant(1, integer_type(1))


def _emit_atom(atom: Atom) -> Number:
    if isinstance(atom, expr.Variable):
        return Number(atom.name)
    operands = [emit(operand) for operand in atom.operands]
    if isinstance(atom, expr.Product):
        return functools.reduce(functools.partial(_exact, "muli"), operands)
    if isinstance(atom, expr.Quotient | expr.Remainder) and expr.bounds(atom.left)[0] >= 0:
        return build("arith.divui" if isinstance(atom, expr.Quotient) else "arith.remui", index_type(), *operands)
    return atom.compute(*operands)


def _exact(name: str, left: Number, right: Number) -> Number:
    flags = ir.Attribute.parse("#arith.overflow<nsw>")
    return build(f"arith.{name}", left.type, left, right, overflowFlags=flags)


def _depth(atom: Atom) -> int:
    """How deeply nested the innermost value that it reads is."""
    values = [unknown.name for unknown in expr.variables(Expr({atom: 1}))]
    return max(len(list(ancestors(owner_of(value)))) for value in values)
