"""Which buffers an op reads and writes."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from rockwise.ir.dialect import RockOp, definitions
from rockwise.ir.structure import users, walk
from rockwise.ir.views import VIEW_OPS, buffer_of

_PURE_PREFIXES = ("arith.", "math.", "affine.apply", "gpu.thread_id", "gpu.subgroup_id", "gpu.block_", "gpu.grid_dim")
_READERS = ("vector.load", "memref.load", "affine.load")


class Access(NamedTuple):
    buffer: ir.Value
    is_write: bool
    op: ir.Operation


def is_pure(op: ir.Operation) -> bool:
    definition = definitions().get(op.name)
    return definition.is_pure if definition else op.name.startswith(_PURE_PREFIXES)


def own_accesses(op: ir.Operation) -> list[Access]:
    """An upstream op that is no plain load is taken to write every memref that it is given."""
    if op.name not in definitions():
        memrefs = [operand for operand in op.operands if isinstance(operand.type, ir.MemRefType)]
        return [Access(buffer_of(memref), op.name not in _READERS, op) for memref in memrefs]
    view = RockOp(op)
    roles = [(name, False) for name in view.definition.reads] + [(name, True) for name in view.definition.writes]
    operands = [(getattr(view, name), is_write) for name, is_write in roles]
    return [Access(buffer_of(operand), is_write, op) for operand, is_write in operands if operand is not None]


def accesses(op: ir.Operation) -> list[Access]:
    """Those of the ops inside it too."""
    return [access for each in (walk(op) if len(op.regions) else [op]) for access in own_accesses(each)]


def accesses_to(buffer: ir.Value) -> list[Access]:
    """All those of a kernel to one buffer, directly or through views."""
    found = []
    for user in dict.fromkeys(users(buffer)):
        found += accesses_to(user.results[0]) if user.name in VIEW_OPS else own_accesses(user)
    return [access for access in dict.fromkeys(found) if access.buffer == buffer_of(buffer)]


def writers_of(buffer: ir.Value) -> list[ir.Operation]:
    return [access.op for access in accesses_to(buffer) if access.is_write]


def conflict(first: list[Access], second: list[Access]) -> bool:
    return any(a.buffer == b.buffer and (a.is_write or b.is_write) for a in first for b in second)
