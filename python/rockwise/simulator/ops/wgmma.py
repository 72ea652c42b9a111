"""Hopper's warpgroup matrix instructions, which read shared memory and write registers until they are waited for."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rockwise.simulator import fragments
from rockwise.simulator.footprints import BASE_ADDRESS, CHUNK, Footprint
from rockwise.simulator.lanes import WARPGROUP, Lanes
from rockwise.simulator.ops.matrix import PTX_TYPES, accumulate, widen
from rockwise.simulator.ops.synchronisation import remembered_groups
from rockwise.simulator.ops.table import effect
from rockwise.simulator.source import ParsedOp
from rockwise.simulator.strand import Strand
from rockwise.simulator.tensor_maps import swizzle
from rockwise.simulator.values import Array, InFlight, spread, to_bytes, uniform

_K_BYTES = 32
_SWIZZLE_BYTES = (0, 128, 64, 32)


@dataclass
class TensorCores:
    """Those of one warpgroup."""

    agent: int
    is_fenced: bool = False  # Since the last wait, after which the threads may have touched the registers.
    last_issue: int = 0
    groups: list[int] = field(default_factory=list)  # The last issue of each group that is still running.


def _warpgroups(strand: Strand) -> list[tuple[TensorCores, Lanes]]:
    cohort, found = strand.cohort, []
    for number, lanes in strand.lanes.by_warpgroup:
        if lanes.count != WARPGROUP:
            problem = f"runs an op of the whole warpgroup with only {lanes.count} of its {WARPGROUP} threads"
            raise strand.fault("deadlock", lanes.threads[0], problem)
        if number not in cohort.tensor_cores:
            cohort.tensor_cores[number] = TensorCores(cohort.geometry.threads + number)
        found.append((cohort.tensor_cores[number], lanes))
    return found


def _chunk_offsets(descriptor: int, rows: int, element_bytes: int, is_k_major: bool, k_bytes: int) -> Array:
    """Where the 16-byte chunks of an operand lie before the swizzle: by (row, k), or else by (k, row)."""
    leading, stride = (descriptor >> 16 & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
    width = _SWIZZLE_BYTES[descriptor >> 62 & 3]
    if is_k_major:
        row, chunk = np.indices((rows, k_bytes // CHUNK))
        return row // 8 * stride + row % 8 * (width or CHUNK) + chunk * (CHUNK if width else leading)
    k, chunk = np.indices((k_bytes // element_bytes, rows * element_bytes // CHUNK))
    if not width:
        return chunk * stride + k // 8 * leading + k % 8 * CHUNK
    return chunk * CHUNK // width * leading + chunk * CHUNK % width + k // 8 * stride + k % 8 * width


@dataclass(frozen=True)
class Wgmma:
    n: int
    a_type: str
    b_type: str
    adds: bool  # Scale-d.
    negates: bool = False
    a_is_k_major: bool = True
    b_is_k_major: bool = True

    def __call__(self, strand: Strand, accumulator: Any, a: Array, b: Array) -> InFlight:
        """`a` is a descriptor, or four registers."""
        cohort, now = strand.cohort, strand.tick()
        is_chained = isinstance(accumulator, InFlight)
        addend = spread(accumulator.value if is_chained else accumulator, *cohort.thread_ids.shape)
        result = np.empty_like(addend) if strand.lanes.is_all else np.zeros(addend.shape, addend.dtype)
        for cores, lanes in _warpgroups(strand):
            if not cores.is_fenced and not (is_chained and a.ndim == 2):
                raise strand.fault("race", lanes.threads[0], "hands registers to a wgmma with no wgmma.fence before it")
            own = slice(lanes.threads[0], lanes.threads[0] + WARPGROUP)
            if a.ndim == 2:
                left = self._read(strand, cores, lanes, a, 64, self.a_type, self.a_is_k_major, now)
            else:
                held = to_bytes(spread(a, *cohort.thread_ids.shape)[:, own]).view(PTX_TYPES[self.a_type])
                left = fragments.wgmma_operand(held.itemsize * 8).gather(widen(held, as_tf32=True))[:, 0]
            right = self._read(strand, cores, lanes, b, self.n, self.b_type, self.b_is_k_major, now)
            product = fragments.wgmma_accumulator(self.n).scatter((-left if self.negates else left) @ right.mT)
            start = addend[:, own].reshape(product.shape) if self.adds else np.zeros((), addend.dtype)
            result[:, own] = accumulate(product, start).reshape(cohort.size, WARPGROUP, *addend.shape[2:])
            cores.last_issue = now
        return InFlight(result, uniform(now))

    def _read(
        self,
        strand: Strand,
        cores: TensorCores,
        lanes: Lanes,
        descriptors: Array,
        rows: int,
        type: str,
        is_k_major: bool,
        now: int,
    ) -> Array:
        ((_, descriptor), _), *others = remembered_groups(strand, descriptors, lanes=lanes)
        if others or descriptor >> 49 & 7:
            raise strand.op.unsupported("a warpgroup must agree on each descriptor, and its base offset must be 0")
        return read_operand(strand, lanes, cores.agent, descriptor, rows, type, is_k_major, now)


def read_operand(
    strand: Strand,
    lanes: Lanes,
    agent: int,
    descriptor: int,
    rows: int,
    type: str,
    is_k_major: bool,
    now: int,
    block: int | None = None,
    k_bytes: int = _K_BYTES,
) -> Array:
    """An operand in shared memory, as (clusters, rows, k). `lanes` are the threads that issue the instruction.

    It lies in their own `block` unless another is given.
    """
    shared, geometry, dtype, thread = strand.cohort.shared, strand.cohort.geometry, PTX_TYPES[type], lanes.threads[0]
    rank = int(geometry.block_of[thread]) if block is None else block

    def build() -> Footprint:
        chunks = ((descriptor & 0x3FFF) << 4) + _chunk_offsets(descriptor, rows, dtype.itemsize, is_k_major, k_bytes)
        chunks = swizzle(chunks, _SWIZZLE_BYTES[descriptor >> 62 & 3]).reshape(1, -1) - BASE_ADDRESS
        if chunks.min() < 0 or chunks.max() + CHUNK > shared.block_bytes:
            problem = (
                f"gives the descriptor {descriptor % 2**64:#x}, which spans bytes {chunks.min()} to "
                f"{chunks.max() + CHUNK} of shared memory, but the block has {shared.block_bytes}"
            )
            raise strand.fault("out-of-bounds", thread, problem)
        one_of_each_warp = lanes.where(geometry.lane_of == geometry.lane_of[thread])
        return Footprint(one_of_each_warp, chunks + rank * shared.block_stride, CHUNK)

    footprint = shared.remembered((lanes, descriptor, rows, dtype.itemsize, is_k_major, rank, k_bytes), build)
    shared.note_read(strand, footprint, agent, now, by_proxy=True)
    elements = widen(shared.get(footprint).view(dtype), as_tf32=True)
    return elements.reshape(len(elements), rows, -1) if is_k_major else elements.reshape(len(elements), -1, rows).mT


@effect("nvvm.wgmma.mma_async", converges="warpgroup", takes_in_flight=True, work=150, lane_work=8)
def _mma_async(op: ParsedOp) -> Any:
    a_type, b_type = op.keyword("typeA"), op.keyword("typeB")
    if {a_type, b_type} - PTX_TYPES.keys():
        raise op.unsupported(f"it does not know products of {a_type} and {b_type}")
    return Wgmma(
        int(re.findall(r"= (\d+)", op.attribute("shape"))[1]),
        a_type,
        b_type,
        adds=op.keyword("scaleD") == "one",
        negates=op.keyword("scaleA") != op.keyword("scaleB"),
        a_is_k_major=op.keyword("layoutA") == "row",
        b_is_k_major=op.keyword("layoutB") == "col",
    )


@effect("nvvm.wgmma.fence.aligned", converges="warpgroup", work=2)
def _fence(op: ParsedOp) -> Any:
    def fence(strand: Strand) -> None:
        for cores, _ in _warpgroups(strand):
            cores.is_fenced = True

    return fence


@effect("nvvm.wgmma.commit.group.sync.aligned", converges="warpgroup", work=2)
def _commit(op: ParsedOp) -> Any:
    def commit(strand: Strand) -> None:
        for cores, _ in _warpgroups(strand):
            cores.groups.append(cores.last_issue)

    return commit


@effect("nvvm.wgmma.wait.group.sync.aligned", converges="warpgroup")
def _wait(op: ParsedOp) -> Any:
    left = op.attribute("group")

    def wait(strand: Strand) -> None:
        ordering = strand.cohort.ordering
        for cores, lanes in _warpgroups(strand):
            cores.is_fenced = False
            if (finished := len(cores.groups) - left) > 0:
                ordering.observe(lanes, cores.agent, cores.groups[finished - 1])
                del cores.groups[:finished]
        ordering.sync_waves(strand.lanes, strand.tick())

    return wait


def settle(strand: Strand, accumulator: InFlight) -> Array:
    """The value of an accumulator, for threads that must have waited for it."""
    cohort, geometry = strand.cohort, strand.cohort.geometry
    finished = cohort.ordering.observed(np.arange(geometry.threads), geometry.threads + geometry.warpgroup_of)
    if (early := (accumulator.issued > finished) & strand.lanes.mask).any():
        writer = cohort.timeline.op_at(int(np.broadcast_to(accumulator.issued, early.shape)[early][0]))
        strand.check("race", early, f"uses registers that {writer} may still be writing: no wait for it comes first")
    return accumulator.value


def accumulator_types(function: ParsedOp) -> set[str]:
    """The types of the values that may be in flight."""
    ops = [op for op in function.walk() if op.results]
    accumulators = [op.type for op in ops if "wgmma" in op.name or op.name == "llvm.inline_asm"]
    shapes = {(type.dtype, math.prod(type.shape)) for type in accumulators}
    casts = [op.type for op in ops if op.name == "builtin.unrealized_conversion_cast"]
    return {type.text for type in accumulators + casts if (type.dtype, math.prod(type.shape)) in shapes}
