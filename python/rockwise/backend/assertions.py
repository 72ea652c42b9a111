"""Turns checks of indices into device-side assertions."""

from __future__ import annotations

import functools
import operator

from mlir import ir

from rockwise.ir.control import when
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, select
from rockwise.ir.structure import before, walk

_MESSAGE = "Rockwise: an index of a gather, a scatter, an embedding or a loss is out of range"


def lower_index_checks(kernel: KernelFunction) -> None:
    """A check that does not assert speaks to the simulator alone."""
    # Printing the message takes a call, and ptxas serialises wgmma in any function that has one.
    can_print = kernel.arch.vendor == "nvidia" and not walk(kernel.op, "nvvm.wgmma.commit.group.sync.aligned")
    by_block: dict[ir.Block, list[ir.Operation]] = {}
    for op in walk(kernel.op, "rock.check_index"):
        by_block.setdefault(op.block, []).append(op)
    for checks in by_block.values():
        # The accesses are masked anyway. So one branch, at the last check, serves for all.
        if conditions := [_is_in_range(op) for op in checks if RockOp(op).asserts]:
            with before(checks[-1]):
                _assert(functools.reduce(operator.and_, conditions), can_print)
        for op in checks:
            op.erase()


def _is_in_range(op: ir.Operation) -> Number:
    with before(op):
        index = Number((check := RockOp(op)).index)
        length = Number(check.length).cast(index.type)
        position = select(index < 0, index + length, index)  # As the access has it, so that LLVM computes it once.
        is_inside = (position >= 0) & (position < length)
        is_inside = is_inside & (index >= 0) if check.non_negative else is_inside
        return is_inside if check.valid is None else is_inside | ~Number(check.valid)


def _assert(condition: Number, can_print: bool) -> None:
    if can_print:
        ir.Operation.create("cf.assert", operands=[condition.value], attributes={"msg": ir.StringAttr.get(_MESSAGE)})
    else:
        with when(~condition):
            ir.Operation.create("llvm.intr.trap")
