"""The shared memory of a cohort. Each cluster has its own data, but one shadow serves them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rockwise.simulator.atomics import Combine, update_in_order
from rockwise.simulator.banks import count_conflicts
from rockwise.simulator.barriers import Barriers
from rockwise.simulator.clusters import ActiveThreads, ClusterSet
from rockwise.simulator.footprints import BASE_ADDRESS, CHUNK, Footprint
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ordering import UNFINISHED
from rockwise.simulator.values import Array, Pointer, spread

_MAX_FOOTPRINTS = 8192
_NO_FENCE = "no proxy fence lies between them"


class SharedMemory:
    def __init__(self, cohort: ClusterSet, barriers: Barriers) -> None:
        self._cohort, self._ordering, self._barriers = cohort, cohort.ordering, barriers
        self.block_bytes, self.block_stride = cohort.launch.shared_bytes, cohort.launch.shared_stride
        self.bank_conflicts = 0
        size = self.block_stride * cohort.geometry.blocks
        data = np.zeros((cohort.size, size), np.uint8)
        self._units = {unit: data.view(f"V{unit}") for unit in (1, 2, 4, 8, 16)}
        self._grain = CHUNK  # Bytes per cell of the shadow: as coarse as the accesses so far allow.
        self._writer = np.full(size // CHUNK, self._ordering.nobody)
        self._written_at = np.full(size // CHUNK, UNFINISHED, np.int32)
        self._reads: dict[Footprint, tuple[Any, int]] = {}  # The agents and time of the latest of each.
        # The same for plain loads alone. No barrier retires these, since a TMA load must also follow a proxy fence.
        self._plain_reads: dict[Footprint, tuple[Any, int]] = {}

    def address_of(self, pointer: Pointer) -> Array:
        return pointer.offset + BASE_ADDRESS

    def load(self, strand: ActiveThreads, pointer: Pointer, width: int, alignment: int, lanes: Lanes) -> Array:
        footprint = self._lane_footprint(strand, pointer, width, alignment, lanes, is_write=False)
        self.note_read(strand, footprint, footprint.threads, strand.tick())
        return self._units[footprint.unit].take(footprint.units_by_thread, axis=1).view(np.uint8)

    def store(self, strand: ActiveThreads, pointer: Pointer, data: Array, alignment: int, lanes: Lanes) -> None:
        self._store(strand, pointer, data, alignment, lanes, strand.tick())

    def begin_store(
        self, strand: ActiveThreads, pointer: Pointer, data: Array, alignment: int, lanes: Lanes
    ) -> Callable[[Array], None]:
        """A store that lasts until the function returned is called, with a mask over `lanes.threads`."""
        op, footprint = strand.op, self._store(strand, pointer, data, alignment, lanes, strand.tick() + UNFINISHED)

        def finish(done: Array) -> None:
            self._written_at[footprint.cells(self._grain)[done]] = self._cohort.timeline.tick(op)

        return finish

    def _store(
        self, strand: ActiveThreads, pointer: Pointer, data: Array, alignment: int, lanes: Lanes, at: int
    ) -> Footprint:
        footprint = self._lane_footprint(strand, pointer, data.shape[2], alignment, lanes, is_write=True)
        self.note_write(strand, footprint, footprint.threads, at)
        if not lanes.is_all and data.shape[1] > 1:
            data = data.take(lanes.threads, axis=1)
        self.put(footprint, data)
        if footprint.overlaps_itself and (lost := (self.get(footprint) != data).any(axis=(0, 2))).any():
            row = lost.argmax()
            rivals: Any = np.isin(footprint.units, footprint.units[row]).any(axis=1)
            rivals[row] = False
            rival = self._cohort.name_agent(lanes.threads[rivals][-1])
            place = self._place(footprint.units[row, 0] * footprint.unit)
            raise strand.fault("race", lanes.threads[row], f"writes {place} while {rival} writes another value there")
        return footprint

    def update(
        self, strand: ActiveThreads, pointer: Pointer, operand: Array, combine: Combine, expected: Array | None = None
    ) -> Array:
        cohort, lanes, width = self._cohort, strand.lanes, operand.itemsize
        footprint = self._lane_footprint(strand, pointer, width, width, lanes, is_write=True)
        self._check_writers(strand, footprint, "updates", is_atomic=True)
        self.note_write(strand, footprint, footprint.threads, strand.tick(), is_atomic=True)
        memory = self._units[width].view(operand.dtype)
        index = np.arange(cohort.size)[:, None] * memory.shape[1] + footprint.units[:, 0]
        result = spread(operand, cohort.size, cohort.geometry.threads).copy()
        wanted = None if expected is None else spread(expected, *result.shape)[:, lanes.threads].ravel()
        found = update_in_order(memory.reshape(-1), index.ravel(), result[:, lanes.threads].ravel(), combine, wanted)
        result[:, lanes.threads] = found.reshape(index.shape)
        return result

    def get(self, footprint: Footprint) -> Array:
        return self._units[footprint.unit].take(footprint.units, axis=1).view(np.uint8)

    def put(self, footprint: Footprint, data: Array) -> None:
        units = self._units[footprint.unit]
        units[:, footprint.units] = data.view(units.dtype)

    def remembered(self, key: tuple[Any, ...], build: Callable[[], Footprint]) -> Footprint:
        known = self._cohort.launch.footprints
        if (footprint := known.get(key)) is None:
            if len(known) > _MAX_FOOTPRINTS:
                known.clear()
            footprint = known[key] = build()
        return footprint

    def locate(self, strand: ActiveThreads, pointer: Pointer, width: int, alignment: int, lanes: Lanes) -> Array:
        """The checked address of each thread's access, counted from the start of the cluster's memory."""
        geometry = self._cohort.geometry
        offset, begin, end = (lanes.pick(x) for x in (pointer.offset, pointer.begin, pointer.end))
        block = geometry.block_of[lanes.threads] if pointer.block is None else lanes.pick(pointer.block)
        if (bad := (block < 0) | (block >= geometry.blocks)).any():
            problem = f"reaches for block {block[bad][0]} of a cluster of {geometry.blocks}"
            raise strand.fault("out-of-bounds", lanes.threads[bad][0], problem)
        if (bad := (offset < np.maximum(begin, 0)) | (offset + width > np.minimum(end, self.block_bytes))).any():
            problem = (
                f"accesses {width} bytes at byte {offset[bad][0]} of shared memory, but the buffer spans bytes "
                f"{begin[bad][0]} to {end[bad][0]}, and the block has {self.block_bytes}"
            )
            raise strand.fault("out-of-bounds", lanes.threads[bad][0], problem)
        if (bad := offset % alignment != 0).any():
            problem = f"accesses byte {offset[bad][0]} of shared memory, which is no multiple of {alignment}"
            raise strand.fault("misaligned", lanes.threads[bad][0], problem)
        return block * self.block_stride + offset

    def _lane_footprint(
        self, strand: ActiveThreads, pointer: Pointer, width: int, alignment: int, lanes: Lanes, is_write: bool
    ) -> Footprint:
        cohort = self._cohort

        def build() -> Footprint:
            starts = self.locate(strand, pointer, width, alignment, lanes)
            sizes = width | alignment | CHUNK
            unit = sizes & -sizes
            addresses = starts[:, None] + np.arange(0, width, unit)
            footprint = Footprint(lanes, addresses, unit)
            footprint.conflicts = count_conflicts(cohort.launch.arch, lanes.threads, addresses, unit, is_write)
            footprint.overlaps_itself = is_write and len(np.unique(addresses)) < addresses.size
            footprint.visits_peers = pointer.block is not None
            footprint.units_by_thread = np.zeros((cohort.geometry.threads, addresses.shape[1]), np.intp)
            footprint.units_by_thread[lanes.threads] = footprint.units
            return footprint

        place = [lanes.common(x).tobytes() for x in pointer[1:] if x is not None]
        footprint = self.remembered((lanes, width, alignment, is_write, *place), build)
        self.bank_conflicts += footprint.conflicts * cohort.size
        if footprint.visits_peers:
            blocks = footprint.units[:, 0] * footprint.unit // self.block_stride
            for block in np.unique(blocks).tolist():
                self._barriers.visit(block, lanes.threads[blocks == block], strand.tick() + 1)
        return footprint

    def note_read(
        self, strand: ActiveThreads, footprint: Footprint, agents: Any, time: int, by_proxy: bool = False
    ) -> None:
        self._check_writers(strand, footprint, "reads", by_proxy)
        self._reads[footprint] = agents, time
        if not by_proxy:
            self._plain_reads[footprint] = agents, time

    def finish_read(self, footprint: Footprint, began: int) -> None:
        agents, time = self._reads.get(footprint, (None, 0))
        if time == began:
            timeline = self._cohort.timeline
            self._reads[footprint] = agents, timeline.tick(timeline.op_at(began))

    def note_write(
        self,
        strand: ActiveThreads,
        footprint: Footprint,
        agents: Any,
        time: int,
        is_atomic: bool = False,
        by_proxy: bool = False,
    ) -> None:
        cells = self._check_writers(strand, footprint, "writes", by_proxy, is_atomic)
        self._barriers.check_untouched(strand, footprint)
        self._check_readers(strand, footprint, cells)
        if by_proxy:
            self._check_readers(strand, footprint, cells, fenced=True)
        self._writer[cells], self._written_at[cells] = agents, time

    def _check_readers(self, strand: ActiveThreads, write: Footprint, cells: Array, fenced: bool = False) -> None:
        reads = self._plain_reads if fenced else self._reads
        nearby = [(read, *by) for read, by in reads.items() if write.low < read.high and read.low < write.high]
        if not nearby:
            return
        known = self._ordering.known_to_all(write.lanes, fenced)
        if not (open_reads := [(read, by, time) for read, by, time in nearby if np.count_nonzero(known[by] < time)]):
            return
        owner = np.full(len(self._writer), -1, np.int16)
        owner[cells] = write.threads
        for read, readers, time in open_reads:
            writers = owner.take(read.cells(self._grain))
            if writers.max() < 0:
                continue
            if (bad := (writers >= 0) & ~self._ordering.precedes(readers, time, writers, fenced)).any():
                thread, cell, reader = _first(bad, writers, read.cells(self._grain), readers)
                raise self._race(strand, thread, "writes", cell, reader, time, "read", _NO_FENCE if fenced else "")

    def forget_ordered_reads(self) -> None:
        """Called when all threads of the cluster have met, after which their finished reads race with nothing."""
        threads = self._cohort.geometry.threads
        self._reads = {
            footprint: (agents, time)
            for footprint, (agents, time) in self._reads.items()
            if time >= UNFINISHED or (isinstance(agents, int) and agents >= threads)
        }

    def _check_writers(
        self, strand: ActiveThreads, footprint: Footprint, verb: str, by_proxy: bool = False, is_atomic: bool = False
    ) -> Array:
        """Raises unless the last write of each cell happens before this access. Returns the cells."""
        if footprint.unit < self._grain:
            self._writer = self._writer.repeat(self._grain // footprint.unit)
            self._written_at = self._written_at.repeat(self._grain // footprint.unit)
            self._grain = footprint.unit
        cells = footprint.cells(self._grain)
        writers, times = self._writer[cells], self._written_at[cells]
        if verb == "writes":
            times[times == UNFINISHED] = 0
        fine = self._ordering.precedes(writers, times, footprint.threads, by_proxy)
        if is_atomic:
            fine = fine | self._cohort.timeline.is_atomic(times)
        if fine.all():
            return cells
        thread, cell, writer, time = _first(~fine, footprint.threads, cells, writers, times)
        if writer == self._ordering.nobody:
            problem = f"{verb} {self._place(cell * self._grain)}, which nothing has written"
            raise strand.fault("uninitialized", thread, problem)
        if self._ordering.precedes(writer, time, thread):
            raise self._race(strand, thread, verb, cell, writer, time, "write", _NO_FENCE)
        raise self._race(strand, thread, verb, cell, writer, time, "write")

    def _race(
        self, strand: ActiveThreads, thread: int, verb: str, cell: int, agent: int, time: int, noun: str, why: str = ""
    ) -> Exception:
        earlier = f"the {noun} by {self._cohort.name_agent(agent)} in {self._cohort.timeline.op_at(time)}"
        is_async = time >= UNFINISHED or agent >= self._cohort.geometry.threads
        why = why or ("no wait for it comes first" if is_async else "no barrier orders them")
        return strand.fault("race", thread, f"{verb} {self._place(cell * self._grain)} during {earlier}: {why}")

    def _place(self, address: int) -> str:
        block, offset = divmod(int(address), self.block_stride)
        return f"byte {offset} of shared memory" + (f" in rank {block}" if self._cohort.geometry.blocks > 1 else "")


def _first(bad: Array, *arrays: Any) -> list[int]:
    return [int(np.broadcast_to(array, bad.shape)[bad][0]) for array in arrays]
