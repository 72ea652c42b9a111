"""What each op on tensor memory is in NVVM."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, nvvm

from rockwise.base import dtypes
from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.tilings import instruction_of
from rockwise.ir.types import element_type, integer_type, with_element
from rockwise.passes.base import Lowering
from rockwise.passes.pointers import address_in
from rockwise.targets.archs import PAIR
from rockwise.targets.matrix import MatrixInstruction

# The kind of instruction, and the type's code within that kind.
_OPERANDS = {
    dtypes.f16: (nvvm.Tcgen05MMAKind.F16, 0),
    dtypes.bf16: (nvvm.Tcgen05MMAKind.F16, 1),
    dtypes.f32: (nvvm.Tcgen05MMAKind.TF32, 2),
    dtypes.e4m3: (nvvm.Tcgen05MMAKind.F8F6F4, 0),
    dtypes.e5m2: (nvvm.Tcgen05MMAKind.F8F6F4, 1),
    dtypes.i8: (nvvm.Tcgen05MMAKind.I8, 1),
    dtypes.e2m1: (None, 1),  # It is multiplied only with scales.
}
# By the bits of the operands and the type of their scales.
_SCALED_KINDS = {
    (8, dtypes.e8m0): (nvvm.MMABlockScaleKind.MXF8F6F4, None),
    (4, dtypes.e8m0): (nvvm.MMABlockScaleKind.MXF4, None),
    (4, dtypes.e4m3): (nvvm.MMABlockScaleKind.MXF4NVF4, nvvm.Tcgen05MMABlockScale.BLOCK16),
}
_ACCUMULATOR_CODES = {dtypes.f32: 1, dtypes.i32: 2}


def instruction_descriptor(
    instruction: MatrixInstruction, a_mn_major: bool, b_mn_major: bool, scale_byte: int = 0, paired: bool = False
) -> int:
    by_first_bit = {
        4: scale_byte if instruction.scale_type else _ACCUMULATOR_CODES[instruction.c_type],
        7: _OPERANDS[instruction.a_type][1],
        10: _OPERANDS[instruction.b_type][1],
        15: a_mn_major,
        16: b_mn_major,
        17: instruction.n // 8,
        23: instruction.scale_type is dtypes.e8m0,
        24: instruction.m * (PAIR if paired else 1) // 16,
        29: scale_byte,
    }
    return sum(field << bit for bit, field in by_first_bit.items())


def _word(number: int) -> ir.Value:
    return constant(number, integer_type(32)).value


def _pointer(address: ir.Value) -> ir.Value:
    return llvm.inttoptr(ir.Type.parse("!llvm.ptr<6>"), Number(address).cast(integer_type(32)).value)


def cta_group(op: RockOp) -> nvvm.CTAGroupKind | None:
    return nvvm.CTAGroupKind.CTA_2 if op.paired else None


def whole_cluster() -> ir.Value:
    """The mask of a multicast."""
    return constant(2 ** KernelFunction.current().cluster - 1, integer_type(16)).value


def _alloc(op: RockOp) -> None:
    nvvm.tcgen05_alloc(address_in(op.dest), _word(op.columns), group=cta_group(op))
    nvvm.tcgen05_relinquish_alloc_permit(group=cta_group(op))


def _free(op: RockOp) -> None:
    nvvm.tcgen05_dealloc(_pointer(op.address), _word(op.columns), group=cta_group(op))


def _mma(op: RockOp) -> None:
    instruction = instruction_of(op)
    descriptor = instruction_descriptor(instruction, op.a_mn_major, op.b_mn_major, op.scale_byte, op.paired)
    operands = cta_group(op) or nvvm.CTAGroupKind.CTA_1, _pointer(op.address), op.a, op.b, _word(descriptor), op.adds
    if instruction.scale_type is None:
        nvvm.tcgen05_mma(_OPERANDS[instruction.a_type][0], *operands)
    else:
        kind, block = _SCALED_KINDS[instruction.a_type.bits, instruction.scale_type]
        nvvm.tcgen05_mma_block_scale(kind, *operands, *map(_pointer, op.scales), block_scale=block)


def _copy(op: RockOp) -> None:
    shape, multicast = nvvm.Tcgen05CpShape.SHAPE_32x128b, nvvm.Tcgen05CpMulticast.WARPX4
    nvvm.tcgen05_cp(shape, _pointer(op.address), op.source, multicast=multicast, group=cta_group(op))


def _commit(op: RockOp) -> None:
    mask = whole_cluster() if op.multicast else None
    nvvm.tcgen05_commit(address_in(op.barriers, op.index), multicast_mask=mask, group=cta_group(op))


def _load(op: RockOp) -> Number:
    words = with_element(op.result.type, integer_type(32))
    loaded = nvvm.tcgen05_ld(words, nvvm.Tcgen05LdStShape.SHAPE_16X256B, _pointer(op.address))
    return Number(loaded).bitcast(element_type(op.result.type))


def _wait(op: RockOp) -> None:
    nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)


def _fence(op: RockOp) -> None:
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind[f"{op.kind.upper()}_THREAD_SYNC"])


LOWERINGS: dict[str, Lowering] = {
    "tmem_alloc": _alloc,
    "tmem_free": _free,
    "tmem_mma": _mma,
    "tmem_copy": _copy,
    "tmem_commit": _commit,
    "tmem_load": _load,
    "tmem_wait": _wait,
    "tmem_fence": _fence,
}
