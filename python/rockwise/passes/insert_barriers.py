"""Places barriers between ops from their LDS accesses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from rockwise.ir.dialect import RockOp, rock
from rockwise.ir.effects import Access, accesses
from rockwise.ir.facts import Agreement, convergence_at
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.rules.blockwise import CHANNEL_LOADS
from rockwise.ir.structure import after, before, blocks_of, children, is_used, walk
from rockwise.ir.tilings import instruction_of
from rockwise.ir.types import LDS, bytes_of, space_of
from rockwise.passes.base import KernelPass

_LOOPS = ("scf.for", "affine.for", "rock.pipelined_loop")
_GEMMS = ("rock.blockwise_gemm_accel", "rock.threadwise_gemm_accel", "rock.tmem_gemm")


@dataclass(frozen=True)
class InsertBarriers(KernelPass):
    """Puts a barrier between any two LDS accesses that may touch the same bytes, unless both are reads or commute.

    Buffers that share space count as one. An asynchronous access counts again at its wait. Writes that wgmma will
    read get a proxy fence. Code that only some threads run counts as one access, since it can hold no barrier.
    """

    flag = "rock-insert-barriers"

    def run(self, kernel: KernelFunction) -> None:
        placer = _Placer(kernel)
        if placer.spans:
            placer.place(kernel.body)


class _Touch(NamedTuple):
    buffer: ir.Value
    is_write: bool
    spares_readers: bool = False
    commutes_as: str = ""  # The method of an atomic whose order among others of that method makes no difference.


@dataclass
class _Summary:
    """Of a piece of code: the accesses that no barrier guards from its start, and those that none guards at its end."""

    exposed: set[_Touch] = field(default_factory=set)
    pending: set[_Touch] = field(default_factory=set)
    has_barrier: bool = False  # On every path through it.


class _Placer:
    def __init__(self, kernel: KernelFunction) -> None:
        allocs = [RockOp(op) for op in walk(kernel.op, "rock.alloc") if space_of(op.results[0].type) == LDS]
        self.spans = {x.result: (x.offset, x.offset + bytes_of(x.result.type)) for x in allocs if not x.synchronized}
        everything = [access for access in accesses(kernel.op) if access.buffer in self.spans] if self.spans else []
        self.copied = {_Touch(access.buffer, True) for access in everything if _is_async_copy(access)}
        gemms = [access for access in everything if access.op.name in _GEMMS]
        self.multiplied = {_Touch(x.buffer, False) for x in gemms if instruction_of(RockOp(x.op)).reads_lds}
        self.multiplied |= {_Touch(x.buffer, False) for x in everything if x.op.name == "rock.tmem_copy_scales"}

    def place(self, block: ir.Block, incoming: frozenset[_Touch] = frozenset()) -> _Summary:
        summary = _Summary(pending=set(incoming))
        for op in children(block):
            inner = self._summarize(op)
            if self._conflict(summary.pending, inner.exposed):
                with before(op):
                    rock.lds_barrier()
                summary.pending, summary.has_barrier = set(), True
            if not summary.has_barrier:
                summary.exposed |= inner.exposed
            summary.pending = inner.pending if inner.has_barrier else summary.pending | inner.pending
            summary.has_barrier |= inner.has_barrier
        return summary

    def _summarize(self, op: ir.Operation) -> _Summary:
        if op.name == "gpu.barrier" or (
            op.name == "rock.lds_barrier" and RockOp(op).scope != "wave" and not RockOp(op).relaxed
        ):
            return _Summary(has_barrier=True)
        blocks = blocks_of(op) if op.name in (*_LOOPS, "scf.if") and not self._is_one_atomic(op) else []
        if blocks and convergence_at(children(blocks[0])[0]) >= Agreement.BLOCK:
            parts = [self.place(block) for block in blocks]
            if op.name in _LOOPS and self._conflict(parts[0].pending, parts[0].exposed):
                self.place(blocks[0], frozenset(parts[0].pending))  # The next trip follows this one.
                parts = [self.place(blocks[0])]
            return _Summary({x for part in parts for x in part.exposed}, {x for part in parts for x in part.pending})
        summary = _Summary()
        for access in accesses(op):
            if access.buffer in self.spans:
                touch = _Touch(access.buffer, access.is_write, commutes_as=_commuting_method(access.op))
                summary.exposed.add(touch._replace(spares_readers="spare_slot" in access.op.attributes))
                if not _is_async_copy(access):
                    summary.pending.add(touch)
        if op.name == "rock.async_wait":
            summary.pending = set({"copy": self.copied, "gemm": self.multiplied}.get(RockOp(op).kind, ()))
        if any(touch.is_write and _Touch(touch.buffer, False) in self.multiplied for touch in summary.pending):
            _fence_after(op)
        return summary

    def _is_one_atomic(self, op: ir.Operation) -> bool:
        """Whether it is the loop over a tile's registers, whose updates have no order among themselves."""
        if op.name != "affine.for" or not walk(op, "rock.atomic"):
            return False
        return [access.op.name for access in accesses(op) if access.buffer in self.spans] == ["rock.atomic"]

    def _conflict(self, earlier: set[_Touch], later: set[_Touch]) -> bool:
        return any(self._must_order(first, second) for first in earlier for second in later)

    def _must_order(self, first: _Touch, second: _Touch) -> bool:
        if first.buffer == second.buffer:
            if first.commutes_as and first.commutes_as == second.commutes_as:
                return False
            return first.is_write or (second.is_write and not second.spares_readers)
        (start, end), (other_start, other_end) = self.spans[first.buffer], self.spans[second.buffer]
        overlap = min(start, other_start) >= 0 and start < other_end and other_start < end
        return overlap and (first.is_write or second.is_write)


def _commuting_method(op: ir.Operation) -> str:
    if op.name != "rock.atomic" or is_used(op.results[0]) or RockOp(op).method in ("exchange", "compare_and_swap"):
        return ""
    return RockOp(op).method


def _is_async_copy(access: Access) -> bool:
    is_load = access.op.name in CHANNEL_LOADS and RockOp(access.op).async_
    return access.is_write and (is_load or access.op.name in ("rock.threadwise_copy_async", "rock.async_copy"))


def _fence_after(op: ir.Operation) -> None:
    siblings = children(op.block)
    following = siblings[siblings.index(op) + 1]
    if following.name != "rock.async_fence" or RockOp(following).kind != "lds":
        with after(op):
            rock.async_fence()
