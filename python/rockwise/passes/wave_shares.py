"""The parts of offsets and masks that a wave agrees on. AMD's scalar unit computes those, beside the lanes' work."""

from __future__ import annotations

from typing import Any, cast

from mlir import ir

from rockwise.ir.facts import Agreement, agreement_on, constant_of, lift_as_polynomial
from rockwise.ir.indices import emit
from rockwise.ir.structure import defining_op
from rockwise.layout import expr
from rockwise.layout.expr import Expr, Index
from rockwise.layout.maps import Less


def split_offset(offset: ir.Value) -> tuple[Any, Any]:
    """The thread's own part, and the part that its wave shares."""
    if isinstance(whole := lift_as_polynomial(offset), int):
        return offset, 0
    shared = _shared_part(whole)
    if min(expr.bounds(shared)[0], expr.bounds(whole - shared)[0]) < 0:
        return offset, 0
    return emit(whole - shared), emit(shared, may_wrap=True)


def split_condition(condition: Less) -> Less:
    """With what a wave shares on one side. In a loop each lane then only compares, and adds nothing."""
    if isinstance(condition.left, int):
        return condition
    shared = _shared_part(condition.left)
    if shared != condition.left and (of_wave := _for_whole_waves(condition)):
        return of_wave
    if min(expr.bounds(x)[0] for x in (shared, condition.right)) < 0:  # Their difference could overflow.
        return condition
    return Less(condition.left - shared, condition.right - shared)


def _for_whole_waves(condition: Less) -> Less | None:
    """The same condition without the lanes, if they cannot change it: `64 * s + lane < 64 * n` is `s < n`."""
    margin = _expanded(condition.right - condition.left - 1)
    for scale in {abs(weight) for weight in margin.terms.values()} - {1} if isinstance(margin, Expr) else ():
        whole = margin // scale
        if isinstance(whole, int) or _shared_part(whole) == whole:
            return Less(-1, whole)
    return None


def _expanded(index: Index) -> Index:
    """With sums and products in sight, and each `x % c` as `x - c * (x // c)`, so that more terms cancel."""

    def without_remainder(unknown: expr.Variable) -> Index:
        op = defining_op(cast(ir.Value, unknown.name))
        if op is None or op.name != "arith.remui" or not isinstance(base := constant_of(op.operands[1]), int):
            return Expr({unknown: 1})
        number = lift_as_polynomial(op.operands[0])
        return number - number // base * base if base > 0 and expr.bounds(number)[0] >= 0 else Expr({unknown: 1})

    polynomial = expr.substitute(index, lambda unknown: lift_as_polynomial(cast(ir.Value, unknown.name)))
    return expr.substitute(polynomial, without_remainder)


def _shared_part(index: Expr) -> Index:
    known: dict[ir.Value, Agreement] = {}

    def is_shared(term: Expr) -> bool:
        return all(agreement_on(cast(ir.Value, x.name), known) >= Agreement.WAVE for x in expr.variables(term))

    return sum(filter(is_shared, (Expr({x: y}) for x, y in index.terms.items())), start=index.constant)
