"""Widens a masked vector of f16 after its branch. LLVM would move that into it, and so wait for each load in turn."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.number import Number, from_elements
from rockwise.ir.structure import before, defining_op, walk
from rockwise.ir.types import element_type, integer_type, is_in_pairs


def widen_after_branches(function: ir.Operation) -> None:
    for op in walk(function, "arith.extf"):
        source, branch = op.operands[0], defining_op(op.operands[0])
        is_masked = branch is not None and branch.name == "scf.if" and bool(walk(branch, "vector.load"))
        if is_masked and is_in_pairs(source.type) and isinstance(element_type(source.type), ir.F16Type):
            with before(op):
                words = Number(source).bitcast(integer_type(32)).elements()
                hidden = [Number(llvm.inline_asm(word.type, [word.value], "", "=r,0")) for word in words]
                op.operands[0] = from_elements(hidden).bitcast(element_type(source.type)).value
