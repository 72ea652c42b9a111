"""Guards that keep a call off a 32-bit variant when the kernel's own arithmetic on indices would overflow there.

Every index comes from sizes, `int` parameters and counters. So the host can bound its magnitude by a formula, and the
kernel pays nothing. A bound is safe but need not be tight: a call that fails it only takes a 64-bit variant.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from mlir import ir

from rockwise.abi.description import Formula
from rockwise.abi.formulas import parse
from rockwise.base.errors import ArgumentError
from rockwise.ir.attributes import get_attribute
from rockwise.ir.description import host_formula
from rockwise.ir.facts import constant_of, facts_of
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import body_of, walk
from rockwise.ir.types import index_type, integer_type
from rockwise.lang.assumptions import MAX_32_BIT_INDEX

MOST_INDEX = (
    MAX_32_BIT_INDEX + MAX_32_BIT_INDEX // 2
)  # What remains of 31 bits is for the tile that starts at an index.
_MOST_I64 = 2**62
_LONGEST_FORMULA = 2000
_NEVER = "0"


class _Bound(NamedTuple):
    """A magnitude of at most `factor * formula + constant`. The formula's value is from 0 to `most` in any call."""

    constant: int
    factor: int = 0
    formula: Formula = "0"
    most: float = 0

    @property
    def highest(self) -> float:
        return self.most if math.isinf(self.most) else self.factor * self.most + self.constant

    def __str__(self) -> str:
        term = self.formula if self.factor == 1 else f"{self.factor} * {self.formula}"
        return f"({term} + {self.constant})" if self.constant else f"({term})" if self.factor > 1 else term


def index_guards(module: ir.Operation, growing: Collection[ir.Value]) -> list[Formula]:
    """For the results in `growing`, and for all loop counters and all integers that are cast to indices."""
    growing, limits = set(growing), dict[Formula, int]()
    for kernel in KernelFunction.all_in(module):
        for bound, most in _Bounds(kernel).demands(growing):
            if bound is None or bound.constant > most:
                return [_NEVER]
            if bound.highest > most:
                limits[bound.formula] = min((most - bound.constant) // bound.factor, limits.get(bound.formula, most))
    return [f"{formula} <= {limit}" for formula, limit in limits.items()]


class _Bounds:
    """The bound of each integer scalar of a function, or None for one that has none."""

    def __init__(self, kernel: KernelFunction) -> None:
        self._kernel, self._known = kernel, dict[ir.Value, _Bound | None]()
        self._grid = _of_formula(f"max({get_attribute(kernel.op, 'rock.grid')[0]}, 0)", 2**31)
        for parameter in kernel.parameters:
            if parameter.type == index_type():
                self._known[parameter] = _of_formula(_magnitude(parameter), MAX_32_BIT_INDEX)

    def demands(self, growing: set[ir.Value]) -> list[tuple[_Bound | None, int]]:
        """Bounds, each with the most that it may be. Operands come ahead of their results."""
        found: list[tuple[_Bound | None, int]] = []
        for op in walk(self._kernel.op):
            if len(op.results) == 1 and isinstance(type_ := op.results[0].type, ir.IndexType | ir.IntegerType):
                bound = self._known[op.results[0]] = self._of_result(op)
                if type_ == index_type() and (op.results[0] in growing or op.name == "arith.index_cast"):
                    found.append((bound, MOST_INDEX))
                elif type_ == integer_type(64) and op.results[0] in growing:
                    found.append((bound, _MOST_I64))
        for loop in walk(self._kernel.op, "scf.for", "rock.pipelined_loop"):
            step = self._of(loop.operands[2]) if loop.name == "scf.for" else _Bound(1)
            found.append((_sum(self._of(body_of(loop).arguments[0]), step), MOST_INDEX))
        return found

    def _of(self, value: ir.Value) -> _Bound | None:
        if value not in self._known and isinstance(value, ir.BlockArgument):
            loop = value.owner.owner.operation
            if loop.name in ("scf.for", "rock.pipelined_loop"):
                ends = [self._of(end) for end in list(loop.operands)[:2]]
                self._known[value] = _larger(ends[0], ends[-1])
        return self._known.get(value)

    def _of_result(self, op: ir.Operation) -> _Bound | None:
        if isinstance(number := constant_of(op.results[0]), int):
            return _Bound(abs(number))
        if op.results[0].type == integer_type(1):
            return _Bound(1)
        if op.name in ("gpu.block_id", "gpu.grid_dim"):
            return self._grid
        operands = list(op.operands)[-2:]
        a, b = (self._of(operands[0]), self._of(operands[-1])) if operands else (None, None)
        amount = constant_of(operands[-1]) if operands else None
        match op.name.partition(".")[2]:
            case "addi" | "subi":
                return _sum(a, b)
            case "muli":
                return _product(a, b)
            case "shli" if b is not None and b.highest < 31 and facts_of(operands[1]).low >= 0:
                return _product(a, _Bound(1 << int(b.highest)))
            case "ipowi" if isinstance(amount, int) and 0 < amount < 31:
                power = a
                for _ in range(amount - 1):
                    power = _product(power, a)
                return power
            case "divui" | "divsi" if a is not None and a.factor and host_formula(operands[1]):
                return _of_formula(f"({a} // max({_magnitude(operands[1])}, 1))", a.highest)
            case "divui" | "divsi" | "shrsi" | "absi" | "index_cast" | "index_castui" | "extsi" | "extui":
                return a
            case "remui" | "remsi":
                return b
            case "andi" if isinstance(amount, int) and amount >= 0:
                return b
            case "andi" | "ori" | "xori":
                return _sum(a, b)
            case "minsi" if all(facts_of(operand).low >= 0 for operand in operands):
                return min((a, b), key=lambda bound: math.inf if bound is None else bound.highest)
            case "minsi" | "maxsi" | "select":
                return _larger(a, b)
        return None


def _magnitude(value: ir.Value) -> Formula:
    formula = host_formula(value)
    return str(formula) if facts_of(value).low >= 0 else f"max({formula}, -{formula})"


def _of_formula(formula: Formula, most: float) -> _Bound | None:
    if len(formula) > _LONGEST_FORMULA:
        return None
    try:
        parse(formula)
    except ArgumentError:  # It is too deep, or holds too large a number.
        return None
    return _Bound(0, 1, formula, most if most <= _MOST_I64 else math.inf)


def _sum(a: _Bound | None, b: _Bound | None) -> _Bound | None:
    if a is None or b is None:
        return None
    if a.factor and b.factor and a.formula != b.formula:
        return _of_formula(f"({a} + {b})", a.highest + b.highest)
    return (a if a.factor else b)._replace(constant=a.constant + b.constant, factor=a.factor + b.factor)


def _larger(a: _Bound | None, b: _Bound | None) -> _Bound | None:
    if a is None or b is None:
        return None
    if a.factor and b.factor and a.formula != b.formula:
        return _of_formula(f"max({a}, {b})", max(a.highest, b.highest))
    return (a if a.factor else b)._replace(constant=max(a.constant, b.constant), factor=max(a.factor, b.factor))


def _product(a: _Bound | None, b: _Bound | None) -> _Bound | None:
    if a is None or b is None:
        return None
    if a.factor and b.factor:
        return _of_formula(f"({a} * {b})", a.highest * b.highest)
    bound, scale = (a, b.constant) if a.factor else (b, a.constant)
    if max(bound.constant, bound.factor) * scale > _MOST_I64:
        return None
    return bound._replace(constant=bound.constant * scale, factor=bound.factor * scale) if scale else _Bound(0)
