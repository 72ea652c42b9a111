"""Work on bytes, four at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import vector

from rockwise.base import dtypes
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, concatenate, constant
from rockwise.ir.structure import before, defining_op, is_used, walk
from rockwise.ir.types import dtype_of, element_type, integer_type, is_16_bit_float, scalar_type, vector_type
from rockwise.passes.base import KernelPass, replace
from rockwise.passes.pack_arithmetic import WHOLE_IN_BF16, whole_shift
from rockwise.passes.remove_dead_ops import remove_dead_ops

_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class PackBytes(KernelPass):
    """On NVIDIA, shifts unsigned bytes as whole words, and makes floats of bytes without a conversion.

    A conversion runs at an eighth of the rate of an addition, so it would bound a kernel that dequantises weights.
    Here one permutation writes the byte into the mantissa of 2^23, and a subtraction leaves its value. Where the
    mantissa of a 16-bit float has room, those two instructions take two bytes.
    """

    flag = "rock-pack-bytes"

    def run(self, kernel: KernelFunction) -> None:
        if kernel.arch.vendor != "nvidia":
            return
        remove_dead_ops(kernel.body)
        for op in walk(kernel.op, "arith.uitofp", "arith.sitofp"):
            if _is_in_words(op.operands[0]) and element_type(op.results[0].type).width <= 32:
                if kernel.arch.has_paired_arithmetic and _fits_a_mantissa(op):
                    _convert_in_pairs(op)
                else:
                    _convert_by_permutation(op)
        for op in walk(kernel.op, "arith.trunci"):
            if _is_in_words(op.results[0]):
                _shift_words(op)


def _is_in_words(value: ir.Value) -> bool:
    type_ = value.type
    return isinstance(type_, ir.VectorType) and type_.element_type == integer_type(8) and type_.shape[0] % 4 == 0


def _made_by(value: ir.Value, name: str) -> ir.Operation | None:
    return op if (op := defining_op(value)) is not None and op.name == name else None


def _is_uniform(value: ir.Value) -> bool:
    """Whether all its elements are equal."""
    if not isinstance(value.type, ir.VectorType) or value.type.shape == [1] or Number(value).constant is not None:
        return True
    op = defining_op(value)
    keeps_it = op is not None and op.name.startswith(("vector.broadcast", "arith.")) and len(op.operands) > 0
    return keeps_it and op is not None and all(map(_is_uniform, op.operands))


def _as_shift(value: ir.Value) -> tuple[Number, Number] | None:
    """The unsigned bytes and the amount, if it shifts some to the right. They are widened to 16 bits for that."""
    narrowing = _made_by(value, "arith.trunci")
    shift = narrowing and _made_by(narrowing.operands[0], "arith.shrsi")
    widening = shift and _made_by(shift.operands[0], "arith.extui")
    if shift is None or widening is None or element_type(shift.results[0].type) != integer_type(16):
        return None
    is_by_word = _is_in_words(widening.operands[0]) and _is_uniform(shift.operands[1])
    return (Number(widening.operands[0]), Number(shift.operands[1])) if is_by_word else None


def _shift_words(narrowing: ir.Operation) -> None:
    if shift := _as_shift(narrowing.results[0]):
        with before(narrowing):
            words, amount = shift[0].bitcast(integer_type(32)), shift[1].element(0).cast(integer_type(32))
            shifted = words.shift_right_unsigned(amount) & (0xFF >> amount) * _EACH_BYTE
            replace(narrowing, shifted.bitcast(integer_type(8)))


def _lacks_top_bit(value: ir.Value) -> bool:
    if shift := _as_shift(value):
        return (shift[1].constant or 0) > 0
    masking = _made_by(value, "arith.andi")
    return masking is not None and 0 < (Number(masking.operands[1]).constant or 0) < 128


def _fits_a_mantissa(conversion: ir.Operation) -> bool:
    """f16 has ten bits there, and bf16 seven. A result that is widened again is better made in f32."""
    result = conversion.results[0]
    if not is_16_bit_float(result.type) or any(map(_is_used_widened, result.uses)):
        return False
    return dtype_of(result.type) is dtypes.f16 or _lacks_top_bit(conversion.operands[0])


def _is_used_widened(use: ir.OpOperand) -> bool:
    return use.owner.operation.name == "arith.extf" and is_used(use.owner.operation.results[0])


def _in_mantissas(values: Number, dtype: dtypes.DType, orders: Sequence[list[int]]) -> Number:
    """Floats whose lowest bytes are these. Each order picks from a word of them, and from a float with steps of 1."""
    unit = constant(dtypes.UNIT_SPACING[dtype], vector_type(1, integer_type(32))).bitcast(integer_type(8))
    words = [values.slice(start, 4) for start in range(0, values.length, 4)]
    bits = [Number(vector.shuffle(word.value, unit.value, order)) for word in words for order in orders]
    return concatenate([x.bitcast(scalar_type(dtype)) for x in bits])


def _convert_in_pairs(op: ir.Operation) -> None:
    result, dtype = op.results[0], dtype_of(op.results[0].type)
    bias = 128 * (op.name == "arith.sitofp" and dtype is dtypes.f16)
    base = (1024 if dtype is dtypes.f16 else 128) + bias
    with before(op):
        floats = _in_mantissas(Number(op.operands[0]) ^ -bias, dtype, [[0, 5, 1, 5], [2, 5, 3, 5]])
        for user in [use.owner.operation for use in result.uses]:
            if (shift := whole_shift(user)) is not None and abs(shift) <= WHOLE_IN_BF16 // 2:
                replace(user, floats + (shift - base))
        replace(op, floats - base)


def _convert_by_permutation(op: ir.Operation) -> None:
    result, is_signed = op.results[0], op.name == "arith.sitofp"
    with before(op):
        biased = Number(op.operands[0]) ^ (-128 if is_signed else 0)
        floats = _in_mantissas(biased, dtypes.f32, [[byte, 5, 6, 7] for byte in range(4)])
        floats -= float(2**23 + 128 * is_signed)
        # A 16-bit float holds any byte, so widening it again gives these.
        users = [use.owner.operation for use in result.uses] if is_16_bit_float(result.type) else []
        for user in users:
            if user.name == "arith.extf" and user.results[0].type == floats.type:
                replace(user, floats)
        replace(op, floats.cast(element_type(result.type)))
