"""`rock.atomic`, as LLVM's own. Its back ends choose the instruction, or a loop that compares and swaps."""

from __future__ import annotations

from mlir.dialects import llvm

from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.types import LDS, integer_type, space_of
from rockwise.passes.pointers import address_in

_ON_INTEGERS = {"and": "_and", "or": "_or", "xor": "_xor", "exchange": "xchg"}
_ON_FLOATS = {"add": "fadd", "min": "fminimum", "max": "fmaximum"}
_SCOPES = {"amd": ("agent", "workgroup"), "nvidia": ("device", "block")}  # For global memory, and for LDS.


def lower_atomic(op: RockOp) -> Number:
    value, pointer = Number(op.value), address_in(op.dest, op.offset)
    scope = _SCOPES[KernelFunction.current().arch.vendor][space_of(op.dest.type) == LDS]
    ordering = llvm.AtomicOrdering.acq_rel if op.ordered else llvm.AtomicOrdering.monotonic
    if value.is_float and op.method in _ON_FLOATS:
        return Number(
            llvm.atomicrmw(llvm.AtomicBinOp[_ON_FLOATS[op.method]], pointer, op.value, ordering, syncscope=scope)
        )
    bits = value.bitcast(word := integer_type(value.type.width)).value
    if op.method == "compare_and_swap":
        on_failure = llvm.AtomicOrdering.acquire if op.ordered else ordering
        pair = llvm.cmpxchg(
            pointer, Number(op.expected).bitcast(word).value, bits, ordering, on_failure, syncscope=scope
        )
        old = llvm.extractvalue(word, pair, [0])
    else:
        old = llvm.atomicrmw(
            llvm.AtomicBinOp[_ON_INTEGERS.get(op.method, op.method)], pointer, bits, ordering, syncscope=scope
        )
    return Number(old).bitcast(value.type)
