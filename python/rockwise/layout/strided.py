"""Strided maps between row-major positions, and their composition when all sizes are known.

Any view of a tensor is such a map, from its own positions to its source's. This one transposes a 2 x 3 matrix:

    >>> transpose = StridedMap.flat([SubAxis(3, 1), SubAxis(2, 3)])
    >>> compose((StridedMap.flat([SubAxis(2, 1), SubAxis(3, 2)]),), transpose) == (StridedMap.identity(6),)
    True

Two maps usually compose into one. Where they do not, as when a transpose is flattened and then sliced, they stay
as levels, and a kernel divides once more.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class SubAxis(NamedTuple):
    """One digit of a position. The numbers are integers, or in a kernel's description whatever stands for them."""

    size: Any
    stride: Any
    valid: tuple[Any, Any] | None = None  # The half-open range of its values that are no padding.

    @property
    def span(self) -> tuple[int, int]:
        return self.valid or (0, self.size)

    def split(self, inner: int) -> tuple[SubAxis, SubAxis] | None:
        low, high = self.span
        if self.size % inner or low % inner or high % inner:
            return None
        valid = self.valid and (low // inner, high // inner)
        return SubAxis(self.size // inner, self.stride * inner, valid), SubAxis(inner, self.stride)


@dataclass(frozen=True)
class StridedMap:
    """From coordinates to one position. Each coordinate splits into digits, slowest first, which the strides weigh."""

    axes: tuple[tuple[SubAxis, ...], ...]
    offset: Any = 0

    @staticmethod
    def of(axes: Iterable[Iterable[SubAxis]], offset: int = 0) -> StridedMap:
        """With as few digits as can be, so that equal maps compare equal."""
        return StridedMap(tuple(map(_coalesced, axes)), offset)

    @staticmethod
    def flat(digits: Iterable[SubAxis], offset: int = 0) -> StridedMap:
        return StridedMap.of([digits], offset)

    @staticmethod
    def identity(size: int) -> StridedMap:
        return StridedMap.flat([SubAxis(size, 1)])

    @property
    def sub_axes(self) -> list[SubAxis]:
        return [digit for axis in self.axes for digit in axis]

    @property
    def is_masked(self) -> bool:
        return any(digit.valid for digit in self.sub_axes)

    def weights(self) -> list[int]:
        """What each digit counts for in the row-major position of the coordinates."""
        sizes = [digit.size for digit in self.sub_axes]
        return [math.prod(sizes[place + 1 :]) for place in range(len(sizes))]

    def is_permutation_of(self, size: int) -> bool:
        """Whether it reaches each position below `size` exactly once."""
        by_stride = sorted(self.sub_axes, key=lambda digit: -digit.stride)
        return StridedMap.flat(by_stride, self.offset) == StridedMap.identity(size)


Indexing: TypeAlias = tuple[StridedMap, ...]  # Top first. All but the first have one axis.


def compose(upper: Indexing, *lower: StridedMap) -> Indexing:
    for level in lower:
        merged = _merged(upper[-1], level)
        upper = (*upper, level) if merged is None else (*upper[:-1], merged)
    return upper


def _coalesced(digits: Iterable[SubAxis]) -> tuple[SubAxis, ...]:
    result: list[SubAxis] = []
    for digit in digits:
        if digit.valid == (0, digit.size):
            digit = digit._replace(valid=None)
        if digit.size == 1 and not digit.valid:
            continue
        if result and not digit.valid and result[-1].stride == digit.size * digit.stride:
            outer = result.pop()
            valid = outer.valid and (outer.valid[0] * digit.size, outer.valid[1] * digit.size)
            digit = SubAxis(outer.size * digit.size, digit.stride, valid)
        result.append(digit)
    return tuple(result)


def _nowhere(like: StridedMap) -> StridedMap:
    """A map of the same shape with no valid coordinates."""
    sizes = [math.prod(digit.size for digit in axis) for axis in like.axes]
    return StridedMap.of([SubAxis(size, 0, (0, 0) if place == 0 else None)] for place, size in enumerate(sizes))


def _merged(upper: StridedMap, lower: StridedMap) -> StridedMap | None:
    """One level for both. There is one if each upper digit moves a single lower digit, and none of those carries."""
    if any(low >= high for level in (upper, lower) for low, high in (digit.span for digit in level.sub_axes)):
        return _nowhere(upper)
    targets, weights = lower.sub_axes, lower.weights()
    axes: list[list[tuple[SubAxis, int | None]]] = []
    for axis in upper.axes:
        parts = [_moves(digit, targets, weights) for digit in axis]
        if None in parts:
            return None
        axes.append([move for part in parts for move in part or ()])
    moves = [move for axis in axes for move in axis]
    first = upper.offset + sum(digit.span[0] * digit.stride for digit, _ in moves)  # Of the first valid coordinates.
    starts = [first // weight % target.size for target, weight in zip(targets, weights, strict=True)]
    ranges = []  # Each target's least and greatest value. They mean nothing unless no target at all carries.
    for place, start in enumerate(starts):
        reaches = [x.stride // weights[place] * (x.span[1] - x.span[0] - 1) for x, moved in moves if moved == place]
        ranges.append((start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches)))
    if any(low < 0 or high >= target.size for target, (low, high) in zip(targets, ranges, strict=True)):
        return None
    narrowed: dict[int, tuple[int, int]] = {}
    for place, (target, start, (low, high)) in enumerate(zip(targets, starts, ranges, strict=True)):
        movers = [digit for digit, moved in moves if moved == place]
        if high < target.span[0] or low >= target.span[1]:
            return _nowhere(upper)
        if low < target.span[0] or high >= target.span[1]:
            if len(movers) > 1:
                return None
            narrowed[place] = _within(movers[0], movers[0].stride // weights[place], start, target.span)
            if narrowed[place][0] >= narrowed[place][1]:
                return _nowhere(upper)

    def lowered(digit: SubAxis, place: int | None) -> SubAxis:
        if place is None:
            return digit._replace(stride=0)
        return SubAxis(
            digit.size, digit.stride // weights[place] * targets[place].stride, narrowed.get(place, digit.valid)
        )

    offset = lower.offset + sum(start * target.stride for start, target in zip(starts, targets, strict=True))
    offset -= sum(digit.span[0] * lowered(digit, place).stride for digit, place in moves)
    return StridedMap.of(([lowered(*move) for move in axis] for axis in axes), offset)


def _moves(
    digit: SubAxis, targets: Sequence[SubAxis], weights: Sequence[int]
) -> list[tuple[SubAxis, int | None]] | None:
    """The digit in pieces that each move one of the targets, with that target's place."""
    low, high = digit.span
    if digit.stride == 0 or high - low == 1:
        return [(digit, None)]
    place = next((place for place, weight in enumerate(weights) if weight <= abs(digit.stride)), None)
    if place is None or digit.stride % weights[place]:
        return None
    step, size = abs(digit.stride) // weights[place], targets[place].size
    if (high - low - 1) * step < size:
        return [(digit, place)]
    if place == 0 or size % step or (pieces := digit.split(size // step)) is None:
        return None
    outer = _moves(pieces[0], targets, weights)
    return None if outer is None else [*outer, (pieces[1], place)]


def _within(digit: SubAxis, step: int, start: int, allowed: tuple[int, int]) -> tuple[int, int]:
    """The digit's valid values for which `start + step * (value - first valid one)` is in the allowed range."""
    low, high = digit.span
    near, far = (
        (allowed[0] - start, allowed[1] - 1 - start) if step > 0 else (start - allowed[1] + 1, start - allowed[0])
    )
    return low + max(-(-near // abs(step)), 0), min(low + far // abs(step) + 1, high)
