"""Scalar integer ops whose result is undefined: overflow that is marked as impossible, division by 0, and wide shifts.

As in LLVM, such a result is a fault only once it is used, since a lane that is masked off may compute any address.
So it leaves a *mark* in the lanes concerned, which pure ops pass on and any other op reports. A mark is the time of the
op that caused it, or 0. Until a cohort has its first, no op looks for any.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rockwise.simulator.source import ParsedOp, Value
from rockwise.simulator.strand import Action, Registers, Strand
from rockwise.simulator.values import ZERO, Array, unsigned

_Test: TypeAlias = Callable[[Array, Array, Array], Array]  # From the operands and the result to the bad lanes.
_GROWING = {"arith.addi": np.add, "arith.subi": np.subtract, "arith.muli": np.multiply}
_DIVISIONS = {f"arith.{name}" for name in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")}
_SHIFTS = ("arith.shli", "arith.shrsi", "arith.shrui")


def _test_for(op: ParsedOp) -> _Test | None:
    """None for an op whose result is always defined."""
    if not (op.name in _GROWING or op.name in _DIVISIONS or op.name in _SHIFTS) or op.type.shape or op.type.bits < 8:
        return None
    bits, source = op.type.bits, op.operands[1].producer
    known = source.attribute("value") if source is not None and source.name == "arith.constant" else None
    if op.name in _DIVISIONS:
        if known not in (None, 0, -1):
            return None
        if op.name.endswith("ui"):
            return lambda left, right, result: right == 0
        return lambda left, right, result: (right == 0) | ((right == -1) & (left == -(1 << bits - 1)))
    if "nsw" not in op.attribute("overflowFlags", ""):
        if op.name in _GROWING or (known is not None and 0 <= known < bits):
            return None
        return lambda left, right, result: unsigned(right) >= bits
    if op.name in _SHIFTS:
        return lambda left, right, result: (unsigned(right) >= bits) | (result >> right != left)
    compute = _GROWING[op.name]
    if bits < 64:
        return lambda left, right, result: compute(left, right, dtype=np.int64) != result
    return lambda left, right, result: np.abs(compute(left, right, dtype=np.float64) - result) > 2.0**62


def _cause(op: ParsedOp) -> str:
    if op.name in _DIVISIONS:
        return "divides by 0, or the lowest integer by -1"
    return f"{'shifts beyond' if op.name in _SHIFTS else 'overflows'} {op.type.bits} bits"


def _checking_fit(op: ParsedOp, action: Action) -> Action:
    """A scalar that is marked to fit a tile's dtype is reported at once, since marks do not follow elements."""
    flags = op.attribute("overflowFlags", "") if op.name == "arith.trunci" and not op.type.shape else ""
    if "nsw" not in flags and "nuw" not in flags:
        return action
    is_signed = "nsw" in flags
    message = f"narrows an integer that does not fit {'i' if is_signed else 'u'}{op.type.bits}"

    def checking(strand: Strand, registers: Registers) -> None:
        action(strand, registers)
        narrow = registers[op.results[0]]
        bad = ((narrow if is_signed else unsigned(narrow)) != registers[op.operands[0]]) & strand.lanes.mask
        if np.count_nonzero(bad):
            strand.op = op
            strand.check("overflow", bad, message)

    return checking


class Marks:
    """Makes the actions that keep the marks of one function. It must be shown the ops in order."""

    def __init__(self) -> None:
        self._registers: dict[Value, Value] = {}  # The one for the mark of each value that may have any.

    def around(self, op: ParsedOp, action: Action) -> Action:
        """The action of a pure op, which also marks its results."""
        action = _checking_fit(op, action)
        test, sources = _test_for(op), [self._registers.get(x) for x in op.operands]
        if test is None and not any(sources):
            return action
        targets = [self._registers.setdefault(result, Value(result.type)) for result in op.results]

        def pass_on(registers: Registers, own: Array = ZERO) -> None:
            marks = [registers.get(source, ZERO) for source in sources]  # type: ignore[arg-type]
            if op.name == "arith.select":  # Marks are not kept for each element, so a vector of conditions drops them.
                condition = registers[op.operands[0]]
                marks[1:] = [np.where(condition, *marks[1:])] if condition.ndim == 2 else []
            mark = functools.reduce(lambda first, later: np.where(first, first, later), [*marks, own])
            registers.update(dict.fromkeys(targets, mark))

        def passing(strand: Strand, registers: Registers) -> None:
            action(strand, registers)
            if strand.cohort.has_marks:
                pass_on(registers)

        if test is None:
            return passing
        (left, right), (result,) = op.operands, op.results

        def testing(strand: Strand, registers: Registers) -> None:
            action(strand, registers)
            cohort = strand.cohort
            bad = None if op in cohort.launch.fitting else test(registers[left], registers[right], registers[result])
            if bad is not None and np.count_nonzero(bad) and np.count_nonzero(bad := bad & strand.lanes.mask):
                cohort.has_marks = True
                pass_on(registers, bad * cohort.timeline.tick(op))
            elif cohort.has_marks:
                pass_on(registers)

        return testing

    def checks(self, op: ParsedOp) -> list[Action]:
        """What must run ahead of an op that acts on its operands."""
        if not (sources := [self._registers[value] for value in op.operands if value in self._registers]):
            return []
        is_masked_copy = op.name == "nvvm.cp.async.shared.global" and len(op.operands) == 3

        def check(strand: Strand, registers: Registers) -> None:
            if not strand.cohort.has_marks:
                return
            is_used: Any = strand.lanes.mask & (registers[op.operands[2]] != 0 if is_masked_copy else True)
            for mark in (registers.get(source, ZERO) * is_used for source in sources):
                if time := int(mark.max()):
                    strand.op = cause = strand.cohort.timeline.op_at(time)
                    strand.check("overflow", mark == time, f"{_cause(cause)}, and {op} uses the result")

        return [check]
