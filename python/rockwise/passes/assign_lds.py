"""Packs LDS buffers into the block's shared memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from mlir import ir

from rockwise.base.errors import CompileError
from rockwise.ir.attributes import set_attributes
from rockwise.ir.dialect import RockOp
from rockwise.ir.effects import own_accesses
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.structure import ancestors, diagnostic, walk
from rockwise.ir.types import LDS, bytes_of, space_of
from rockwise.ir.views import alignment_of
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import SWIZZLE_ALIGNMENT
from rockwise.passes.base import KernelPass


@dataclass(frozen=True)
class AssignLds(KernelPass):
    """Gives each LDS buffer an offset, so that buffers whose lifetimes are disjoint share space.

    The kernel records the total as `rock.shared_bytes`. Buffers that already have an offset keep it.
    """

    flag = "rock-assign-lds"

    def run(self, kernel: KernelFunction) -> None:
        buffers = _place(kernel)
        for buffer in buffers:
            set_attributes(buffer.alloc.operation, {"offset": buffer.offset})
        if (total := max((buffer.end for buffer in buffers), default=0)) > kernel.arch.shared_bytes:
            sizes = " + ".join(str(buffer.size) for buffer in buffers)
            message = (
                f"the kernel needs {total} bytes of LDS for buffers of {sizes}, but {kernel.arch} has "
                f"{kernel.arch.shared_bytes}; use smaller tiles or a shallower pipeline"
            )
            raise CompileError(diagnostic(max(buffers, key=lambda x: x.size).alloc.operation.location, message))
        if total:
            set_attributes(kernel.op, {"rock.shared_bytes": total})


def free_lds_bytes(kernel: KernelFunction) -> int:
    """What a new `synchronized` buffer may take, without costing the kernel its occupancy."""
    used = max((buffer.end for buffer in _place(kernel)), default=0)
    return max(kernel.arch.shared_bytes_at(kernel.occupancy) - _round_up(used, SWIZZLE_ALIGNMENT), 0)


@dataclass
class _Buffer:
    alloc: RockOp
    size: int
    offset: int
    first: int  # Its lifetime, as positions of ops.
    last: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def _place(kernel: KernelFunction) -> list[_Buffer]:
    """First fit, the most aligned first."""
    buffers = _lifetimes(kernel)
    placed = [buffer for buffer in buffers if buffer.offset >= 0]
    for buffer in sorted(buffers, key=lambda each: (-alignment_of(each.alloc.result), -each.size)):
        if buffer.offset < 0:
            buffer.offset = 0
            for other in sorted(placed, key=lambda each: each.offset):
                coexists = other.first <= buffer.last and buffer.first <= other.last
                if coexists and other.offset < buffer.end and buffer.offset < other.end:
                    buffer.offset = _round_up(other.end, alignment_of(buffer.alloc.result))
            placed.append(buffer)
    return buffers


def _lifetimes(kernel: KernelFunction) -> list[_Buffer]:
    """A buffer lives from its first access to its last, and all through any op that holds one but not its alloc."""
    ops = walk(kernel.op)
    position = {op: number for number, op in enumerate(ops)}
    end_of = functools.cache(lambda op: position[walk(op)[-1]])
    buffers: dict[ir.Value, _Buffer] = {}
    for number, op in enumerate(ops):
        if op.name == "rock.alloc" and space_of(op.results[0].type) == LDS:
            alloc = RockOp(op)
            lifetime = (0, len(ops)) if alloc.synchronized else (len(ops), number)
            buffers[alloc.result] = _Buffer(alloc, bytes_of(alloc.result.type), alloc.offset, *lifetime)
            continue
        for access in own_accesses(op):
            if (buffer := buffers.get(access.buffer)) is not None:
                outer = next(each for each in ancestors(op) if each.block == buffer.alloc.operation.block)
                buffer.first = min(buffer.first, position[outer])
                buffer.last = max(buffer.last, _finished_at(op, ops, number), end_of(outer))
    return list(buffers.values())


def _finished_at(op: ir.Operation, ops: list[ir.Operation], position: int) -> int:
    """An asynchronous matrix instruction reads its operands until a wait leaves none pending."""
    if op.name != "rock.threadwise_gemm_accel":
        return position
    waits = (x for x in range(position, len(ops)) if ops[x].name == "rock.async_wait")
    return next((x for x in waits if RockOp(ops[x]).kind == "gemm" and not RockOp(ops[x]).pending), position)


def _round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
