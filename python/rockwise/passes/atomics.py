"""`rock.atomic`, as LLVM's own. Its back ends choose the instruction, or a loop that compares and swaps."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.attributes import set_attributes
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number
from rockwise.ir.types import LDS, integer_type, space_of
from rockwise.passes.pointers import address_in

_ON_INTEGERS = {"and": "_and", "or": "_or", "xor": "_xor", "exchange": "xchg"}
_ON_FLOATS = {"add": "fadd", "min": "fminimum", "max": "fmaximum"}
_SCOPES = {"amd": ("agent", "workgroup"), "nvidia": ("device", "block")}  # For global memory, and for LDS.
# Before gfx942 and gfx12, most native atomics may fail on fine-grained memory, so LLVM needs these promises. The last
# lets gfx908 and gfx90a flush subnormal f32, as NVIDIA's atomics do.
_NATIVE_ON_AMD = ("rocdl.no_fine_grained_memory", "rocdl.no_remote_memory", "rocdl.ignore_denormal_mode")


def lower_atomic(op: RockOp) -> Number:
    value, pointer = Number(op.value), address_in(op.dest, op.offset)
    scope = _SCOPES[KernelFunction.current().arch.vendor][space_of(op.dest.type) == LDS]
    ordering = llvm.AtomicOrdering.acq_rel if op.ordered else llvm.AtomicOrdering.monotonic

    def update(kind: str, operand: ir.Value) -> Number:
        old = llvm.atomicrmw(llvm.AtomicBinOp[kind], pointer, operand, ordering, syncscope=scope)
        if _is_coarse_grained(op.dest):
            set_attributes(old.owner, dict.fromkeys(_NATIVE_ON_AMD, True))
        return Number(old)

    if value.is_float and op.method in _ON_FLOATS:
        return update(_ON_FLOATS[op.method], op.value)
    bits = value.bitcast(word := integer_type(value.type.width)).value
    if op.method == "compare_and_swap":
        on_failure = llvm.AtomicOrdering.acquire if op.ordered else ordering
        pair = llvm.cmpxchg(
            pointer, Number(op.expected).bitcast(word).value, bits, ordering, on_failure, syncscope=scope
        )
        return Number(llvm.extractvalue(word, pair, [0])).bitcast(value.type)
    return update(_ON_INTEGERS.get(op.method, op.method), bits).bitcast(value.type)


def _is_coarse_grained(buffer: ir.Value) -> bool:
    kernel = KernelFunction.current()
    if kernel.arch.vendor != "amd" or buffer not in kernel.parameters:
        return False
    return kernel.meaning(kernel.parameters.index(buffer)).get("coarse_grained", False)
