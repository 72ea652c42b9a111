"""The share of a depthwise convolution that one thread computes: a patch of neighbouring pixels and channels.

The thread reads the box of the images that the patch's windows cover, so its pixels share their reads and weights.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rockwise import lang as rl
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.kernels.convolution.windows import Window, pixel_axes, placed, windows_of_phases
from rockwise.kernels.edges import zeros_of_shape
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked
from rockwise.ops.convolution.contractions import Axis, Geometry


class Products(NamedTuple):
    """What some registers of the accumulator gain."""

    registers: tuple[int, ...]
    a: rl.Tile
    b: rl.Tile
    exists: rl.Tile | None = None  # The others are left out, since 0 times an infinity would be NaN.


class Term(NamedTuple):
    """Along one axis, this tap of this pixel of the patch reads this place of the box."""

    pixel: int
    tap: int
    place: int


class Span(NamedTuple):
    """What a patch reads along one axis, in one step."""

    terms: list[Term]
    start: int  # Of the box, from the pixel that the patch's number and the step name.
    length: int
    advance: int  # From one patch's box to the next one's.


@functools.lru_cache(maxsize=1024)
def _span(axis: Axis, pixels: int, vector: int, is_transposed: bool, is_unrolled: bool) -> Span:
    """The box is made of whole vectors."""
    windows = windows_of_phases(axis, is_transposed)
    windows = windows if is_unrolled else [windows[0]._replace(taps=1, start=0, first_weight=0)]
    count = pixels // len(windows)
    terms = [
        Term(pixel * len(windows) + phase, window.weight_of(tap), pixel * window.stride + window.shift_of(tap))
        for phase, window in enumerate(windows)
        for pixel, tap in itertools.product(range(count), range(window.taps))
    ]
    start, last = (pick(x.place for x in terms) // vector * vector for pick in (min, max))
    terms = [x._replace(place=x.place - start) for x in terms]
    return Span(terms, start, last + vector - start, count * windows[0].stride)


@dataclass(frozen=True)
class Patch:
    geometry: Geometry
    pixels: tuple[int, ...]  # Along the batch and each spatial axis.
    channels: int
    unrolled_axes: int  # A step takes all the taps and phases of so many last axes, and one of each other.
    has_pixels_last: bool  # Whether the images do.
    stores_pixels_last: bool
    vector: int = 1  # The elements of an aligned load.

    @property
    def size(self) -> int:
        return math.prod(self.pixels) * self.channels

    @property
    def in_result(self) -> Patch:
        """The same pixels and channels, in the order in which they are stored."""
        return replace(self, has_pixels_last=self.stores_pixels_last)

    @property
    def looped(self) -> Geometry:
        """What is left to the steps and the batches."""
        axes = self.geometry.axes
        return self.geometry._replace(axes=(*axes[: len(axes) - self.unrolled_axes], *[Axis()] * self.unrolled_axes))

    @property
    def taps(self) -> list[int]:
        """Of a step, along each axis."""
        return [axis.taps if self.is_unrolled(number) else 1 for number, axis in enumerate(pixel_axes(self.geometry))]

    def is_unrolled(self, axis: int) -> bool:
        return axis >= len(self.pixels) - self.unrolled_axes

    @functools.cached_property
    def spans(self) -> list[Span]:
        vectors = [*[1] * len(self.geometry.axes), self.vector if self.has_pixels_last else 1]
        axes = enumerate(zip(pixel_axes(self.geometry), self.pixels, vectors, strict=True))
        return [_span(*each, self.geometry.is_transposed, self.is_unrolled(number)) for number, each in axes]

    def in_memory_order(self, pixels: Sequence[Any], channels: Any, batch_axes: int = 0) -> list[Any]:
        """With the channels last, or else after so many axes."""
        place = batch_axes if self.has_pixels_last else len(pixels)
        return [*pixels[:place], channels, *pixels[place:]]

    def registers_of(self, pixels: Sequence[int]) -> np.ndarray:
        """By pixel and channel, the registers in which a thread holds such a box."""
        numbers = np.arange(math.prod(pixels) * self.channels).reshape(self.in_memory_order(pixels, self.channels))
        return np.moveaxis(numbers, 0, -1) if self.has_pixels_last else numbers

    def lines(self) -> Iterator[list[Term]]:
        """The terms along all axes but the last. Those that read one line of the box follow each other."""
        terms = itertools.product(*(span.terms for span in self.spans[:-1]))
        return map(list, sorted(terms, key=lambda line: [x.place for x in line]))


@dataclass(frozen=True)
class BlockOfPatches:
    """Consecutive patches, and for each so many threads side by side along the channels."""

    patch: Patch
    counts: Mapping[str, Any]  # The digits of a patch's number. Some count patches along an axis, and one the channels.
    first: Any
    channel: Any
    threads: tuple[int, int]

    def layout(self, pixels: Sequence[int]) -> Distribution:
        """Of a tile (patch, pixels..., channel)."""
        (patches, across), channels, axes = self.threads, self.patch.channels, list(range(1, len(pixels) + 1))
        shape, along = (patches, *pixels, across * channels), (patches, *[1] * len(pixels), across)
        order = self.patch.in_memory_order([0, *axes], len(shape) - 1)
        return Distribution(blocked(shape, patches * across, along, (1, *pixels, channels), order, order))

    def load(self, array: rl.View, boxes: Sequence[tuple[Any, int, int]], padding: int = 0) -> rl.Tile:
        """Each axis but the channels has the start of the first patch's box, a length, and an advance."""
        layout = self.layout([length for _, length, _ in boxes])
        places = {f"at{axis}": length for axis, length in enumerate(layout.shape[1:])}
        builder = TopDownBuilder(patch=math.prod(self.counts.values()), **places).merge("patch", **self.counts).below()
        steps = [{f"patch{axis}": advance} for axis, (*_, advance) in enumerate(boxes)]
        steps = [{name: x for name, x in step.items() if x} for step in steps]
        steps.append({"channels": self.patch.channels} if "channels" in self.counts else {})
        steps[0] |= {name: 0 for name in self.counts if not any(name in step for step in steps)}
        starts = [*(start for start, *_ in boxes), self.channel]
        view = placed(array, builder, [(x, y | {z: 1}) for x, y, z in zip(starts, steps, places, strict=True)])
        tile = rl.load(view.tile((self.first, *[0] * len(places)), layout.shape), layout=layout, padding=padding)
        return tile.astype(accumulator_dtype(array.dtype)) if array.dtype.bits < 32 else tile

    def load_images(self, images: rl.View, windows: Sequence[Window], taps: Sequence[Any]) -> rl.Tile:
        """For the step that has these taps of the looped axes."""
        return self.load(images, self._boxes(windows, taps))

    def inside_images(
        self, images: rl.View, windows: Sequence[Window], taps: Sequence[Any], overhangs: Sequence[int | None]
    ) -> rl.Tile:
        """Where `load_images` finds no padding. Each flag takes a predicate, so only a box's rim has any.

        Along each axis, a phase of the result is at most its overhang longer than the images.
        """
        zeros, boxes = zeros_of_shape(images.shape), self._boxes(windows, taps)
        inside = rl.full(self.layout([length for _, length, _ in boxes]), True, dtypes.bool_)
        for axis, ((start, _, advance), overhang) in enumerate(zip(boxes, overhangs, strict=True)):
            line = [box if each == axis else (0, 1, 0) for each, box in enumerate(boxes)]
            flags = self.load(zeros, line, padding=-1) == 0
            if isinstance(start, int) and overhang is not None:
                places = rl.coordinates(flags, axis + 1, dtypes.i32) + start
                flags |= (places >= 0) & (places < advance - overhang)
            inside &= flags
        return inside

    def _boxes(self, windows: Sequence[Window], taps: Sequence[Any]) -> list[tuple[Any, int, int]]:
        taps = [0 if self.patch.is_unrolled(axis) else tap for axis, tap in enumerate(taps)]
        found = zip(self.patch.spans, windows, taps, strict=True)
        return [(x.start + window.shift_of(tap), x.length, x.advance) for x, window, tap in found]


def picked(tile: rl.Tile, registers: Iterable[np.ndarray]) -> rl.Tile:
    return tile.registers(np.concatenate(list(registers)).tolist())


@dataclass(frozen=True)
class MultiplyAdds:
    dtype: DType

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.dtype)

    def add(self, accumulator: rl.Tile, tiles: Sequence[Products]) -> None:
        """The sets of registers are equally long, and either equal or disjoint."""
        sums: dict[tuple[int, ...], rl.Tile] = {}
        for registers, a, b, exists in tiles:
            old = sums[registers] if registers in sums else accumulator.registers(registers)
            new = rl.fma(a, b, old) if self.dtype.is_float else old + a * b
            sums[registers] = new if exists is None else rl.where(exists, new, old)
        count, length = accumulator.layout.registers, len(tiles[0].registers)
        others = sorted(set(range(count)).difference(*sums))  # Phases that no tap reaches.
        for start in range(0, len(others), length):
            registers = tuple(others[start : start + length])
            sums[registers] = accumulator.registers(registers)
        order = np.argsort([x for registers in sums for x in registers]).tolist()
        accumulator.assign(rl.concat(list(sums.values()), 1).registers(order).reinterpret(accumulator.layout))
