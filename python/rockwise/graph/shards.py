"""How an array is spread over a mesh of devices, and what a view makes of that.

Sharding is tracked on a factor of the flat index, and not on an axis, so it survives reshapes: (6, 4) split
in two along its rows has the weight 12, and so has the same array as (2, 3, 4) or as (24,).

    >>> mesh = Mesh(sizes=(2,), coordinates=(0,))
    >>> [mesh.local_shape(shape, (Split(12),)) for shape in [(6, 4), (2, 3, 4), (24,)]]
    [(3, 4), (1, 3, 4), (12,)]
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.runtime.memory import row_major_strides


@dataclass(frozen=True)
class Split:
    """Of n devices, number `position // weight % n` holds an element."""

    weight: int


@dataclass(frozen=True)
class Partial:
    """Each device holds the whole shape, and the array is what this reducer makes of them."""

    reducer: str


Placement: TypeAlias = Split | Partial | None  # None is a copy on each device.
Placements: TypeAlias = tuple[Placement, ...]  # One for each axis of the mesh.


def with_placement(placements: Placements, mesh_axis: int, placement: Placement) -> Placements:
    return (*placements[:mesh_axis], placement, *placements[mesh_axis + 1 :])


class Mesh(NamedTuple):
    sizes: tuple[int, ...]
    coordinates: tuple[int, ...]  # This device's.

    @property
    def replicated(self) -> Placements:
        return (None,) * len(self.sizes)

    def splits(self, placements: Placements) -> list[tuple[int, int, int]]:
        """(weight, count of devices, axis of the mesh), slowest first."""
        found = [(x.weight, self.sizes[axis], axis) for axis, x in enumerate(placements) if isinstance(x, Split)]
        return sorted(found, reverse=True)

    def axis_of(self, shape: Sequence[int], weight: int, count: int) -> int | None:
        """None if the split lies across several axes."""
        for axis, stride in enumerate(row_major_strides(tuple(shape))):
            if weight % stride == 0 and stride * shape[axis] % (weight * count) == 0:
                return axis
        return None

    def local_shape(self, shape: Sequence[int], placements: Placements) -> tuple[int, ...]:
        splits = [(self.axis_of(shape, weight, count), count) for weight, count, _ in self.splits(placements)]
        return tuple(size // math.prod(n for x, n in splits if x == axis) for axis, size in enumerate(shape))

    def joined(self, *wishes: Placements) -> Placements:
        """As many of these splits as can hold at once. The earlier ones win."""
        result = self.replicated
        for weight, count, mesh_axis in (split for wish in wishes for split in self.splits(wish)):
            others = self.splits(result)
            is_apart = all(weight % (w * n) == 0 or w % (weight * count) == 0 for w, n, _ in others)
            if result[mesh_axis] is None and is_apart:
                result = with_placement(result, mesh_axis, Split(weight))
        return result

    def carried(
        self, placements: Placements, source: Sequence[int], target: Sequence[int], axes: Sequence[int]
    ) -> Placements:
        """The splits along these axes of one shape, as splits of another that has the same lengths there."""
        result = self.replicated
        before, after = row_major_strides(tuple(source)), row_major_strides(tuple(target))
        for weight, count, mesh_axis in self.splits(placements):
            if (axis := self.axis_of(source, weight, count)) is not None and axis in axes:
                result = with_placement(result, mesh_axis, Split(weight // before[axis] * after[axis]))
        return result

    def through_view(
        self, mapping: StridedMap, shape: Sequence[int], placements: Placements
    ) -> tuple[StridedMap, Placements] | None:
        """The same view of this device's shard, and where its elements are. None if it needs another's elements."""
        sub_axes, offset = list(zip(mapping.sub_axes, mapping.weights(), strict=True)), mapping.offset
        for weight, count, mesh_axis in self.splits(placements):
            period = weight * count
            place = next(
                (x for x, (sub_axis, _) in enumerate(sub_axes) if _holds_split(sub_axis, weight, period)), None
            )
            if place is None:
                return None
            sub_axis, own_weight = sub_axes[place]
            outer, whole = sub_axis.split(period // sub_axis.stride)  # type: ignore[misc]
            inner = SubAxis(weight // sub_axis.stride, sub_axis.stride)
            sub_axes[place : place + 1] = [(outer, own_weight * whole.size), (inner, own_weight)]
            # The other sub-axes must move by whole periods, or stay within one device's run of elements.
            periods, start = divmod(offset + _first_position(sub_axes), period)
            moves = [(x.span[1] - x.span[0] - 1) * x.stride for x, _ in sub_axes if x.stride % period]
            if start + sum(min(x, 0) for x in moves) < 0 or start + sum(max(x, 0) for x in moves) >= weight:
                return None
            if self.axis_of(shape, own_weight * inner.size, count) is None:
                return None
            sub_axes = [(x if x.stride % period else x._replace(stride=x.stride // count), w) for x, w in sub_axes]
            offset = periods * weight + start - _first_position(sub_axes)
            placements = with_placement(placements, mesh_axis, Split(own_weight * inner.size))
        return StridedMap.flat((sub_axis for sub_axis, _ in sub_axes), offset), placements


def _holds_split(sub_axis: SubAxis, weight: int, period: int) -> bool:
    return (
        sub_axis.stride > 0 and weight % sub_axis.stride == 0 and sub_axis.split(period // sub_axis.stride) is not None
    )


def _first_position(sub_axes: Sequence[tuple[SubAxis, int]]) -> int:
    return sum(sub_axis.span[0] * sub_axis.stride for sub_axis, _ in sub_axes)
