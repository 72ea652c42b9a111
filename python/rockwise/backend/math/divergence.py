"""Branches and loops on whole vectors: a thread goes in if any of its elements must."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import scf, vector

from rockwise.ir.number import Number, select
from rockwise.ir.types import integer_type


def _any(condition: Number) -> ir.Value:
    if not condition.is_vector:
        return condition.value
    return vector.reduction(integer_type(1), vector.CombiningKind.OR, condition.value)


def _selected(condition: Number, new: Sequence[Number], old: Sequence[Number]) -> list[ir.Value]:
    return [select(condition, *choices).value for choices in zip(new, old, strict=True)]


def rarely(condition: Number, compute: Callable[[], Sequence[Number]], usual: Sequence[Number]) -> list[Number]:
    """What `compute` gives where the condition holds, and `usual` elsewhere."""
    branch = scf.IfOp(_any(condition), [x.type for x in usual], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_(_selected(condition, compute(), usual))
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([x.value for x in usual])
    return list(map(Number, branch.results))


def count_down(step: Callable[..., Sequence[Number]], *state: Number) -> list[Number]:
    """Applies `step` to each element's state for as long as the first member of that state is positive."""
    types, places = [x.type for x in state], [ir.Location.current] * len(state)
    loop = scf.WhileOp(types, [x.value for x in state])
    test, body = (region.blocks.append(*types, arg_locs=places) for region in loop.regions)
    with ir.InsertionPoint(test):
        scf.condition(_any(Number(test.arguments[0]) > 0), list(test.arguments))
    with ir.InsertionPoint(body):
        current = list(map(Number, body.arguments))
        scf.yield_(_selected(current[0] > 0, step(*current), current))
    return list(map(Number, loop.results))
