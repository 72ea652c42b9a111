"""Ranks the patches of a depthwise convolution, by the instructions and the cache lines that each result takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rockwise.base.symbolic import Size, divides, size_class
from rockwise.kernels.convolution.operands import widest_vector
from rockwise.kernels.convolution.patches import Patch
from rockwise.kernels.convolution.windows import pixel_axes, windows_of_phases
from rockwise.kernels.edges import LANES
from rockwise.kernels.family import Buffer
from rockwise.kernels.gemm.long_sums import MOST_SUMS
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.convolution.contractions import Geometry, thread_vector
from rockwise.targets.archs import CACHE_LINE_BYTES

_LONGEST_SIDE, _MOST_PHASES = 20, 4
_MOST_WEIGHTS = 72
_MOST_TERMS, _MOST_READ, _LARGEST_BOX = 1024, 160, 400  # Of a step: multiply-adds, and elements of the images.
_LARGE = 1 << 24  # What a symbolic count of results counts as.

# What each of these costs, in multiply-adds. They are fitted to timings on an H200.
_LOAD, _LINE, _WEIGHT_LOAD, _STORE, _BYTE_FROM_L2, _STEP, _THREAD = 5, 8, 4, 9, 0.5, 280, 40
# Each of these doubles the time, since too few loads are then in flight. A gradient's loop is hurt sooner.
_FEW_THREADS, _MANY_REGISTERS, _MANY_IN_A_GRADIENT = 10000, 250, 160


class PatchOperands(NamedTuple):
    """The arrays of which a thread reads a box."""

    images: Buffer
    grad: Buffer | None = None  # Of the result, which only the gradient of the weights reads.

    @property
    def buffers(self) -> list[Buffer]:
        return [x for x in self if x is not None]

    @property
    def has_pixels_last(self) -> bool:
        return any(x.strides[-1] != 1 for x in self.buffers)


def ranked_patches(
    geometry: Geometry, shape: Sequence[Size], operands: PatchOperands, group: int, stores_pixels_last: bool
) -> list[Patch]:
    """Those that cover a result (batch, channels, pixels...) exactly, the cheapest first.

    A group has so many channels.
    """
    (batch, channels, *lengths), is_across, dtype = shape, operands.has_pixels_last, operands.images.dtype
    patches = [
        with_vector(Patch(geometry, pixels, width, unrolled, is_across, stores_pixels_last), operands)
        for width in (1, 2, 4, 8)
        if width == group or (group < width <= thread_vector(dtype) and divides(width, channels))
        for unrolled in range(_most_unrolled_axes(geometry, width * group) + 1)
        for pixels in _sides(geometry, [batch, *lengths], unrolled)
        if math.prod(pixels) * width <= MOST_SUMS  # With more, a long sum would have its tile halved.
    ]
    size, many = size_class(math.prod(shape), [_LARGE]), _MANY_IN_A_GRADIENT if operands.grad else _MANY_REGISTERS

    def time(patch: Patch) -> float:
        crowding = 1 + (registers_needed(patch, dtype.bytes, group) / many) ** 2
        return _cost(patch, group, dtype.bytes) * crowding * (1 / patch.size + _FEW_THREADS / size)

    return sorted((x for x in patches if _fits(x, group)), key=time)


def with_vector(patch: Patch, operands: PatchOperands) -> Patch:
    """The widest that all the operands allow. Only the images have a box that is larger than the patch."""
    fast, along = (-2, patch.spans[-1].advance) if patch.has_pixels_last else (-1, patch.channels)
    along = math.gcd(along, patch.pixels[-1]) if patch.has_pixels_last and operands.grad else along
    return replace(patch, vector=math.gcd(along, *(widest_vector(x, fast) for x in operands.buffers)))


def registers_needed(patch: Patch, element_bytes: int, group: int = 1) -> float:
    """About how many a thread needs for what it loads and sums."""
    return patch.size + _elements_read(patch) * element_bytes / 4 + math.prod(patch.taps) * patch.channels * group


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
        phases, most = len(windows_of_phases(axis, geometry.is_transposed)), _LONGEST_SIDE if number >= -2 else 1
        counts = [x for x in range(1, most + 1) if x == 1 or divides(x * phases, length)]
        choices.append([x * phases if number >= -unrolled else x for x in counts])
    return itertools.product(*choices)


def _terms(patch: Patch, group: int) -> int:
    return math.prod(len(span.terms) for span in patch.spans) * patch.channels * group


def _box(patch: Patch) -> int:
    return math.prod(span.length for span in patch.spans) * patch.channels


def _elements_read(patch: Patch) -> int:
    return math.prod(len({x.place for x in span.terms}) for span in patch.spans) * patch.channels


def _fits(patch: Patch, group: int) -> bool:
    return _terms(patch, group) <= _MOST_TERMS and _elements_read(patch) <= _MOST_READ and _box(patch) <= _LARGEST_BOX


def _cost(patch: Patch, group: int, element_bytes: int) -> float:
    """Of one thread."""
    *others, last = patch.spans
    apart = last.advance if patch.has_pixels_last else patch.channels  # From one lane's load to the next one's.
    load = _LOAD + _LINE * max(LANES * apart * element_bytes / CACHE_LINE_BYTES, 1)
    weights = math.prod(patch.taps) * patch.channels * group / (1 if patch.has_pixels_last else patch.vector)
    fetched = math.prod(x.length / x.advance for x in others) * patch.size * element_bytes
    step = _terms(patch, group) + _elements_read(patch) * (element_bytes < 4) + _box(patch) / patch.vector * load
    step += weights * _WEIGHT_LOAD + fetched * _BYTE_FROM_L2 + _STEP
    steps = math.prod(x.taps / (x.stride if patch.geometry.is_transposed else 1) for x in patch.looped.axes)
    run = patch.pixels[-1] if patch.stores_pixels_last else patch.channels
    store = _STORE + _LINE * LANES * (patch.stores_pixels_last != patch.has_pixels_last)  # Each lane has a line then.
    return steps * step + patch.size / math.gcd(run, CHUNK_BYTES // element_bytes) * store + _THREAD
