"""Keeps the work on a masked load of 16-bit floats out of its branch, where each load would be waited for in turn."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.number import Number, from_elements
from rockwise.ir.structure import after, body_of, children, defining_op, walk
from rockwise.ir.types import element_type, integer_type, is_16_bit_float, is_in_pairs


def hide_masked_loads(function: ir.Operation) -> None:
    """LLVM cannot move anything across the empty assembly, and ptxas does not see that."""
    for branch in walk(function, "scf.if"):
        for result, value in zip(branch.results, children(body_of(branch))[-1].operands, strict=True):
            if is_16_bit_float(result.type) and _is_loaded(value):
                _hide(result, branch)


def _is_loaded(value: ir.Value) -> bool:
    while (op := defining_op(value)) is not None and op.name == "vector.extract":
        value = op.operands[0]
    return op is not None and op.name == "vector.load"


def _hide(value: ir.Value, branch: ir.Operation) -> None:
    uses, is_paired = [(use.owner, use.operand_number) for use in value.uses], is_in_pairs(value.type)
    if isinstance(value.type, ir.VectorType) and not is_paired:
        return
    with after(branch):
        bits = Number(value).bitcast(integer_type(32 if is_paired else 16))
        words, constraint = bits.elements() if bits.is_vector else [bits], "=r,0" if is_paired else "=h,0"
        hidden = [Number(llvm.inline_asm(word.type, [word.value], "", constraint)) for word in words]
        replacement = (from_elements(hidden) if bits.is_vector else hidden[0]).bitcast(element_type(value.type))
    for op, number in uses:
        op.operands[number] = replacement.value
