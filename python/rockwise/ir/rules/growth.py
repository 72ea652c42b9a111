"""Refuses IR that unrolling, inlining or expanding would make too large to compile."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from mlir import ir

from rockwise.ir.attributes import get_attribute
from rockwise.ir.dialect import RockOp
from rockwise.ir.facts import facts_of
from rockwise.ir.op_count import MAX_OPS
from rockwise.ir.structure import ancestors, blocks_of, body_of, children, fail, walk

MAX_UNROLLED = 1 << 14  # Of one loop. A longer `affine.for` stays a loop.
MAX_NEST_UNROLLED = 1 << 16
MAX_SCALAR_OPS = 1 << 22
MAX_AFFINE_TERMS = 512
_OPS_OF_MATH = 32  # About what a function of the math library expands to.
_AFFINE_TERM = re.compile(r"\b([ds])(\d+)|\d+")


class _Size(NamedTuple):
    ops: int
    scalar_ops: int  # Arithmetic counts once for each element of its vector.


def check_op_count(module: ir.Operation) -> None:
    """Comes before all checks whose time grows with the module."""
    if (count := len(walk(module))) > MAX_OPS:
        fail(module, f"holds {count} ops; the limit is {MAX_OPS}")


def check_growth(module: ir.Operation) -> None:
    """The rock loops in it must be sound."""
    for op in walk(module, "affine.for", "rock.transforming_for"):
        if (copies := math.prod(map(_copies_of_body, ancestors(op)))) > MAX_NEST_UNROLLED:
            fail(op, f"and the loops around it would unroll {copies} trips; the limit is {MAX_NEST_UNROLLED}")
    _check_affine_chains(module)
    _Sizes(module).of(module)


def trips_of(loop: RockOp) -> int:
    return math.prod(-(-bound // stride) for bound, stride in zip(loop.bounds, loop.strides, strict=True))


def _copies_of_body(op: ir.Operation) -> int:
    if op.name == "rock.transforming_for" and not RockOp(op).rolled:
        return trips_of(RockOp(op))
    if op.name == "affine.for":
        low, high, _ = facts_of(body_of(op).arguments[0])
        if high - low < MAX_UNROLLED * (step := get_attribute(op, "step")):
            return int(high - low) // step + 1
    return 1


def _check_affine_chains(module: ir.Operation) -> None:
    """The canonicaliser puts the map of each `affine.apply` into those of its users, once for each mention."""
    terms: dict[ir.Value, int] = {}
    for op in walk(module, "affine.apply"):
        map_, total = op.attributes["map"].value, 0
        for kind, number in _AFFINE_TERM.findall(str(map_.results[0])):
            total += terms.get(op.operands[int(number) + map_.n_dims * (kind == "s")], 1) if kind else 1
        if total > MAX_AFFINE_TERMS:
            fail(op, f"and those that feed it compose to {total} terms; the limit is {MAX_AFFINE_TERMS}")
        terms[op.results[0]] = total


class _Sizes:
    """Blames the innermost op that is over a limit."""

    def __init__(self, module: ir.Operation) -> None:
        self._functions: dict[str, list[ir.Operation]] = {}  # Nested modules may use one name again.
        for function in walk(module, "func.func"):
            self._functions.setdefault(get_attribute(function, "sym_name"), []).append(function)
        self._of_calls: dict[str, _Size] = {}

    def of(self, op: ir.Operation) -> _Size:
        name = op.name
        if name == "func.call":
            return self._of_call(op.attributes["callee"].value)
        if name.startswith(("arith.", "math.")):
            ops, type_ = _OPS_OF_MATH if name.startswith("math.") else 1, op.results[0].type
            return _Size(ops, ops * (math.prod(type_.shape) if isinstance(type_, ir.VectorType) else 1))
        if not len(op.regions):
            return _Size(1, 1)
        inner, copies = [self.of(each) for block in blocks_of(op) for each in children(block)], _copies_of_body(op)
        size = _Size(copies * sum(x.ops for x in inner), copies * sum(x.scalar_ops for x in inner))
        for count, limit, unit in ((size.ops, MAX_OPS, "ops"), (size.scalar_ops, MAX_SCALAR_OPS, "scalar ops")):
            if count > limit:
                fail(op, f"would grow to about {count} {unit} when unrolled and expanded; the limit is {limit}")
        return size

    def _of_call(self, name: str) -> _Size:
        if name not in self._of_calls:
            self._of_calls[name] = _Size(1, 1)  # A recursive call is not inlined.
            self._of_calls[name] = max(map(self.of, self._functions.get(name, [])), default=_Size(1, 1))
        return self._of_calls[name]
