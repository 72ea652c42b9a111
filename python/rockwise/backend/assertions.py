"""Turns checks of indices into device-side assertions."""

from __future__ import annotations

from mlir import ir

from rockwise.ir.control import when
from rockwise.ir.dialect import Op
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.structure import before, walk

_MESSAGE = "Rockwise: an index of a gather, a scatter, an embedding or a loss is out of range"


def lower_index_checks(kernel: KernelFunction) -> None:
    """A check that does not assert speaks to the simulator alone."""
    # Printing the message takes a call, and ptxas serialises wgmma in any function that has one.
    can_print = kernel.arch.vendor == "nvidia" and not walk(kernel.op, "nvvm.wgmma.commit.group.sync.aligned")
    for op in walk(kernel.op, "rock.check_index"):
        if (check := Op(op)).asserts:
            with before(op):
                index = Number(check.index)
                length = Number(check.length).cast(index.type)
                _assert((index < length) & (index >= (0 if check.non_negative else -length)), can_print)
        op.erase()


def _assert(condition: Number, can_print: bool) -> None:
    if can_print:
        ir.Operation.create("cf.assert", operands=[condition.value], attributes={"msg": ir.StringAttr.get(_MESSAGE)})
    else:
        with when(~condition):
            ir.Operation.create("llvm.intr.trap")
