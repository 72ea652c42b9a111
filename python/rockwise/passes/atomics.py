"""`rock.atomic`, as LLVM's own. Its back ends choose the instruction, or a loop that compares and swaps."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir
from mlir.dialects import llvm

from rockwise.ir.attributes import set_attributes
from rockwise.ir.control import when
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, select
from rockwise.ir.structure import is_used
from rockwise.ir.types import LDS, integer_type, space_of
from rockwise.passes.pointers import address_in

_ON_INTEGERS = {"and": "_and", "or": "_or", "xor": "_xor", "exchange": "xchg"}
_ON_FLOATS = {"add": "fadd", "min": "fminimum", "max": "fmaximum"}
# Without a sign, floats are ordered as signed integers are. With one, they are ordered in reverse as unsigned ones.
_BY_SIGN = {"max": ("max", "umin"), "min": ("min", "umax")}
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

    if value.is_float and op.method in _BY_SIGN and value.type.width >= 32 and not is_used(op.result):
        _update_extreme(value, op.method, update)
        return value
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


def _update_extreme(value: Number, method: str, update: Callable[[str, ir.Value], Number]) -> None:
    """By the atomics of integers, which need no loop. They may replace an old NaN, which is then put back."""
    word, (if_positive, if_negative) = integer_type(value.type.width), _BY_SIGN[method]
    nan = constant((1 << word.width - 1) - 1 if method == "max" else -1, word)  # No other bits can replace these.
    bits = select(value != value, nan, value.bitcast(word))
    for kind, applies in ((if_positive, bits >= 0), (if_negative, bits < 0)):
        with when(applies):
            old = update(kind, bits.value).bitcast(value.type)
            with when(old != old):
                update(if_positive if method == "max" else if_negative, nan.value)


def _is_coarse_grained(buffer: ir.Value) -> bool:
    kernel = KernelFunction.current()
    if kernel.arch.vendor != "amd" or buffer not in kernel.parameters:
        return False
    return kernel.meaning(kernel.parameters.index(buffer)).get("coarse_grained", False)
