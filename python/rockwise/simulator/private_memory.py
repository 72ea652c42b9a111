"""A buffer of which every thread has its own copy."""

from __future__ import annotations

from typing import Any

import numpy as np

from rockwise.base.errors import UnsupportedError
from rockwise.simulator.cohort import Cohort
from rockwise.simulator.lanes import Lanes
from rockwise.simulator.strand import Strand
from rockwise.simulator.values import Array, Pointer, spread

MAX_PRIVATE_BYTES = 512 << 10  # No GPU gives a thread more.


class PrivateMemory:
    def __init__(self, cohort: Cohort, size: int) -> None:
        if size > MAX_PRIVATE_BYTES:
            raise UnsupportedError(
                f"{cohort.launch.entry} has a private buffer of {size} bytes; the limit is {MAX_PRIVATE_BYTES}"
            )
        self._data = np.zeros((cohort.size, cohort.geometry.threads, size), np.uint8)
        self._written = np.zeros(self._data.shape, bool)

    def load(self, strand: Strand, pointer: Pointer, width: int, alignment: int, lanes: Lanes) -> Array:
        index = self._locate(strand, pointer, width, alignment, lanes)
        if not (written := self._written[index]).all():
            problem = "reads byte {} of a private buffer, which it has not written"
            strand.check("uninitialized", lanes.mask & ~written.all(axis=2), problem, pointer.offset)
        return self._data[index].copy()

    def store(self, strand: Strand, pointer: Pointer, data: Array, alignment: int, lanes: Lanes) -> None:
        index = self._locate(strand, pointer, data.shape[2], alignment, lanes)
        active = lanes.mask[..., None]
        self._data[index] = data if lanes.is_all else np.where(active, data, self._data[index])
        self._written[index] |= active

    def _locate(self, strand: Strand, pointer: Pointer, width: int, alignment: int, lanes: Lanes) -> tuple[Any, ...]:
        clusters, threads, size = self._data.shape
        offset = pointer.offset
        if offset.size == 1 and 0 <= (start := offset.item()) <= size - width and start % alignment == 0:
            return ..., slice(start, start + width)
        problem = f"accesses {width} bytes at byte {{}} of a private buffer of {size}"
        strand.check("out-of-bounds", lanes.mask & ((offset < 0) | (offset + width > size)), problem, offset)
        problem = f"accesses byte {{}} of a private buffer, which is no multiple of {alignment}"
        strand.check("misaligned", lanes.mask & (offset % alignment != 0), problem, offset)
        starts = spread(np.where(lanes.mask, offset, 0), clusters, threads)
        return np.arange(clusters)[:, None, None], np.arange(threads)[:, None], starts[..., None] + np.arange(width)
