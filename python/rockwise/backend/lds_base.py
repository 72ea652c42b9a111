"""Takes the address of LDS once, where a kernel starts.

On an arch with clusters, that address holds the block's rank, so ptxas computes it wherever the PTX names it. If that
is in a branch of some lanes, ptxas gives up uniform registers for the kernel's loop counters and descriptors.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.structure import at_start, walk
from rockwise.ir.types import integer_type
from rockwise.layout.tiles import SWIZZLE_ALIGNMENT

LDS_SYMBOL = "__dynamic_shmem"


def take_lds_base_once(function: ir.Operation) -> None:
    """An empty instruction hides the address from LLVM, which would name it again in each block."""
    names = [op for op in walk(function, "llvm.mlir.addressof") if LDS_SYMBOL in str(op.attributes["global_name"])]
    if not names:
        return
    with at_start(function):
        named = names[0].clone().result
        base = llvm.inline_asm(named.type, [named], "", "=l,0", has_side_effects=True)
        true, alignment = (_constant(*each) for each in [(1, 1), (64, SWIZZLE_ALIGNMENT)])
        llvm.intr_assume(true, [base, alignment], [2], op_bundle_tags=ir.ArrayAttr.get([ir.StringAttr.get("align")]))
    for op in names:
        op.results[0].replace_all_uses_with(base)
        op.erase()


def _constant(bits: int, value: int) -> ir.Value:
    return llvm.mlir_constant(ir.IntegerAttr.get(integer_type(bits), value))
