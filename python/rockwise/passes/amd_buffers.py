"""AMD's accesses through buffer descriptors. One that is out of range reads zeros, or writes nothing."""

from __future__ import annotations

import functools
import operator

from mlir import ir
from mlir.dialects import rocdl

from rockwise.ir.dialect import RockOp
from rockwise.ir.facts import Agreement, agreement_on
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.number import Number, constant, select
from rockwise.ir.structure import ancestors, defining_op, ops_leading_to
from rockwise.ir.types import bytes_of, dtype_of, element_type, integer_type, vector_type
from rockwise.passes.pointers import address_in
from rockwise.targets.archs import BUFFER_BYTES

_STREAMING = 2  # The bit of the cache policy that is nt on CDNA 3, and slc elsewhere.


def lower_load(op: RockOp) -> Number:
    type_, operands = op.result.type, _place(op, op.source, op.offset)
    words = Number(rocdl.raw_ptr_buffer_load(_as_words(type_), *operands, _policy(op)))
    value = (words if words.is_vector else words.splat(1)).bitcast(element_type(type_))
    return value if isinstance(type_, ir.VectorType) else value.element(0)


def lower_store(op: RockOp) -> None:
    value, type_ = Number(op.value), _as_words(op.value.type)
    words = (value if value.is_vector else value.splat(1)).bitcast(element_type(type_))
    words = words if isinstance(type_, ir.VectorType) else words.element(0)
    rocdl.raw_ptr_buffer_store(words.value, *_place(op, op.dest, op.offset), _policy(op))


def copy_to_lds(op: RockOp, wave_offset: Number) -> None:
    """`wave_offset` is where the wave's first lane writes."""
    descriptor, offset, shift = _place(op, op.source, op.source_offset)
    size, dest = _word(op.width * dtype_of(op.source.type).bytes), address_in(op.dest, wave_offset.value)
    rocdl.raw_ptr_buffer_load_lds(descriptor, dest, size, offset, shift, _word(0), _word(0))


def _place(op: RockOp, buffer: ir.Value, offset: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    of_lane, of_wave = _split_mask(op)
    stride, flags = constant(0, integer_type(16)).value, _word(KernelFunction.current().arch.buffer_flags)
    length = select(of_wave, constant(BUFFER_BYTES, integer_type(64)), 0).value
    descriptor = rocdl.make_buffer_rsrc(ir.Type.parse("!llvm.ptr<8>"), address_in(buffer), stride, length, flags)
    own, shared = (Number(x).cast(integer_type(32)) * dtype_of(buffer.type).bytes for x in (offset, op.shift))
    # Where no lane is valid, the shift may be anything. It must not carry a masked offset around into the range.
    shared &= select(of_wave, Number(_word(BUFFER_BYTES - 1)), 0)
    return descriptor, select(of_lane, own, Number(_word(BUFFER_BYTES))).value, shared.value


def _split_mask(op: RockOp) -> tuple[Number, Number]:
    """The part that goes into each lane's offset, and the part that empties the descriptor.

    If a wave agrees on all that changes from one step of a loop to the next, the offsets can stay as they are.
    """
    loop, conditions = next((x for x in ancestors(op.operation) if x.name == "scf.for"), None), _conjuncts(op.valid)
    changing = [x for x in conditions if loop in ops_leading_to(x)] if loop else []
    if not changing or any(agreement_on(x) < Agreement.WAVE for x in changing):
        return Number(op.valid), _all_of([])
    return _all_of([x for x in conditions if x not in changing]), _all_of(changing)


def _all_of(conditions: list[ir.Value]) -> Number:
    return functools.reduce(operator.and_, map(Number, conditions), constant(1, integer_type(1)))


def _conjuncts(condition: ir.Value) -> list[ir.Value]:
    op = defining_op(condition)
    return [y for x in op.operands for y in _conjuncts(x)] if op and op.name == "arith.andi" else [condition]


def _as_words(type_: ir.Type) -> ir.Type:
    """As integers, since LLVM would split a vector of bytes and pack it again."""
    size = bytes_of(type_)
    return integer_type(8 * size) if size <= 4 else vector_type(size // 4, integer_type(32))


def _policy(op: RockOp) -> ir.Value:
    return _word(_STREAMING * (op.cache == "stream"))


def _word(value: int) -> ir.Value:
    return constant(value, integer_type(32)).value
