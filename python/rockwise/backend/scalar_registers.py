"""Spares AMD's scalar registers, of which a wave has about a hundred.

They hold each element of a vector of conditions, and each copy in a vector that repeats a scalar. So such vectors are
never made: their users work element by element.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects import rocdl

from rockwise.ir.number import Number, from_elements
from rockwise.ir.structure import before, defining_op, owner_of, walk
from rockwise.ir.types import element_type, integer_type, length_of

_LONG = 16  # Elements, from which a vector crowds the registers.
_SELECTS_AT_ONCE = 8
_ALL_BUT_VECTOR_ARITHMETIC = 0x3F4  # What may cross a scheduling barrier: scalar instructions, and accesses.


def spare_scalar_registers(function: ir.Operation) -> None:
    # From the last, so that a select still finds the ops of its condition.
    for op in reversed(walk(function, "arith.select", "arith.andi")):
        type_ = op.results[0].type
        if isinstance(type_, ir.VectorType) and type_.rank == 1 and length_of(type_) >= _LONG and _crowds(op):
            with before(op):
                op.results[0].replace_all_uses_with(_by_element(op).value)
            op.erase()


def _by_element(op: ir.Operation) -> Number:
    elements = []
    for position in range(length_of(op.results[0].type)):
        if op.name == "arith.select" and position and position % _SELECTS_AT_ONCE == 0:
            rocdl.sched_barrier(_ALL_BUT_VECTOR_ARITHMETIC)  # Otherwise LLVM makes all the comparisons first.
        elements.append(Number(_at(op, position)))
    return from_elements(elements)


def _crowds(op: ir.Operation) -> bool:
    if op.name == "arith.select":
        return _is_comparison(op.operands[0])
    return element_type(op.results[0].type) == integer_type(32) and any(map(_repeats_a_scalar, op.operands))


def _is_comparison(value: ir.Value) -> bool:
    """Of vectors, or a conjunction of such."""
    op = defining_op(value)
    is_condition = isinstance(value.type, ir.VectorType) and element_type(value.type) == integer_type(1)
    return is_condition and op is not None and op.name in ("arith.cmpi", "arith.cmpf", "arith.andi")


def _repeats_a_scalar(value: ir.Value) -> bool:
    op = defining_op(value)
    return op is not None and op.name == "vector.broadcast" and not isinstance(op.operands[0].type, ir.VectorType)


def _at(op: ir.Operation, position: int) -> ir.Value:
    """One element of an elementwise op's result."""
    operands, attributes = [_element(x, position) for x in op.operands], {x: op.attributes[x] for x in op.attributes}
    return ir.Operation.create(op.name, [element_type(op.results[0].type)], operands, attributes).result


def _element(vector: ir.Value, position: int) -> ir.Value:
    if _repeats_a_scalar(vector):
        return owner_of(vector).operands[0]
    return _at(owner_of(vector), position) if _is_comparison(vector) else Number(vector).element(position).value
