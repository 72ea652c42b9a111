"""NVIDIA's matrix instructions, and the inline PTX for the forms that NVVM has no op for.

A vector operand of inline PTX stands for a list of registers. The backend spells the list out.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, nvvm

from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.ir.dialect import RockOp
from rockwise.ir.number import Number, build, from_elements
from rockwise.ir.tilings import instruction_of
from rockwise.ir.types import element_type, integer_type
from rockwise.targets.matrix import MatrixInstruction

_PTX_TYPES = {dtypes.f32: "tf32", dtypes.i8: "s8"}  # Of A and B, where PTX has another name than ours.


def attribute(text: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#nvvm.{text}")


def unpack(struct: Number, member: ir.Type, count: int) -> list[Number]:
    return [Number(llvm.extractvalue(member, struct.value, [position])) for position in range(count)]


def lower_mma(op: RockOp) -> Number:
    instruction, a, b, c = instruction_of(op), Number(op.a), Number(op.b), Number(op.c)
    if not instruction.reads_lds:
        return _mma_sync(instruction, a, b, c)
    accumulates = c.constant != 0  # Telling wgmma to ignore C spares zeroing it.
    if a.is_vector:
        return _wgmma_from_registers(instruction, a, b, c, accumulates, op.b_mn_major)
    struct = llvm.StructType.get_literal([element_type(c.type)] * c.length)
    attributes = (
        f"shape<m = {instruction.m}, n = {instruction.n}, k = {instruction.k}>",
        f"wgmma_type<{_ptx_type(instruction.a_type)}>",
        f"wgmma_type<{_ptx_type(instruction.b_type)}>",
        f"wgmma_type<{_sum_type(instruction)}>",
        f"wgmma_scale_out<{'one' if accumulates else 'zero'}>",
        "wgmma_scale_in<one>",
        "wgmma_scale_in<one>",
        f"mma_layout<{'col' if op.a_mn_major else 'row'}>",
        f"mma_layout<{'row' if op.b_mn_major else 'col'}>",
    )
    result = nvvm.wgmma_mma_async(struct, _cast(c, struct).value, a.value, b.value, *map(attribute, attributes))
    return _cast(Number(result), c.type)


def lower_pin(op: RockOp) -> Number:
    value = Number(op.value)
    if value.constant is not None:
        return value
    element = element_type(value.type)
    words = value if element.width == 32 else value.bitcast(integer_type(32))
    return _inline_ptx("", f"={_constraint(words)},0", words).bitcast(element)


def _wgmma_from_registers(
    instruction: MatrixInstruction, a: Number, b: Number, c: Number, accumulates: bool, is_mn_major: bool
) -> Number:
    types = f"{_sum_type(instruction)}.{_ptx_type(instruction.a_type)}.{_ptx_type(instruction.b_type)}"
    options = [int(accumulates)]
    options += [1, 1] if instruction.a_type.is_float else []  # The signs of A and B.
    options += [int(is_mn_major)] if instruction.a_type.bits == 16 else []
    text = f"wgmma.mma_async.sync.aligned.{_shape(instruction)}.{types} $0, $2, $3, {', '.join(map(str, options))};"
    return _inline_ptx(text, f"={_constraint(c)},0,r,l", c, a.bitcast(integer_type(32)), b)


def _mma_sync(instruction: MatrixInstruction, a: Number, b: Number, c: Number) -> Number:
    dtype, names = instruction.a_type, [_ptx_type(x) for x in (instruction.a_type, instruction.b_type)]
    if dtype.is_float and dtype.bits == 8:
        text = f"mma.sync.aligned.{_shape(instruction)}.row.col.f32.{'.'.join(names)}.f32 $0, $1, $2, $3;"
        return _inline_ptx(text, "=f,r,r,f", a.bitcast(integer_type(32)), b.bitcast(integer_type(32)), c, result=c.type)
    if dtype is dtypes.f64 and instruction.m == 16:  # MLIR's op lacks these shapes.
        text = f"mma.sync.aligned.{_shape(instruction)}.row.col.f64.f64.f64.f64 $0, $1, $2, $3;"
        return _inline_ptx(text, "=d,d,d,d", a, b, c, result=c.type)

    def registers(fragment: Number) -> list[ir.Value]:
        if dtype is dtypes.f16:
            return [fragment.slice(start, 2).value for start in range(0, fragment.length, 2)]
        return [x.value for x in (fragment if dtype is dtypes.f64 else fragment.bitcast(integer_type(32))).elements()]

    member = element_type(c.type)
    mma = nvvm.MmaOp(
        llvm.StructType.get_literal([member] * c.length),
        attribute(f"shape<m = {instruction.m}, n = {instruction.n}, k = {instruction.k}>"),
        attribute("mma_layout<row>"),
        attribute("mma_layout<col>"),
        registers(a),
        registers(b),
        [x.value for x in c.elements()],
        intOverflowBehavior=None if dtype.is_float else attribute("mma_int_overflow<wrapped>"),
        multiplicandAPtxType=attribute(f"mma_type<{names[0]}>"),
        multiplicandBPtxType=attribute(f"mma_type<{names[1]}>"),
    )
    return from_elements(unpack(Number(mma.result), member, c.length))


def _inline_ptx(text: str, constraints: str, *operands: Number, result: ir.Type | None = None) -> Number:
    values = [operand.value for operand in operands]
    return Number(llvm.inline_asm(result or operands[0].type, values, text, constraints, has_side_effects=True))


def _cast(value: Number, type_: ir.Type) -> Number:
    return build("builtin.unrealized_conversion_cast", type_, value)


def _constraint(registers: Number) -> str:
    return "f" if registers.is_float else "r"


def _shape(instruction: MatrixInstruction) -> str:
    return f"m{instruction.m}n{instruction.n}k{instruction.k}"


def _ptx_type(dtype: DType) -> str:
    return _PTX_TYPES.get(dtype, dtype.name)


def _sum_type(instruction: MatrixInstruction) -> str:
    return "f32" if instruction.c_type.is_float else "s32"
