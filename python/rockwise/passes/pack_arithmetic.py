"""Arithmetic on 16-bit floats, two at a time."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant
from rockwise.ir.structure import before, defining_op, walk
from rockwise.ir.types import element_type, is_16_bit_float, is_in_pairs, with_element
from rockwise.passes.base import KernelPass, replace

_EXACT = ("arith.negf", "arith.select", "vector.broadcast", "vector.shuffle")
# f32 has more than twice their digits, so rounding such a result to it first changes nothing.
_ROUNDED = ("arith.addf", "arith.subf", "arith.mulf", "arith.maximumf", "arith.minimumf")
_BYTES = {"arith.uitofp": (0, 255), "arith.sitofp": (-128, 127)}
WHOLE_IN_BF16 = 256  # It holds every whole number up to this one.


@dataclass(frozen=True)
class PackArithmetic(KernelPass):
    """Computes on f16 and bf16 as they are, where widening them to f32 and rounding the result gives the same bits.

    That holds for a sum, a difference, a product, a maximum or a minimum that is rounded at once, and for comparisons
    and selects. It also holds for a byte plus a small whole number. One instruction then takes two elements, and
    none converts.
    """

    flag = "rock-pack-arithmetic"

    def run(self, kernel: KernelFunction) -> None:
        if not kernel.arch.has_paired_arithmetic:
            return
        narrow: dict[ir.Value, ir.Value] = {}  # For an f32 value, an equal one of 16 bits. Many stay unused.
        for op in walk(kernel.op, "arith.extf", "arith.truncf", "arith.cmpf", "arith.addf", "arith.subf", *_EXACT):
            source, result = op.operands[0], op.results[0]
            if op.name == "arith.extf":
                if is_16_bit_float(source.type) and _is_f32(result):
                    narrow[result] = source
            elif op.name in ("arith.addf", "arith.subf"):
                if source in narrow and _stays_whole(narrow[source], shift := whole_shift(op)):
                    with before(op):
                        narrow[result] = (Number(narrow[source]) + shift).value
            elif op.name in _EXACT:
                if _is_f32(result) and (twin := _narrow_copy(op, narrow)) is not None:
                    narrow[result] = twin
            elif is_in_pairs(result.type) and (twin := _narrow_result(op, narrow)) is not None:
                replace(op, Number(twin))


def whole_shift(op: ir.Operation) -> int | None:
    """What the op adds to its first operand, if that is a constant whole number."""
    sign = {"arith.addf": 1, "arith.subf": -1}.get(op.name)
    number = sign and Number(op.operands[1]).constant
    return int(sign * number) if sign and number is not None and float(number).is_integer() else None


def _stays_whole(value: ir.Value, shift: int | None) -> bool:
    """Whether it is a byte, and both 16-bit floats still hold it after the shift."""
    op = defining_op(value)
    if shift is None or op is None or op.name not in _BYTES or element_type(op.operands[0].type).width != 8:
        return False
    return is_in_pairs(value.type) and all(abs(end + shift) <= WHOLE_IN_BF16 for end in _BYTES[op.name])


def _is_f32(value: ir.Value) -> bool:
    return isinstance(element_type(value.type), ir.F32Type)


def _narrow_result(op: ir.Operation, narrow: dict[ir.Value, ir.Value]) -> ir.Value | None:
    """Of a comparison or a rounding."""
    if op.name == "arith.cmpf":
        return _narrow_copy(op, narrow)
    source = defining_op(op.operands[0])
    is_rounded = source is not None and source.name in _ROUNDED and "roundingmode" not in op.attributes
    twin = _narrow_copy(source, narrow) if source is not None and is_rounded else narrow.get(op.operands[0])
    return twin if twin is not None and twin.type == op.results[0].type else None


def _narrow_copy(op: ir.Operation, narrow: dict[ir.Value, ir.Value]) -> ir.Value | None:
    """The same op on the equals of its f32 operands, if those all have one type. Any type has a zero, as for ReLU."""
    wide = {position: operand for position, operand in enumerate(op.operands) if _is_f32(operand)}
    elements = {element_type(narrow[x].type) if x in narrow else None for x in wide.values() if Number(x).constant != 0}
    if len(elements) != 1 or (element := elements.pop()) is None:
        return None
    with before(op):
        equals = {position: _equal(operand, element, narrow) for position, operand in wide.items()}
        copy = op.clone().operation
    for position, equal in equals.items():
        copy.operands[position] = equal
    if _is_f32(result := copy.results[0]):
        result.set_type(with_element(result.type, element))
    return result


def _equal(value: ir.Value, element: ir.Type, narrow: dict[ir.Value, ir.Value]) -> ir.Value:
    zero = Number(value).constant  # It keeps its sign.
    return narrow[value] if zero is None else constant(zero, with_element(value.type, element)).value
