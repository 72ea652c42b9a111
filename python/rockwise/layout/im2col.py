"""Recognises a tile of one tap of a convolution: a run of the result's pixels, and some channels of what each reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rockwise.layout import expr
from rockwise.layout.expr import Index
from rockwise.layout.maps import Less, Stack, locate, lower_shape, upper_shape
from rockwise.layout.transforms import Merge

_MOST_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # By the number of spatial axes. An offset has as many, and no sign.


class Traversal(NamedTuple):
    """Along a spatial axis, the windows start at `lower`, and then `stride` apart below the size plus `upper`."""

    lower: int
    upper: int
    stride: int

    def length(self, size: Index) -> Index:
        return (size + self.upper - self.lower - 1) // self.stride + 1

    def fits(self, axes: int, most_offset: float = 0) -> bool:
        """Whether TMA can hold it for so many spatial axes."""
        half = 1 << _CORNER_BITS.get(axes, 0) >> 1
        are_near = all(-half <= corner < half for corner in (self.lower, self.upper)) and most_offset < 2 * half
        return are_near and 1 <= self.stride <= _MOST_STRIDE


class Im2col(NamedTuple):
    """Spatial axes run from the innermost one outwards."""

    pixel_axis: int  # Of the tile.
    dims: list[int]  # Of the array: the channels, the spatial axes, and the images.
    traversals: list[Traversal]
    lengths: list[Index]
    pixel: Index  # The first of the tile, among all those of the result.
    channel: Index
    offsets: list[Index]  # Of the tap, within a window.

    def coordinates(self, position: Sequence[Index]) -> list[Index]:
        """Where the window of this element of the tile starts."""
        rest, starts = self.pixel + position[self.pixel_axis], []
        for traversal, length in zip(self.traversals, self.lengths, strict=True):
            starts.append(traversal.lower + rest % length * traversal.stride)
            rest //= length
        return [self.channel + position[1 - self.pixel_axis], *starts, rest]


def find_im2col(stack: Stack) -> Im2col | None:
    """The stack goes from a tile to an array's axes. Its one `Merge` must split the number of the result's pixel."""
    tile = [expr.variable(f"axis {axis}", below=length) for axis, length in enumerate(upper_shape(stack))]
    if 0 in tile or (split := _split_at_merge(stack, tile)) is None:
        return None
    (merged, digits, places), sizes = split, lower_shape(stack)
    zeros = {unknown.name: 0 for unknown in expr.variables(*tile, *digits)}
    pixel, *starts = (expr.bind(index, zeros) for index in (merged, *places))
    if merged - pixel not in tile or not 3 <= len(places) == len(digits) + 1:
        return None
    # The channel and each digit must move along an axis of their own.
    pixel_axis, moves = tile.index(merged - pixel), [x - start for x, start in zip(places, starts, strict=True)]
    steps = [expr.divisor(move) for move in moves]
    units = [move // step if step else 0 for move, step in zip(moves, steps, strict=True)]
    if set(units) != set(wanted := [tile[1 - pixel_axis], *digits]):
        return None
    channels, *spatial, images = dims = list(map(units.index, wanted))
    *lengths, count = digits.values()
    if (steps[channels], steps[images], starts[images], sizes[images]) != (1, 1, 0, count):
        return None
    traversals, offsets = [], []
    for dim, length in zip(spatial, lengths, strict=True):
        if (traversal := _traversal(starts[dim], steps[dim], sizes[dim], length, len(spatial))) is None:
            return None
        traversals.append(traversal)
        offsets.append(starts[dim] - traversal.lower)
    return Im2col(pixel_axis, dims, traversals, lengths, pixel, starts[channels], offsets)


def _split_at_merge(stack: Stack, tile: Sequence[Index]) -> tuple[Index, dict[Index, Index], Sequence[Index]] | None:
    """The index that is split, a new variable and the length for each digit, and the array's coordinates in those.

    Past the last pixel lies another image. So TMA knows that edge and the array's own, and there may be no others.
    """
    merges = [(level, x) for level, layer in enumerate(stack) for x in layer.transforms if isinstance(x, Merge)]
    if len(merges) != 1:
        return None
    ((level, merge),) = merges
    layer, above = stack[level], locate(stack[:level], tile)
    beside = locate((layer,), above.coordinates)
    merged = above.coordinates[[dim.name for dim in layer.upper].index(merge.upper[0])]
    digits = {name: expr.variable(f"digit {name}") for name in reversed(merge.lower)}
    inner = [digits.get(dim.name, index) for dim, index in zip(layer.lower, beside.coordinates, strict=True)]
    below = locate(stack[level + 1 :], inner)
    indices, sizes = (merged, *below.coordinates), (math.prod(merge.parameters), *lower_shape(stack))
    edges = [Less(-1, index) for index in indices] + list(map(Less, indices, sizes))
    if any(condition not in edges for place in (above, beside, below) for condition in place.conditions):
        return None
    return merged, dict(zip(digits.values(), reversed(merge.parameters), strict=True)), below.coordinates


def _traversal(start: Index, stride: int, size: Index, length: Index, axes: int) -> Traversal | None:
    """The length must follow from the size, in a way that does not change at run time."""
    low, high = expr.bounds(start)
    if not (isinstance(low, int) and math.isfinite(high + expr.bounds(length)[0])):
        return None
    furthest = int(low + expr.bounds(length)[0] * stride - expr.bounds(size)[0])  # As the least size shows.
    candidates = (Traversal(low, furthest - x, stride) for x in range(stride))
    return next((x for x in candidates if x.length(size) == length and x.fits(axes, high - low)), None)
