"""Chooses the patch of a depthwise convolution, by the instructions and the cache lines that each result takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rockwise.base.symbolic import Size, divides, example
from rockwise.kernels.convolution.operands import widest_vector
from rockwise.kernels.convolution.patches import Patch
from rockwise.kernels.convolution.windows import pixel_axes, windows_of_phases
from rockwise.kernels.family import Buffer
from rockwise.ops.convolution.contractions import Geometry, thread_vector
from rockwise.targets.archs import CACHE_LINE_BYTES

_LONGEST_SIDE, _MOST_SUMS, _MOST_WEIGHTS, _MOST_PHASES = 16, 64, 72, 4
_MOST_TERMS, _MOST_LOADED = 1024, 160  # Of a step: multiply-adds, and elements of the images.
_LANES = 32


def has_pixels_last(arrays: Sequence[Buffer]) -> bool:
    return any(x.strides[-1] != 1 for x in arrays)


def patches_for(geometry: Geometry, shape: Sequence[Size], arrays: Sequence[Buffer], group: int) -> Iterator[Patch]:
    """All that cover a result (batch, channels, pixels...) exactly. The first array holds the images."""
    (batch, channels, *lengths), is_across = shape, has_pixels_last(arrays)
    widths = [x for x in (1, 2, 4, 8) if group <= x <= thread_vector(arrays[0].dtype) and divides(x, channels)]
    for width in widths:
        most = _most_unrolled_axes(geometry, width * group)
        for unrolled in sorted({most, min(most, 1)}):
            for pixels in _sides(geometry, [batch, *lengths], unrolled):
                patch = with_vector(Patch(geometry, pixels, width, unrolled, is_across, 1), arrays)
                if _fits(patch, group):
                    yield patch
    yield with_vector(Patch(geometry, (1,) * len(shape[1:]), group, 0, is_across, 1), arrays)


def with_vector(patch: Patch, arrays: Sequence[Buffer]) -> Patch:
    """The widest that all the arrays allow."""
    fast, along = (-2, patch.spans[-1].advance) if patch.has_pixels_last else (-1, patch.channels)
    along = math.gcd(along, patch.pixels[-1]) if patch.has_pixels_last and len(arrays) > 1 else along
    return replace(patch, vector=math.gcd(along, *(widest_vector(x, fast) for x in arrays)))


def _most_unrolled_axes(geometry: Geometry, weights: int) -> int:
    """A thread has so many weights for each tap."""
    phases = 1
    for count, axis in enumerate(reversed(geometry.axes)):
        weights, phases = weights * axis.taps, phases * len(windows_of_phases(axis, geometry.is_transposed))
        if weights > _MOST_WEIGHTS or phases > _MOST_PHASES:
            return count
    return len(geometry.axes)


def _sides(geometry: Geometry, lengths: Sequence[Size], unrolled: int) -> Iterator[tuple[int, ...]]:
    """A patch is long only along the last two axes. Along an unrolled one it takes all phases."""
    choices = []
    for number, (axis, length) in enumerate(zip(pixel_axes(geometry), lengths, strict=True), -len(lengths)):
        phases = len(windows_of_phases(axis, geometry.is_transposed))
        counts = [x for x in range(1, _LONGEST_SIDE + 1 if number >= -2 else 2) if divides(x * phases, length)]
        choices.append([x * phases if number >= -unrolled else x for x in counts])
    return itertools.product(*choices)


def _fits(patch: Patch, group: int) -> bool:
    if patch.size > _MOST_SUMS:
        return False
    spans = patch.spans
    terms, loaded = math.prod(len(x.terms) for x in spans), math.prod(x.length for x in spans)
    return terms * patch.channels * group <= _MOST_TERMS and loaded * patch.channels <= _MOST_LOADED


def cheapest(patches: Iterator[Patch], cost: Callable[[Patch], float]) -> list[Patch]:
    return sorted(dict.fromkeys(patches), key=cost)


def cost_of(patch: Patch, element_bytes: int, size: Size) -> float:
    spans = patch.spans
    steps = math.prod(x.taps for x in patch.looped.axes)
    loads = math.prod(x.length for x in spans) * patch.channels / patch.vector
    used = math.prod(len({x.place for x in span.terms}) for span in spans) * patch.channels
    weights = math.prod(patch.taps) * patch.channels
    apart = spans[-1].advance if patch.has_pixels_last else patch.channels
    lines = max(_LANES * apart * element_bytes / CACHE_LINE_BYTES, 1)
    each = loads * (4 + 2 * lines) + used + weights * (4 if patch.has_pixels_last else 1 + 6 / patch.vector)
    threads = example(size) / patch.size
    return (steps * (each + 20) + 100 + 6 * patch.size / patch.vector) / patch.size * max(1, 60000 / threads)
