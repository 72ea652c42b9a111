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
    """The stack goes from a tile to an array's axes. A `Merge` in it has to split the pixel into those of the result."""
    tile = [expr.variable(f"axis {axis}", below=length) for axis, length in enumerate(upper_shape(stack))]
    merges = [(level, x) for level, layer in enumerate(stack) for x in layer.transforms if isinstance(x, Merge)]
    if len(merges) != 1 or len(tile) != 2 or 0 in tile:
        return None
    (level, merge), sizes = merges[0], lower_shape(stack)
    layer, above = stack[level], locate(stack[:level], tile)
    merged, total = next(
        (x, dim.size) for x, dim in zip(above.coordinates, layer.upper, strict=True) if dim.name in merge.upper
    )
    digits = {name: expr.variable(f"digit {name}") for name in reversed(merge.lower)}
    beside = locate((layer,), above.coordinates)
    below = locate(
        stack[level + 1 :], [digits.get(dim.name, x) for dim, x in zip(layer.lower, beside.coordinates, strict=True)]
    )
    places, zeros = below.coordinates, {x.name: 0 for x in expr.variables(*tile, *digits.values())}
    # Past the last pixel lies another image, so TMA needs no edges but the array's own.
    edges = [Less(-1, x) for x in (merged, *places)] + list(map(Less, (merged, *places), (total, *sizes)))
    if len(places) != len(digits) + 1 or any(
        x not in edges for each in (above, beside, below) for x in each.conditions
    ):
        return None
    pixel, *starts = (expr.bind(x, zeros) for x in (merged, *places))
    if merged - pixel not in tile:
        return None
    pixel_axis, moves = tile.index(merged - pixel), [x - start for x, start in zip(places, starts, strict=True)]
    steps = [
        (dim, step)
        for x in (tile[1 - pixel_axis], *digits.values())
        for dim, move in enumerate(moves)
        if (step := expr.divisor(move)) and move == step * x
    ]
    if len(steps) != len(places):
        return None
    (channels, channel_step), *spatial, (images, image_step) = steps
    count, *lengths = merge.parameters
    if (channel_step, image_step, starts[images], sizes[images]) != (1, 1, 0, count) or not spatial:
        return None
    traversals = [
        _traversal(starts[dim], step, sizes[dim], length, len(spatial))
        for (dim, step), length in zip(spatial, lengths[::-1], strict=True)
    ]
    if len(found := [x for x in traversals if x]) != len(spatial):
        return None
    offsets = [starts[dim] - x.lower for (dim, _), x in zip(spatial, found, strict=True)]
    return Im2col(pixel_axis, [dim for dim, _ in steps], found, lengths[::-1], pixel, starts[channels], offsets)


def _traversal(start: Index, stride: int, size: Index, length: Index, axes: int) -> Traversal | None:
    """The length must follow from the size, in a way that does not change at run time."""
    low, high = expr.bounds(start)
    if not (isinstance(low, int) and math.isfinite(high + expr.bounds(length)[0])):
        return None
    furthest = int(low + expr.bounds(length)[0] * stride - expr.bounds(size)[0])  # As the least size shows.
    candidates = (Traversal(low, furthest - x, stride) for x in range(stride))
    return next((x for x in candidates if x.length(size) == length and x.fits(axes, high - low)), None)
