"""Turns expressions of the layout algebra into arithmetic, at the insertion point."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from mlir import ir

from rockwise.ir.facts import lift
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, build, constant
from rockwise.ir.structure import ancestors, owner_of
from rockwise.ir.types import index_type, integer_type
from rockwise.layout import expr
from rockwise.layout.expr import Atom, Expr, Index
from rockwise.layout.maps import Less

NO_OVERFLOW = "#arith.overflow<nsw>"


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


def emit(index: Index, *, may_wrap: bool = False) -> Number:
    """Terms from outer scopes are summed first, so that loops can hoist them, and the constant comes last, so that
    an address can hold it as an immediate."""
    if isinstance(index, int):
        return constant(index)
    combine = _wrapping if may_wrap or may_cancel(index) else _exact
    terms = [
        _emit_atom(atom, combine) if weight == 1 else combine("muli", _emit_atom(atom, combine), constant(weight))
        for atom, weight in sorted(index.terms.items(), key=lambda term: _depth(term[0]))
    ]
    if index.constant:
        terms.append(constant(index.constant))
    return functools.reduce(functools.partial(combine, "addi"), terms)


def may_cancel(index: Expr) -> bool:
    """Whether a stride is multiplied by what may be negative, as in a tile that starts ahead of its array.

    Terms may then overflow although their sum is a valid offset, so LLVM must not widen them one by one.
    """
    for atom, weight in index.terms.items():
        if isinstance(atom, expr.Product):
            if weight < 0 or any(expr.bounds(x)[0] < 0 and not _is_stride(x) for x in atom.operands):
                return True
        elif isinstance(atom, expr.Variable) and weight < -1 and _host_value(atom.name):
            return True
    return False


def _is_stride(factor: Index) -> bool:
    return all(".stride" in _host_value(unknown.name) for unknown in expr.variables(factor))


def _host_value(value: ir.Value) -> str:
    """The formula of a kernel's argument, and nothing for any other value."""
    if (op := owner_of(value)).name != "gpu.func":
        return ""
    return KernelFunction(op).meaning(ir.BlockArgument(value).arg_number).get("value", "")


def emit_all_hold(conditions: Iterable[Less]) -> Number:
    checks = [emit(left) < emit(right) for left, right in conditions]
    return functools.reduce(operator.and_, checks) if checks else constant(1, integer_type(1))


def _emit_atom(atom: Atom, combine: Callable[[str, Number, Number], Number]) -> Number:
    if isinstance(atom, expr.Variable):
        return Number(atom.name)
    operands = [emit(operand) for operand in atom.operands]
    if isinstance(atom, expr.Product):
        return functools.reduce(functools.partial(combine, "muli"), operands)
    if isinstance(atom, expr.Quotient | expr.Remainder) and expr.bounds(atom.left)[0] >= 0:
        return build("arith.divui" if isinstance(atom, expr.Quotient) else "arith.remui", index_type(), *operands)
    return atom.compute(*operands)


def _wrapping(name: str, left: Number, right: Number) -> Number:
    return build(f"arith.{name}", left.type, left, right)


def _exact(name: str, left: Number, right: Number) -> Number:
    return build(f"arith.{name}", left.type, left, right, overflowFlags=ir.Attribute.parse(NO_OVERFLOW))


def _depth(atom: Atom) -> int:
    """How deeply nested the innermost value that it reads is."""
    values = [unknown.name for unknown in expr.variables(Expr({atom: 1}))]
    return max(len(list(ancestors(owner_of(value)))) for value in values)
