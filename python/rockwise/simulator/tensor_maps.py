"""TMA descriptors: what the driver accepts, and where the rows of a box lie."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from rockwise.abi import description
from rockwise.abi.formulas import evaluate
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import SimulationError, UnsupportedError
from rockwise.simulator.global_memory import GlobalMemory
from rockwise.simulator.values import Array


def swizzle(address: Array, width: int) -> Array:
    """Where a byte of shared memory lies under a swizzle of 32, 64 or 128 bytes, or of 0."""
    return address ^ (address >> 7 & width // 16 - 1) << 4 if width else address


class TensorMap:
    def __init__(self, described: description.TensorMap, memory: GlobalMemory, values: Mapping[str, int]) -> None:
        self.memory, self.box, self.swizzle_bytes = memory, described.box, described.swizzle_bytes
        self.element_bytes, self.traversals = as_dtype(described.dtype).bytes, described.traversals
        self._offset = evaluate(described.offset, values)
        self.sizes = [evaluate(formula, values) for formula in described.sizes]
        self._strides = [evaluate(formula, values) * self.element_bytes for formula in described.strides]
        self.row_bytes = self.box[0] * self.element_bytes
        self.rows = math.prod(self.box[1:])
        self.bytes = self.rows * self.row_bytes
        self._check()
        self._row_coordinates = np.indices(self.box[:0:-1]).reshape(len(self.box) - 1, self.rows)[::-1]

    def _check(self) -> None:
        rank, strides = len(self.sizes), self._strides
        spans = [size + upper - lower for size, (lower, upper, _) in zip(self.sizes[1:], self.traversals)]  # noqa: B905
        corners, half = [x for each in self.traversals for x in each[:2]], self.offset_limit // 2
        for kind, is_bad, rule in (
            ("out-of-bounds", not 1 <= rank <= 5, "the rank must be 1 to 5"),
            ("out-of-bounds", not rank == len(self.box) == len(strides) + 1, "the ranks of its parts must agree"),
            ("out-of-bounds", any(not 1 <= x <= 1 << 32 for x in self.sizes), "each size must be 1 to 2^32"),
            ("out-of-bounds", any(not 0 <= x < 1 << 40 for x in strides), "each stride must be 0 to 2^40 bytes"),
            ("out-of-bounds", any(not 1 <= x <= 256 for x in self.box), "each side of the box must be 1 to 256"),
            ("out-of-bounds", 0 < self.swizzle_bytes < self.row_bytes, "a row of the box must fit in the swizzle"),
            ("out-of-bounds", len(spans) not in (0, rank - 2), "the im2col mode must traverse all axes but two"),
            ("out-of-bounds", any(x < 1 for x in spans), "something must lie between the corners"),
            ("out-of-bounds", any(not -half <= x < half for x in corners), f"a corner must be -{half} to {half - 1}"),
            ("out-of-bounds", any(not 1 <= x[2] <= 8 for x in self.traversals), "each traversal stride must be 1 to 8"),
            ("misaligned", (self.memory.address + self._offset) % 16, "the array's address must be a multiple of 16"),
            ("misaligned", any(x % 16 for x in strides), "each stride must be a multiple of 16 bytes"),
            ("misaligned", self.row_bytes % 16, "a row of the box must be a multiple of 16 bytes"),
        ):
            if is_bad:
                raise SimulationError(kind, f"the driver would refuse {self}: {rule}")
        if self.row_bytes < self.swizzle_bytes:
            raise UnsupportedError(f"the simulator cannot run {self}: the rows of its box do not fill the swizzle")

    @property
    def offset_limit(self) -> int:
        """The offsets of the im2col mode share 16 bits."""
        return 1 << 16 // max(len(self.traversals), 1)

    def __str__(self) -> str:
        return (
            f"the tensor map of {self.memory.name} with sizes {self.sizes}, byte strides {self._strides}, "
            f"box {list(self.box)} and swizzle {self.swizzle_bytes}"
        )

    def clip(self, corners: Array) -> Iterator[tuple[Array, Array, slice, Array]]:
        """The parts of boxes that lie in the tensor. `corners` has a row for each axis and a column for each box.

        In the im2col mode it has further rows, for the offsets.
        Each part is the numbers of some boxes and of rows in them, the bytes of those rows, and their offsets.
        """
        offsets = (corners[0] * self.element_bytes + self._offset)[:, None]
        inside = np.ones((corners.shape[1], self.rows), bool)
        for coordinates, size, stride in zip(self._rows_of(corners), self.sizes[1:], self._strides, strict=True):
            inside &= coordinates.view(np.uint64) < size
            offsets = offsets + coordinates * stride
        extents = [(max(-x, 0), min(self.sizes[0] - x, self.box[0])) for x in corners[0].tolist()]
        for begin, end in dict.fromkeys(extents):
            boxes, rows = np.nonzero(inside & np.array([x == (begin, end) for x in extents])[:, None])
            if begin < end and len(rows):
                columns = slice(begin * self.element_bytes, end * self.element_bytes)
                yield boxes, rows, columns, offsets[boxes, rows] + columns.start

    def _rows_of(self, corners: Array) -> Iterator[Array]:
        """The coordinates of each row of each box, along each axis but the first."""
        if not self.traversals:
            yield from (
                corner[:, None] + steps for corner, steps in zip(corners[1:], self._row_coordinates, strict=True)
            )
            return
        rank, moves = len(self.sizes), np.arange(self.rows)[None]
        for axis, (lower, upper, stride) in enumerate(self.traversals, 1):
            stops, start = range(lower, self.sizes[axis] + upper, stride), corners[axis]
            if not all(x in stops for x in start.tolist()):
                raise SimulationError("out-of-bounds", f"a box starts at {start.tolist()}, off the {stops} of {self}")
            moves, stop = np.divmod((start[:, None] - lower) // stride + moves, len(stops))
            yield lower + stop * stride + corners[rank + axis - 1][:, None]
        yield corners[rank - 1][:, None] + moves
