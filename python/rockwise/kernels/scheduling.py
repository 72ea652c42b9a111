"""The order in which a kernel walks its arrays, and what the families use to choose it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rockwise.abi.configs import FusionConfig
from rockwise.base.symbolic import Size, divides, example
from rockwise.kernels.dataflow import MemoryAccess
from rockwise.layout.strided import Indexing, StridedMap, SubAxis, compose
from rockwise.layout.tiles import CHUNK_BYTES

GENERAL_ELEMENTS = 16384  # Up to here a launch costs more than the work, so one kernel serves all shapes.


class Phase(NamedTuple):
    """Where an array's contiguous rows start within a vector: the remainders of its offset and of their stride."""

    offset: int
    stride: int


@dataclass(frozen=True)
class Schedule:
    arrangement: StridedMap  # From (row, column) to the group's flat iteration index.
    config: Any  # A `FusionConfig`, or a product's `GemmConfig`.
    splits: int = 1
    is_general: bool = False
    epilogue_vector: int = 0  # Of a product, whose axes are (batch, row, column).
    reduced_axis: int = 1  # What is written for each line of a reduction does not change along it.
    fixes_format: bool = False  # Whether the kernel knows the size of a group of weights, and their shifts and masks.
    fixes_columns: bool = False  # Whether a product's kernel knows the sizes of its columns' sub-axes.
    phase: Phase | None = None  # If the rows' ends are peeled, that of the large arrays.
    is_skewed: bool = False  # Whether the vectors along the rows start before them.
    knows_least_sizes: bool = False  # That spares a large kernel most of its masks, as `edges` tells.
    may_crowd: bool = False  # Whether its blocks are so few that an early start would spread them unevenly.

    def indexing(self, access: MemoryAccess) -> Indexing:
        if access.lookup:
            return access.lookup.indexing(self.arrangement)
        return compose((self.arrangement,), *access.indexing)

    @property
    def vector(self) -> tuple[int, ...]:
        return (1, 1, self.epilogue_vector) if self.epilogue_vector else self.config.vector

    @property
    def fast_axis(self) -> int:
        """That of the vectors. The lanes of a reduction may run along the other."""
        if self.epilogue_vector:
            return 2
        return 0 if self.config.scheduler != "transpose" and self.vector[0] > 1 else self.config.fast_axis

    @property
    def sizes(self) -> tuple[int, ...]:
        return sizes_of(self.arrangement)


def nearest_first(default: Schedule, others: Iterable[tuple[FusionConfig, int]]) -> list[Schedule]:
    """The default, and then schedules with these configs and splits. Those that differ least promise most."""

    def numbers(x: Schedule) -> tuple[int, ...]:
        return x.config.threads, *x.config.tile, *x.config.threads_along, x.splits, 1 + x.config.is_looped

    def distance(x: Schedule) -> float:
        return sum(abs(math.log2(a / b)) for a, b in zip(numbers(x), numbers(default), strict=True))

    schedules = [replace(default, config=config, splits=splits) for config, splits in others]
    return list(dict.fromkeys([default, *sorted(schedules, key=distance)]))


def natural_order(rows: Size, columns: Size) -> StridedMap:
    return StridedMap.of([[SubAxis(rows, columns)], [SubAxis(columns, 1)]])


def is_small(size: Size, limit: int | None = None) -> bool:
    """A symbolic size never is, since one kernel has to serve it whatever it becomes."""
    return type(size) is int and size <= (GENERAL_ELEMENTS if limit is None else limit)


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def sorted_by_strides(natural: StridedMap, access: MemoryAccess) -> StridedMap:
    """Any order within an axis is right, so take the one that walks this array through memory."""
    mapping, *rest = compose((natural,), *access.indexing)
    if rest or sizes_of(mapping) != sizes_of(natural):
        return natural
    weights = iter(mapping.weights())
    axes = [
        [(abs(example(sub_axis.stride)) or math.inf, SubAxis(sub_axis.size, next(weights))) for sub_axis in axis]
        for axis in mapping.axes
    ]
    return StridedMap.of([sub_axis for _, sub_axis in sorted(axis, key=lambda pair: -pair[0])] for axis in axes)


def ordered_columns(sizes: tuple[Size, Size], main: MemoryAccess) -> tuple[StridedMap, int]:
    """For a scan or a sort: an arrangement that reorders only the rows, and the axis along which the array is fast."""
    natural = natural_order(*sizes)
    arrangement = StridedMap((sorted_by_strides(natural, main).axes[0], natural.axes[1]))
    rows, columns = map(least_stride, compose((arrangement,), *main.indexing)[0].axes)
    return arrangement, int(columns <= rows)


def large_arrays(accesses: Sequence[MemoryAccess]) -> list[MemoryAccess]:
    most = max(map(bytes_touched, accesses))
    return [access for access in accesses if access.buffer and 8 * bytes_touched(access) >= most]


def phase_of(arrangement: StridedMap, access: MemoryAccess, width: int) -> Phase | None:
    """None unless the array is an aligned matrix with contiguous rows, whose stride and offset are known."""
    mapping, *rest = compose((arrangement,), *access.indexing)
    (rows, columns), is_plain = mapping.axes, not (rest or mapping.is_masked or access.lookup)
    if not (is_plain and access.buffer and access.buffer.is_aligned and len(rows) <= 1 == len(columns)):
        return None
    numbers = mapping.offset, rows[0].stride if rows else 0, columns[0].stride
    if all(type(number) is int and number >= 0 for number in numbers) and numbers[2] == 1:
        return Phase(numbers[0] % width, numbers[1] % width)
    return None


def is_dense(arrangement: StridedMap, access: MemoryAccess) -> bool:
    """Whether the array is an aligned matrix of a known width, with no gaps between its rows."""
    columns, mapping = sizes_of(arrangement)[1], compose((arrangement,), *access.indexing)[0]
    if type(columns) is not int or not phase_of(arrangement, access, 1):
        return False
    return [x.stride for x in mapping.axes[0]] == [columns] and mapping.offset == 0


def common_vector(arrangement: StridedMap, accesses: Sequence[MemoryAccess], axis: int) -> int:
    """The widest that one of the large arrays allows."""
    large = large_arrays(accesses)
    for width in (16, 8, 4, 2):
        for access in large:
            fits = width * access.element_bytes <= CHUNK_BYTES and access.buffer and access.buffer.is_aligned
            if fits and run_along(compose((arrangement,), *access.indexing), axis, width) == 1:
                return width
    return 1


def run_along(indexing: Indexing, axis: int, width: int) -> int | None:
    """1 if each aligned run of `width` along the axis is a vector, 0 if it is one element; otherwise None."""
    for mapping in indexing:
        sub_axes = mapping.axes[axis if mapping is indexing[0] else 0]
        last = sub_axes[-1] if sub_axes else SubAxis(1, 0)
        if last.stride not in (0, 1) or not all(divides(width, number) for number in (last.size, *last.span)):
            return None
        if last.stride == 0:
            return 0
        others = [sub_axis.stride for sub_axis in mapping.sub_axes if sub_axis is not last]
        if not all(divides(width, number) for number in (mapping.offset, *others)):
            return None
    return 1


def bytes_touched(access: MemoryAccess) -> int:
    if access.lookup:
        return access.element_bytes * example(access.lookup.elements)
    mapping = access.indexing[0]
    return access.element_bytes * math.prod(
        example(sub_axis.span[1] - sub_axis.span[0]) for sub_axis in mapping.sub_axes if sub_axis.stride
    )


def least_stride(sub_axes: Sequence[SubAxis]) -> float:
    return min((abs(example(sub_axis.stride)) for sub_axis in sub_axes if sub_axis.stride), default=math.inf)


def is_transposed(indexing: Indexing) -> bool:
    rows, columns = map(least_stride, indexing[0].axes)
    return rows < columns < math.inf


def sizes_of(mapping: StridedMap) -> tuple[int, ...]:
    return tuple(math.prod(sub_axis.size for sub_axis in axis) for axis in mapping.axes)
