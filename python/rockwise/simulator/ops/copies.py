"""Asynchronous copies between global and shared memory: cp.async, direct-to-LDS loads and TMA.

The data moves when the copy is issued. The memory then counts as in use until the wait that covers the copy, so
that no program can tell without a race being reported.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rockwise.simulator.footprints import CHUNK, Footprint
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ops.memory import indexing, shared_memory_of
from rockwise.simulator.ops.synchronisation import by_mbarrier, predicated, remembered_groups
from rockwise.simulator.ops.table import effect
from rockwise.simulator.ordering import UNFINISHED
from rockwise.simulator.source import ParsedOp, parse_type
from rockwise.simulator.strand import Strand
from rockwise.simulator.tensor_maps import TensorMap, swizzle
from rockwise.simulator.values import ZERO, Array, Pointer

_BOX_ALIGNMENT = 128


def _begin_copy(strand: Strand, target: Pointer, data: Array, alignment: int) -> None:
    finish = shared_memory_of(strand, target).begin_store(strand, target, data, alignment, strand.lanes)
    strand.cohort.copies.begin(strand.op, strand.lanes.threads, finish)


@effect("nvvm.cp.async.shared.global", work=80, lane_work=80)
def _cp_async(op: ParsedOp) -> Any:
    size = op.attribute("size")

    def copy(strand: Strand, target: Pointer, source: Pointer, valid: Array | None = None) -> None:
        if valid is None or (valid == size).all():
            return _begin_copy(strand, target, source.memory.load(strand, source, size, size, strand.lanes), size)
        strand.check("out-of-bounds", (valid < 0) | (valid > size), f"reads {{}} bytes for a copy of {size}", valid)
        data = np.zeros((*strand.cohort.thread_ids.shape, size), np.uint8)
        for width in np.flatnonzero(np.bincount((valid * strand.lanes.mask).ravel())).tolist():
            if width:  # A lane that is left out loads zeros.
                data[..., :width] |= source.memory.load(strand, source, width, size, strand.lanes.where(valid == width))
        return _begin_copy(strand, target, data, size)

    return copy


@effect("nvvm.cp.async.commit.group", work=2)
def _commit_copies(op: ParsedOp) -> Any:
    return lambda strand: strand.cohort.copies.commit(strand.lanes)


@effect("nvvm.cp.async.wait.group", "amdgpu.memory_counter_wait", "rocdl.s.waitcnt", work=60)
def _wait_for_copies(op: ParsedOp) -> Any:
    left = op.attribute("n", op.attribute("load"))
    if (bits := op.attribute("bitfield")) is not None:
        left = bits & 15 | (bits >> 14 & 3) << 4
    return None if left is None else lambda strand: strand.cohort.copies.wait(strand.lanes, left)


@effect("amdgpu.gather_to_lds", work=100, lane_work=80)
def _gather_to_lds(op: ParsedOp) -> Any:
    source, source_indices, target, target_indices = op.segments()
    find_source, find_target = (indexing(op, op.operands[x.start].type) for x in (source, target))
    width = parse_type(op.attribute("transferType")).bytes

    def copy(strand: Strand, *operands: Any) -> None:
        origin = find_source(strand, operands[source.start], operands[source_indices])
        data = origin.memory.load(strand, origin, width, min(width, 4), strand.lanes)
        begin_wave_copy(strand, find_target(strand, operands[target.start], operands[target_indices]), data)

    return copy


def begin_wave_copy(strand: Strand, base: Pointer, data: Array) -> None:
    """AMD's load into LDS. The wave has one base, that of its first lane, and each lane has its own slot after it."""
    geometry, lanes, width = strand.cohort.geometry, strand.lanes, data.shape[2]
    slot = 4 if width <= 4 else 16
    if width < slot == 4:
        data = np.pad(data, ((0, 0), (0, 0), (0, slot - width)))
    first = lanes.row.reshape(-1, geometry.wave_size).argmax(axis=1)[geometry.wave_of]
    if base.offset.shape[1] > 1:
        base = base._replace(offset=base.offset[:, geometry.wave_of * geometry.wave_size + first])
    _begin_copy(strand, base.advanced(geometry.lane_of[None] * slot), data, slot)
    strand.cohort.copies.commit(lanes.widened)  # The counter counts instructions.


def _issuers(strand: Strand, predicate: Sequence[Array]) -> list[Lanes]:
    lanes, geometry = predicated(strand, predicate), strand.cohort.geometry
    return [one for _, one in remembered_groups(strand, geometry.in_block[None], lanes=lanes)]


def _corners(
    strand: Strand, thread: int, tensor: TensorMap, coordinates: Sequence[Array], offsets: Sequence[Array] = ()
) -> Array:
    """Where the box of each cluster starts, and then the offsets of the im2col mode."""
    if len(coordinates) != len(tensor.box):
        raise strand.fault("out-of-bounds", thread, f"gives {len(coordinates)} coordinates for {tensor}")
    if len(offsets) != len(tensor.traversals):
        raise strand.fault("out-of-bounds", thread, f"gives {len(offsets)} im2col offsets for {tensor}")
    corners = np.empty((len(coordinates) + len(offsets), strand.cohort.size), np.int64)
    for axis, coordinate in enumerate([*coordinates, *(x.astype(np.uint16) for x in offsets)]):
        corners[axis] = coordinate[:, thread % coordinate.shape[1]]
    if (corners[len(coordinates) :] >= tensor.offset_limit).any():
        raise strand.fault("out-of-bounds", thread, f"gives an offset of {tensor.offset_limit} or more for {tensor}")
    if (bad := corners[0] * tensor.element_bytes % CHUNK != 0).any():
        problem = f"starts a box at column {corners[0, bad][0]} of {tensor}, which is no multiple of {CHUNK} bytes"
        raise strand.fault_of("misaligned", strand.cohort.thread_ids[bad, thread][0], problem)
    return corners


def _box(strand: Strand, issuer: Lanes, tensor: TensorMap, pointer: Pointer, rank: int | None = None) -> Footprint:
    """The chunks of shared memory that hold a box, in the box's order. `rank` moves it to another block."""
    shared = shared_memory_of(strand, pointer)

    def build() -> Footprint:
        start = int(shared.locate(strand, pointer, tensor.bytes, _BOX_ALIGNMENT, issuer)[0])
        if rank is not None:
            start = rank * shared.block_stride + start % shared.block_stride
        chunks = swizzle(start + np.arange(0, tensor.bytes, CHUNK), tensor.swizzle_bytes)
        return Footprint(issuer, chunks[None], CHUNK)

    place = [issuer.pick(x).item() for x in pointer[1:] if x is not None]
    return shared.remembered((issuer, tensor, rank, *place), build)


def _check_mode(op: ParsedOp, *known: str) -> None:
    if op.keyword("mode", "tile") not in known:
        raise op.unsupported(f"it knows only the {' or '.join(known)} mode")


@effect("nvvm.cp.async.bulk.tensor.shared.cluster.global", work=200, lane_work=40)
def _tma_load(op: ParsedOp) -> Any:
    _check_mode(op, "tile", "im2col")
    _, _, coordinates, mbarrier, taps, multicast, _, predicate = op.segments()
    is_paired = op.keyword("group") == "cta_2"

    def load(strand: Strand, *operands: Any) -> None:
        cohort, (target, tensor) = strand.cohort, operands[:2]
        stride, blocks = cohort.shared.block_stride, cohort.geometry.blocks
        for issuer in _issuers(strand, operands[predicate]):
            thread = int(issuer.threads[0])
            data = np.zeros((cohort.size, tensor.rows, tensor.row_bytes), np.uint8)
            corners = _corners(strand, thread, tensor, operands[coordinates], operands[taps])
            for boxes, rows, columns, offsets in tensor.clip(corners):
                width = columns.stop - columns.start
                items = tensor.memory.read(strand, cohort.thread_ids[boxes, thread], offsets, width, 1)
                data[boxes, rows, columns] = items[:, None].view(np.uint8)
            [(address, mask, _)] = by_mbarrier(
                strand, issuer, operands[mbarrier.start], (*operands[multicast], ZERO)[0]
            )
            if operands[multicast] and not 0 < mask & 0xFFFF < 1 << blocks:
                raise strand.fault("out-of-bounds", thread, f"multicasts to {mask:#b} in a cluster of {blocks}")
            for rank in [rank for rank in range(blocks) if mask >> rank & 1] or [None]:  # type: ignore[list-item]
                box = _box(strand, issuer, tensor, target, rank)
                block, now = box.low // stride, strand.tick()
                counter = block  # The block whose mbarrier counts the bytes.
                if is_paired:
                    counter = block & ~1 | address // stride & 1
                elif rank is None and address // stride != block:
                    raise strand.fault("out-of-bounds", thread, "names an mbarrier of another block than the box's")
                barrier = cohort.barriers.find(strand, issuer, counter * stride + address % stride)
                cohort.shared.note_write(strand, box, barrier.engine, now, by_proxy=not cohort.launch.is_stored)
                cohort.shared.put(box, data.reshape(cohort.size, 1, -1))
                cohort.barriers.deliver(barrier, counter, tensor.bytes, now)

    return load


@effect("nvvm.cp.async.bulk.tensor.global.shared.cta", writes=0, work=200, lane_work=60)
def _tma_store(op: ParsedOp) -> Any:
    _check_mode(op, "tile")
    _, _, coordinates, _, predicate = op.segments()

    def store(strand: Strand, *operands: Any) -> None:
        cohort, (tensor, source) = strand.cohort, operands[:2]
        for issuer in _issuers(strand, operands[predicate]):
            thread, began = int(issuer.threads[0]), strand.tick() + UNFINISHED
            corners = _corners(strand, thread, tensor, operands[coordinates])
            if (bad := (corners < 0).any(axis=0)).any():
                problem = f"stores a box at the negative coordinates {corners[:, bad][:, 0].tolist()} of {tensor}"
                raise strand.fault_of("out-of-bounds", cohort.thread_ids[bad, thread][0], problem)
            box = _box(strand, issuer, tensor, source)
            cohort.shared.note_read(strand, box, thread, began, by_proxy=True)
            finish = functools.partial(cohort.shared.finish_read, box, began)
            cohort.bulk_reads.begin(op, issuer.threads, lambda done, finish=finish: finish())  # type: ignore[misc]
            data = cohort.shared.get(box).reshape(cohort.size, tensor.rows, tensor.row_bytes)
            for boxes, rows, columns, offsets in tensor.clip(corners):
                items = data[boxes, rows, columns].view(f"V{columns.stop - columns.start}")[:, 0]
                ids = cohort.thread_ids[boxes, thread]
                finish = tensor.memory.write(strand, ids, offsets, items, 1, unfinished=True)
                cohort.bulk_writes.begin(op, issuer.threads, lambda done, finish=finish: finish())  # type: ignore[misc]

    return store


@effect("nvvm.cp.async.bulk.commit.group", work=4)
def _commit_stores(op: ParsedOp) -> Any:
    def commit(strand: Strand) -> None:
        strand.cohort.bulk_reads.commit(strand.lanes)
        strand.cohort.bulk_writes.commit(strand.lanes)

    return commit


@effect("nvvm.cp.async.bulk.wait_group")
def _wait_for_stores(op: ParsedOp) -> Any:
    left, reads_only = op.attribute("group"), op.attribute("read")

    def wait(strand: Strand) -> None:
        strand.cohort.bulk_reads.wait(strand.lanes, left)
        if not reads_only:
            strand.cohort.bulk_writes.wait(strand.lanes, left)

    return wait
