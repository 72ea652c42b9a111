"""Spells out, register by register, what the target stage writes on whole vectors."""

from __future__ import annotations

import re

from mlir import ir
from mlir.dialects import arith, llvm, vector

from rockwise.ir.attributes import get_attribute
from rockwise.ir.number import Number, from_elements
from rockwise.ir.structure import before, walk
from rockwise.ir.types import element_type, length_of


def scalarize(function: ir.Operation) -> None:
    rewrites = _REWRITES | ({"arith.select": _select} if "rock.scalar_selects" in function.attributes else {})
    for op in walk(function, *rewrites):
        with before(op):
            result = rewrites[op.name](op)
        if result is not None:
            op.results[0].replace_all_uses_with(result.value)
            op.erase()


def _registers(value: ir.Value) -> list[ir.Value]:
    return list(vector.ToElementsOp(value).results) if isinstance(value.type, ir.VectorType) else [value]


def _from_struct(struct: ir.Value, type_: ir.Type) -> Number:
    members = [llvm.extractvalue(element_type(type_), struct, [position]) for position in range(length_of(type_))]
    return from_elements([Number(member) for member in members])


def _cast(op: ir.Operation) -> Number | None:
    """Between a vector and the struct that wgmma wants."""
    if len(op.operands) != 1 or len(op.results) != 1:
        return None
    source, result = op.operands[0], op.results[0].type
    if isinstance(result, ir.VectorType) and isinstance(source.type, llvm.StructType):
        return _from_struct(source, result)
    if not (isinstance(source.type, ir.VectorType) and isinstance(result, llvm.StructType)):
        return None
    struct = llvm.mlir_poison(result)
    for position, register in enumerate(_registers(source)):
        struct = llvm.insertvalue(struct, register, [position])
    return Number(struct)


def _inline_asm(op: ir.Operation) -> Number | None:
    """The result and each vector operand become a list of registers. An operand "0" is tied to the result."""
    if len(op.results) != 1 or not isinstance(result := op.results[0].type, ir.VectorType):
        return None
    output, *inputs = get_attribute(op, "constraints").split(",")
    count, groups = length_of(result), [_registers(operand) for operand in op.operands]
    constraints, lists = [output] * count, [_register_list(0, count)]
    for operand, group, constraint in zip(op.operands, groups, inputs, strict=True):
        is_vector = isinstance(operand.type, ir.VectorType)
        lists.append(_register_list(len(constraints), len(group)) if is_vector else f"${len(constraints)}")
        constraints += map(str, range(count)) if constraint == "0" else [constraint] * len(group)
    text = re.sub(r"\$(\d+)", lambda reference: lists[int(reference[1])], get_attribute(op, "asm_string"))
    struct = llvm.StructType.get_literal([element_type(result)] * count) if count > 1 else element_type(result)
    registers = [register for group in groups for register in group]
    outputs = llvm.inline_asm(struct, registers, text, ",".join(constraints), has_side_effects=True)
    return _from_struct(outputs, result) if count > 1 else Number(outputs).splat(1)


def _register_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def _intrinsic(op: ir.Operation) -> Number | None:
    """An elementwise intrinsic under its scalar name."""
    name = get_attribute(op, "intrin")
    is_scalar = name.endswith((".f", ".f32", ".f64", ".d"))
    if not (is_scalar and len(op.results) == 1 and isinstance(result := op.results[0].type, ir.VectorType)):
        return None
    if any(not isinstance(operand.type, ir.VectorType) for operand in op.operands):
        return None
    calls = zip(*map(_registers, op.operands), strict=True)
    return from_elements([Number(llvm.call_intrinsic(element_type(result), name, list(x), [], [])) for x in calls])


def _select(op: ir.Operation) -> Number | None:
    """LLVM's VectorCombine aborts on a shuffle that takes one element from two selects of vectors."""
    if not isinstance(op.operands[0].type, ir.VectorType):
        return None
    return from_elements([Number(arith.select(*x)) for x in zip(*map(_registers, op.operands), strict=True)])


def _slice(op: ir.Operation) -> Number | None:
    """The conversion to NVVM or ROCDL lacks the patterns for slices."""
    if op.operands[0].type.rank != 1:
        return None
    (start,), (length,) = get_attribute(op, "offsets"), get_attribute(op, "sizes")
    return Number(vector.shuffle(op.operands[0], op.operands[0], list(range(start, start + length))))


def _broadcast(op: ir.Operation) -> Number | None:
    source, result = op.operands[0], op.results[0].type
    if isinstance(source.type, ir.VectorType) and source.type.rank == result.rank == 1:
        return Number(vector.shuffle(source, source, [i % length_of(source.type) for i in range(length_of(result))]))
    return None


_REWRITES = {
    "builtin.unrealized_conversion_cast": _cast,
    "llvm.inline_asm": _inline_asm,
    "llvm.call_intrinsic": _intrinsic,
    "vector.extract_strided_slice": _slice,
    "vector.broadcast": _broadcast,
}
