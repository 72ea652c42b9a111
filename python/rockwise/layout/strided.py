"""Strided maps between row-major positions, and their composition.

Any view of a tensor is such a map, from its own positions to its source's. This one transposes a 2 x 3 matrix:

    >>> transpose = StridedMap.flat([SubAxis(3, 1), SubAxis(2, 3)])
    >>> compose((StridedMap.flat([SubAxis(2, 1), SubAxis(3, 2)]),), transpose) == (StridedMap.identity(6),)
    True

Two maps usually compose into one. Where they do not, as when a transpose is flattened and then sliced, they stay
apart, and a kernel divides once more.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from rockwise.base.symbolic import divides, example, maximum, minimum


class SubAxis(NamedTuple):
    """One factor of an axis. The numbers are integers, or in a kernel's description whatever stands for them."""

    size: Any
    stride: Any
    valid: tuple[Any, Any] | None = None  # The half-open range of its values that are no padding.

    @property
    def span(self) -> tuple[int, int]:
        return self.valid or (0, self.size)

    def split(self, inner: int) -> tuple[SubAxis, SubAxis] | None:
        low, high = self.span
        if not all(divides(inner, number) for number in (self.size, low, high)):
            return None
        valid = self.valid and (low // inner, high // inner)
        return SubAxis(self.size // inner, self.stride * inner, valid), SubAxis(inner, self.stride)


@dataclass(frozen=True)
class StridedMap:
    """From coordinates to one position. Each splits into sub-axes, slowest first, which the strides weigh."""

    axes: tuple[tuple[SubAxis, ...], ...]
    offset: Any = 0

    @staticmethod
    def of(axes: Iterable[Iterable[SubAxis]], offset: int = 0) -> StridedMap:
        """With as few sub-axes as can be, so that equal maps compare equal."""
        return StridedMap(tuple(map(_coalesced, axes)), offset)

    @staticmethod
    def flat(sub_axes: Iterable[SubAxis], offset: int = 0) -> StridedMap:
        return StridedMap.of([sub_axes], offset)

    @staticmethod
    def identity(size: int) -> StridedMap:
        return StridedMap.flat([SubAxis(size, 1)])

    @property
    def sub_axes(self) -> list[SubAxis]:
        return [sub_axis for axis in self.axes for sub_axis in axis]

    @property
    def is_masked(self) -> bool:
        return any(sub_axis.valid for sub_axis in self.sub_axes)

    def __str__(self) -> str:
        parts = [
            f"{x.size}:{x.stride}" + (f" valid {x.valid[0]}..{x.valid[1]}" if x.valid else "") for x in self.sub_axes
        ]
        return f"[{', '.join(parts)}]" + (f" + {self.offset}" if self.offset != 0 else "")

    def weights(self) -> list[int]:
        """What each sub-axis counts for in the row-major position of the coordinates."""
        sizes = [sub_axis.size for sub_axis in self.sub_axes]
        return [math.prod(sizes[place + 1 :]) for place in range(len(sizes))]

    def is_permutation_of(self, size: int) -> bool:
        """Whether it reaches each position below `size` exactly once."""
        by_stride = sorted(self.sub_axes, key=lambda sub_axis: -example(sub_axis.stride))
        return StridedMap.flat(by_stride, self.offset) == StridedMap.identity(size)

    def inverse(self) -> StridedMap:
        """The map that undoes this one, which must be a permutation."""
        pairs = sorted(zip(self.sub_axes, self.weights(), strict=True), key=lambda pair: -example(pair[0].stride))
        return StridedMap.flat(SubAxis(sub_axis.size, weight) for sub_axis, weight in pairs)


Indexing: TypeAlias = tuple[StridedMap, ...]  # Top first. All but the first have one axis.


def compose(upper: Indexing, *lower: StridedMap) -> Indexing:
    for mapping in lower:
        merged = _merged(upper[-1], mapping)
        upper = (*upper, mapping) if merged is None else (*upper[:-1], merged)
    return upper


def _coalesced(sub_axes: Iterable[SubAxis]) -> tuple[SubAxis, ...]:
    result: list[SubAxis] = []
    for sub_axis in sub_axes:
        if sub_axis.valid == (0, sub_axis.size):
            sub_axis = sub_axis._replace(valid=None)
        if sub_axis.size == 1 and not sub_axis.valid:
            continue
        if result and not sub_axis.valid and result[-1].stride == sub_axis.size * sub_axis.stride:
            outer = result.pop()
            valid = outer.valid and (outer.valid[0] * sub_axis.size, outer.valid[1] * sub_axis.size)
            sub_axis = SubAxis(outer.size * sub_axis.size, sub_axis.stride, valid)
        result.append(sub_axis)
    return tuple(result)


def _nowhere(like: StridedMap) -> StridedMap:
    """A map of the same shape with no valid coordinates."""
    sizes = [math.prod(sub_axis.size for sub_axis in axis) for axis in like.axes]
    return StridedMap.of([SubAxis(size, 0, (0, 0) if place == 0 else None)] for place, size in enumerate(sizes))


def _merged(upper: StridedMap, lower: StridedMap) -> StridedMap | None:
    """One map for both. There is one if each upper sub-axis moves a single lower one, and none of those carries."""
    if any(low >= high for mapping in (upper, lower) for low, high in (sub_axis.span for sub_axis in mapping.sub_axes)):
        return _nowhere(upper)
    targets, weights = lower.sub_axes, lower.weights()
    axes: list[list[tuple[SubAxis, int | None]]] = []
    for axis in upper.axes:
        parts = [_moves(sub_axis, targets, weights) for sub_axis in axis]
        if None in parts:
            return None
        axes.append([move for part in parts for move in part or ()])
    moves = [move for axis in axes for move in axis]
    first = upper.offset + sum(
        sub_axis.span[0] * sub_axis.stride for sub_axis, _ in moves
    )  # Of the first valid coordinates.
    starts = [
        first // weight % targets[place].size if place else first // weight for place, weight in enumerate(weights)
    ]
    ranges = []  # Each target's least and greatest value. They mean nothing unless no target at all carries.
    for place, start in enumerate(starts):
        reaches = [x.stride // weights[place] * (x.span[1] - x.span[0] - 1) for x, moved in moves if moved == place]
        ranges.append((start + sum(minimum(x, 0) for x in reaches), start + sum(maximum(x, 0) for x in reaches)))
    if any(low < 0 or high >= target.size for target, (low, high) in zip(targets, ranges, strict=True)):
        return None
    narrowed: dict[int, tuple[int, int]] = {}
    for place, (target, start, (low, high)) in enumerate(zip(targets, starts, ranges, strict=True)):
        movers = [sub_axis for sub_axis, moved in moves if moved == place]
        if high < target.span[0] or low >= target.span[1]:
            return _nowhere(upper)
        if low < target.span[0] or high >= target.span[1]:
            if len(movers) > 1:
                return None
            narrowed[place] = _within(movers[0], movers[0].stride // weights[place], start, target.span)
            if narrowed[place][0] >= narrowed[place][1]:
                return _nowhere(upper)

    def lowered(sub_axis: SubAxis, place: int | None) -> SubAxis:
        if place is None:
            return sub_axis._replace(stride=0)
        return SubAxis(
            sub_axis.size,
            sub_axis.stride // weights[place] * targets[place].stride,
            narrowed.get(place, sub_axis.valid),
        )

    offset = lower.offset + sum(start * target.stride for start, target in zip(starts, targets, strict=True))
    offset -= sum(sub_axis.span[0] * lowered(sub_axis, place).stride for sub_axis, place in moves)
    return StridedMap.of(([lowered(*move) for move in axis] for axis in axes), offset)


def _moves(
    sub_axis: SubAxis, targets: Sequence[SubAxis], weights: Sequence[int]
) -> list[tuple[SubAxis, int | None]] | None:
    """The sub-axis in pieces that each move one of the targets, with that target's place."""
    low, high = sub_axis.span
    if sub_axis.stride == 0 or high - low == 1:
        return [(sub_axis, None)]
    # The examples may choose, since `_merged` checks that no target carries.
    place = next((place for place, x in enumerate(weights) if example(x) <= abs(example(sub_axis.stride))), None)
    if place is None or not divides(weights[place], sub_axis.stride):
        return None
    step, size = abs(sub_axis.stride) // weights[place], targets[place].size
    if example((high - low - 1) * step) < example(size):
        return [(sub_axis, place)]
    if place == 0 or not divides(step, size) or (pieces := sub_axis.split(size // step)) is None:
        return None
    outer = _moves(pieces[0], targets, weights)
    return None if outer is None else [*outer, (pieces[1], place)]


def _within(sub_axis: SubAxis, step: int, start: int, allowed: tuple[int, int]) -> tuple[int, int]:
    """The sub-axis's valid values for which `start + step * (value - first valid one)` is in the allowed range."""
    low, high = sub_axis.span
    near, far = (
        (allowed[0] - start, allowed[1] - 1 - start) if step > 0 else (start - allowed[1] + 1, start - allowed[0])
    )
    return low + max(-(-near // abs(step)), 0), min(low + far // abs(step) + 1, high)
