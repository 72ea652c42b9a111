"""AMD's raw buffer accesses. A lane whose offset is out of the descriptor's range reads zeros, and writes nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ops.copies import begin_wave_copy
from rockwise.simulator.ops.table import effect, pure
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import Array, Pointer, from_bytes, to_bytes, unsigned


def _constant(op: ParsedOp, position: int) -> int:
    source = op.operands[position].producer
    if source is None or source.name not in ("arith.constant", "llvm.mlir.constant"):
        raise op.unsupported(f"its operand {position} must be a constant")
    return source.attribute("value")


@pure("rocdl.make.buffer.rsrc", lane_work=0)
def _descriptor(op: ParsedOp) -> Any:
    if _constant(op, 1):
        raise op.unsupported("it knows only raw buffers, whose stride is 0")
    return lambda base, stride, length, flags: base._replace(end=length)


def _located(strand: Strand, descriptor: Pointer, offset: Array, shift: Array, width: int) -> tuple[Pointer, Lanes]:
    """The scalar offset `shift` moves the address, but takes no part in the check of the range."""
    offset, length = unsigned(offset).astype(np.int64), descriptor.end
    is_partly_inside = (offset < length) & (offset + width > length)
    strand.check("out-of-bounds", is_partly_inside, "straddles the end of its buffer, at byte {}", offset)
    return descriptor.advanced(offset + unsigned(shift).astype(np.int64)), strand.lanes.where(offset < length)


def _read(strand: Strand, pointer: Pointer, width: int, lanes: Lanes) -> Array:
    if not lanes.mask.any():
        return np.zeros((1, 1, width), np.uint8)
    return pointer.memory.load(strand, pointer, width, min(width, 4), lanes)


@effect("rocdl.raw.ptr.buffer.load", work=40, lane_work=10)
def _load(op: ParsedOp) -> Any:
    width = op.type.bytes

    def load(strand: Strand, base: Pointer, offset: Array, shift: Array, policy: Array) -> Array:
        pointer, lanes = _located(strand, base, offset, shift, width)
        return from_bytes(_read(strand, pointer, width, lanes), op.type)

    return load


@effect("rocdl.raw.ptr.buffer.store", writes=1, work=70, lane_work=14)
def _store(op: ParsedOp) -> Any:
    width = op.operands[0].type.bytes

    def store(strand: Strand, value: Array, base: Pointer, offset: Array, shift: Array, policy: Array) -> None:
        pointer, lanes = _located(strand, base, offset, shift, width)
        if lanes.mask.any():
            pointer.memory.store(strand, pointer, to_bytes(value), min(width, 4), lanes)

    return store


@effect("rocdl.raw.ptr.buffer.load.lds", work=110, lane_work=80)
def _load_to_lds(op: ParsedOp) -> Any:
    width = _constant(op, 2)
    if _constant(op, 5):
        raise op.unsupported("it takes no immediate offset")

    def copy(
        strand: Strand, base: Pointer, target: Pointer, size: Array, offset: Array, shift: Array, *_: Array
    ) -> None:
        pointer, lanes = _located(strand, base, offset, shift, width)
        begin_wave_copy(strand, target, _read(strand, pointer, width, lanes))

    return copy
