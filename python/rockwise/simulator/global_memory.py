"""An array in global memory, read and written in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from rockwise.base.errors import ArgumentError
from rockwise.simulator.atomics import Combine, ReleaseChain, update_in_order
from rockwise.simulator.cohort import Cohort
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.ordering import UNFINISHED
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import Array, Pointer

_TIME_BITS = 32  # A stamp is a thread id above a time; 0 stands for no access.
_TIME_MASK = (1 << _TIME_BITS) - 1


class Shadow:
    """For each cell of `grain` bytes: its last write, and the reads since.

    Few cells have more than one reader, so three reads are kept at hand. Those of the other readers are in a log.
    """

    def __init__(self, size: int, grain: int) -> None:
        self.grain = grain
        self.write = np.zeros(-(-size // grain), np.int64)
        self.reads: Array | None = None  # The latest, and those of the lowest and highest thread ids.
        self.log: list[Array] = []  # Each has a row of cells and a row of stamps.

    def refined(self, grain: int) -> Shadow:
        finer = Shadow(0, grain)
        finer.write = self.write.repeat(self.grain // grain)
        finer.reads = None if self.reads is None else self.reads.repeat(self.grain // grain, axis=1)
        parts = self.grain // grain
        for cells, stamps in self.log:
            finer.log.append(np.stack([(cells[:, None] * parts + np.arange(parts)).ravel(), stamps.repeat(parts)]))
        return finer


def _have_several_readers(lowest: Array, highest: Array) -> Array:
    return (lowest & (1 << 62) - 1) >> _TIME_BITS != highest >> _TIME_BITS


class GlobalMemory:
    """Offsets count bytes from the first element. *Positions* count only the bytes that elements occupy."""

    def __init__(self, name: str, array: Array, is_initialised: bool = True) -> None:
        self.name, self._array = name, array
        self.address: int = array.__array_interface__["data"][0]
        axes = [(stride, size) for stride, size in zip(array.strides, array.shape, strict=True) if stride and size > 1]
        self._low = sum(stride * (size - 1) for stride, size in axes if stride < 0)
        self._axes = sorted((abs(stride), size) for stride, size in axes)
        self._span = sum(stride * (size - 1) for stride, size in self._axes) + array.itemsize if array.size else 0
        sizes = [size for _, size in self._axes]
        self._is_dense = not array.size or all(
            stride == array.itemsize * math.prod(sizes[:axis]) for axis, (stride, _) in enumerate(self._axes)
        )
        self._initialised = None if is_initialised else np.zeros(self._span, bool)
        self._windows: dict[int, Array] = {}
        self._shadow: Shadow | None = None
        self._chains: dict[int, ReleaseChain] = {}

    def begin_launch(self, may_be_written: bool) -> None:
        """Launches are ordered, so each starts with a clean shadow. An array that is only read needs none."""
        size = self._span if self._is_dense else len(self._elements) * self._array.itemsize
        self._shadow, self._chains = Shadow(size, 16) if may_be_written else None, {}

    def address_of(self, pointer: Pointer) -> Array:
        return pointer.offset + self.address

    def load(self, strand: Strand, pointer: Pointer, width: int, alignment: int, lanes: Lanes) -> Array:
        cohort = strand.cohort
        ids, offsets = cohort.active(lanes, cohort.thread_ids), cohort.active(lanes, pointer.offset)
        return cohort.scatter(lanes, self.read(strand, ids, offsets, width, alignment)).view(np.uint8)

    def store(self, strand: Strand, pointer: Pointer, data: Array, alignment: int, lanes: Lanes) -> None:
        cohort = strand.cohort
        items = data.view(f"V{data.shape[2]}")[..., 0]
        ids, offsets, items = (cohort.active(lanes, x) for x in (cohort.thread_ids, pointer.offset, items))
        self.write(strand, ids, offsets, items, alignment)

    def read(self, strand: Strand, ids: Array, offsets: Array, width: int, alignment: int) -> Array:
        """One opaque item of `width` bytes from each offset."""
        starts, positions = self._locate(strand, ids, offsets, width, alignment)
        self._check_initialised(strand, ids, offsets, width)
        if self._shadow is not None:
            shadow, cells = self._cells(strand.cohort, positions, width)
            self._check_order(strand, ids, offsets, shadow.write[cells], "reads", "write")
            if shadow.reads is None:
                shadow.reads = np.zeros((3, len(shadow.write)), np.int64)
            stamps, cells = (ids << _TIME_BITS | strand.tick()).repeat(cells.shape[1]), cells.ravel()
            strand.cohort.will_change(shadow.reads, (slice(None), cells))
            latest, lowest, highest = shadow.reads
            displaced, latest[cells] = latest[cells], stamps
            np.minimum.at(lowest, cells, stamps - (1 << 62))  # Biased, so that 0 loses to any stamp.
            np.maximum.at(highest, cells, stamps)
            if (several := _have_several_readers(lowest[cells], highest[cells])).any():
                strand.cohort.on_undo(shadow.log.pop)
                shadow.log.append(
                    np.stack([np.tile(cells[several], 2), np.append(displaced[several], stamps[several])])
                )
        return self._window(width)[starts]

    def write(
        self, strand: Strand, ids: Array, offsets: Array, items: Array, alignment: int, unfinished: bool = False
    ) -> Callable[[], None]:
        """Writes one item at each offset. An unfinished write lasts until the function returned is called."""
        cohort, width, op = strand.cohort, items.itemsize, strand.op
        starts, positions = self._locate(strand, ids, offsets, width, alignment)
        shadow, cells, stamps = self._note_write(strand, ids, offsets, positions, width, unfinished * UNFINISHED)
        window = self._window(width)
        cohort.will_change(window, starts)
        window[starts] = items
        if (shared := shadow.write[cells] != stamps).any():  # Harmless only within a block, and with equal values.
            rivals, stride = shadow.write[cells] >> _TIME_BITS, cohort.geometry.block_stride
            bad = shared & ((rivals // stride != ids[:, None] // stride) | (window[starts] != items)[:, None])
            if bad.any():
                row, rival = bad.any(axis=1).argmax(), cohort.name_thread(rivals[bad][0])
                raise strand.fault_of("race", ids[row], f"writes {self._place(offsets[row])} while {rival} does too")
        if self._initialised is not None:
            index = starts[:, None] + np.arange(width)
            cohort.will_change(self._initialised, index)
            self._initialised[index] = True

        def finish() -> None:
            shadow, cells = self._cells(cohort, positions, width)
            shadow.write[cells] = ids[:, None] << _TIME_BITS | cohort.timeline.tick(op)

        return finish

    def update(
        self, strand: Strand, pointer: Pointer, operand: Array, combine: Combine, expected: Array | None = None
    ) -> Array:
        cohort, lanes, width = strand.cohort, strand.lanes, operand.itemsize
        ids, offsets, operands = (cohort.active(lanes, x) for x in (cohort.thread_ids, pointer.offset, operand))
        starts, positions = self._locate(strand, ids, offsets, width, width)
        self._check_initialised(strand, ids, offsets, width)
        self._note_write(strand, ids, offsets, positions, width, 0, is_atomic=True)
        if operand.dtype.kind == "i":  # Only counters and flags order anything.
            cohort.handovers.pass_through(self._chains, ids, offsets, is_read=bool(strand.op.results[0].users))
        cohort.will_change(self._window(width), starts)
        wanted = None if expected is None else cohort.active(lanes, expected)
        found = update_in_order(self._window(width).view(operand.dtype), starts, operands, combine, wanted)
        return cohort.scatter(lanes, found)

    def _note_write(
        self,
        strand: Strand,
        ids: Array,
        offsets: Array,
        positions: Array,
        width: int,
        delay: int,
        is_atomic: bool = False,
    ) -> tuple[Shadow, Array, Array]:
        if not self._array.flags.writeable:
            raise ArgumentError(f"{self.name} is read-only, but {strand.op} writes it")
        cohort = strand.cohort
        shadow, cells = self._cells(cohort, positions, width)
        earlier = shadow.write[cells]
        cohort.on_undo(shadow.write.__setitem__, cells, earlier)
        if is_atomic:
            earlier = np.where(cohort.timeline.is_atomic(earlier & _TIME_MASK), 0, earlier)
        self._check_order(strand, ids, offsets, earlier, "writes", "write")
        if shadow.reads is not None and (reads := shadow.reads[:, cells]).any():
            for stamps in reads & (1 << 62) - 1:
                self._check_order(strand, ids, offsets, stamps, "writes", "read")
            if (several := _have_several_readers(reads[1], reads[2])).any():
                self._check_logged_reads(strand, shadow, ids, offsets, cells, several)
            cohort.on_undo(shadow.reads.__setitem__, (slice(None), cells), reads)
            shadow.reads[:, cells] = 0
        shadow.write[cells] = stamps = ids[:, None] << _TIME_BITS | strand.tick() + delay
        return shadow, cells, stamps

    def _check_logged_reads(
        self, strand: Strand, shadow: Shadow, ids: Array, offsets: Array, cells: Array, chosen: Array
    ) -> None:
        """Checks a write against all reads of the `chosen` of its cells, and takes those off the log."""
        written, first = np.unique(cells[chosen], return_index=True)
        log = np.concatenate(shadow.log, axis=1)
        hit = np.isin(log[0], written)
        rows = np.nonzero(chosen)[0][first[np.searchsorted(written, log[0, hit])]]
        self._check_order(strand, ids[rows], offsets[rows], log[1, hit, None], "writes", "read")
        strand.cohort.on_undo(setattr, shadow, "log", shadow.log)
        shadow.log = [log[:, ~hit]]

    def _check_order(self, strand: Strand, ids: Array, offsets: Array, stamps: Array, verb: str, noun: str) -> None:
        if not stamps.any():
            return
        cohort, threads = strand.cohort, strand.cohort.geometry.threads
        rows = np.nonzero(stamps)[0]
        ids, stamps = ids[rows], stamps[stamps != 0]
        others, times = stamps >> _TIME_BITS, stamps & _TIME_MASK
        in_order = cohort.ordering.precedes(others % threads, times, ids % threads, cohort.ordering.lockstep)
        if (bad := np.flatnonzero(~in_order | (others // threads != ids // threads))).size:
            bad = bad[~cohort.handovers.precedes(others[bad], times[bad], ids[bad])]
        if bad.size:
            first = bad[0]
            earlier = f"the {noun} by {cohort.name_thread(others[first])} in {cohort.timeline.op_at(times[first])}"
            problem = f"{verb} {self._place(offsets[rows[first]])} during {earlier}: nothing orders them"
            raise strand.fault_of("race", ids[first], problem)

    def _check_initialised(self, strand: Strand, ids: Array, offsets: Array, width: int) -> None:
        if (
            self._initialised is not None
            and not (known := self._initialised[offsets[:, None] + np.arange(width)]).all()
        ):
            row = known.all(axis=1).argmin()
            problem = f"reads {self._place(offsets[row])}, which nothing has written"
            raise strand.fault_of("uninitialized", ids[row], problem)

    def _cells(self, cohort: Cohort, positions: Array, width: int) -> tuple[Shadow, Array]:
        assert self._shadow is not None, f"{self.name} was thought to be only read"
        sizes = int(np.bitwise_or.reduce(positions)) | width
        if (grain := sizes & -sizes) < self._shadow.grain:
            cohort.on_undo(setattr, self, "_shadow", self._shadow)
            self._shadow = self._shadow.refined(grain)
        grain = self._shadow.grain
        return self._shadow, (positions // grain)[:, None] + np.arange(width // grain)

    def _locate(self, strand: Strand, ids: Array, offsets: Array, width: int, alignment: int) -> tuple[Array, Array]:
        """Checks the accesses. Returns their distances from the lowest byte, and their positions."""
        starts = positions = offsets - self._low if self._low else offsets
        if self._is_dense:
            outside = starts.view(np.uint64) >= max(self._span - width + 1, 0)
        else:
            size, last = self._array.itemsize, len(self._elements) - 1
            first = np.maximum(np.searchsorted(self._elements, starts, side="right") - 1, 0)
            inside = starts - self._elements[first]
            further = (inside.clip(0, size) + width - 1) // size
            reached = self._elements[np.minimum(first + further, last)] - self._elements[first]
            outside = (inside < 0) | (inside >= size) | (first + further > last) | (reached != further * size)
            positions = first * size + inside
        if outside.any():
            row, array = outside.argmax(), self._array
            strides = tuple(stride // array.itemsize for stride in array.strides)
            problem = (
                f"accesses {width} bytes at {self._place(offsets[row])}, of shape {array.shape} and strides {strides}"
            )
            raise strand.fault_of("out-of-bounds", ids[row], problem)
        if (skew := (offsets + self.address) & (alignment - 1)).any():
            row = (skew != 0).argmax()
            problem = f"accesses {self._place(offsets[row])}, {skew[row]} bytes past a multiple of {alignment}"
            raise strand.fault_of("misaligned", ids[row], problem)
        return starts, positions

    @functools.cached_property
    def _elements(self) -> Array:
        """Where each element starts, from the lowest one, in order."""
        starts = np.zeros(1, np.int64)
        for stride, size in self._axes:
            starts = (np.arange(size)[:, None] * stride + starts).ravel()
        return starts if (starts[1:] > starts[:-1]).all() else np.unique(starts)

    def _window(self, width: int) -> Array:
        """The `width` bytes from each byte on, as one item."""
        if width not in self._windows:
            interface: dict[str, Any] = {
                "version": 3,
                "data": (self.address + self._low, not self._array.flags.writeable),
                "typestr": f"|V{width}",
                "shape": (self._span - width + 1,),
                "strides": (1,),
            }
            self._windows[width] = np.asarray(SimpleNamespace(__array_interface__=interface))
        return self._windows[width]

    def _place(self, offset: int) -> str:
        size = self._array.itemsize
        return f"{'byte' if size == 1 else 'element'} {offset // size} of {self.name}"
