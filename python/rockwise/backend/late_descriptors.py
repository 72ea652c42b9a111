"""Finishes each wgmma descriptor just ahead of its instruction, by adding a constant to a sum that they share.

LLVM would compute all the descriptors of a loop before it, or each from its own parts. There are too few uniform
registers for those, so ptxas would keep them in the threads' registers, or spill them.
"""

from __future__ import annotations

import functools
import operator

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.attributes import get_attribute
from rockwise.ir.number import Number
from rockwise.ir.structure import before, defining_op, walk
from rockwise.ir.types import integer_type

_WORD_MASK = (1 << 32) - 1


def finish_descriptors_late(function: ir.Operation) -> None:
    for op in walk(function, "nvvm.wgmma.mma_async", "llvm.inline_asm"):
        if op.name != "llvm.inline_asm" or get_attribute(op, "asm_string").startswith("wgmma"):
            for position, operand in enumerate(op.operands):
                if halves := _halves(operand):
                    with before(op):
                        op.operands[position] = _joined(*halves)


def _halves(descriptor: ir.Value) -> tuple[ir.Value, int] | None:
    """The low word, which holds the address, and the constant high one."""
    joining = defining_op(descriptor)
    if joining is None or joining.name != "arith.ori" or descriptor.type != integer_type(64):
        return None
    widening, high = defining_op(joining.operands[0]), Number(joining.operands[1]).constant
    if widening is None or widening.name != "arith.extui" or not isinstance(high, int) or high & _WORD_MASK:
        return None
    return widening.operands[0], high >> 32 & _WORD_MASK


def _joined(low: ir.Value, high: int) -> ir.Value:
    terms = _terms(low)
    offset = sum(int(x.constant) for x in terms if x.constant is not None) & _WORD_MASK
    shared = functools.reduce(operator.add, [x.cast(integer_type(32)) for x in terms if x.constant is None])
    text = f"{{ .reg .b32 low; add.u32 low, $1, {offset}; mov.b64 $0, {{low, {high}}}; }}"
    return llvm.inline_asm(integer_type(64), [shared.value], text, "=l,r", has_side_effects=True)


def _terms(value: ir.Value) -> list[Number]:
    """Their sum has the value's low 32 bits."""
    op = defining_op(value)
    if op is not None and op.name in ("arith.addi", "arith.index_cast"):
        return [term for operand in op.operands for term in _terms(operand)]
    return [Number(value)]
