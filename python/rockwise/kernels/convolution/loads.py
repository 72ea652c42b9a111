"""How the main loop reads the operands of a convolution, or of the gradient of its images.

A tile's pixels are any run of all the pixels, which the threads gather. Or they lie on a line along one axis, such as
the batch. Each tap of such a tile is then a plain box of the images, which TMA loads, with zeros for the padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.kernels.convolution import windows as geometries
from rockwise.kernels.convolution.windows import Window, as_matrix, digits
from rockwise.kernels.gemm.body import Place, TileReader, prefetched
from rockwise.kernels.gemm.contraction import ContractionLoads, positive_size
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.ops.convolution.products import Geometry


def length_names(geometry: Geometry) -> list[str]:
    """The sizes that say how many pixels one phase of the result has along each axis."""
    return [f"length{axis}" for axis in range(len(geometry.axes) + 1)]


def of_group(images: rl.View, group: Any) -> rl.View:
    return images[(slice(None),) * (len(images.shape) - 2) + (group,)]


def box(images: rl.View, line: int, origin: Sequence[Any], shape: Sequence[int]) -> rl.View:
    """A tile along one axis of pixels, and the channels."""
    *others, channels = (axis for axis in range(len(origin)) if axis != line)
    order = [*others, line, channels]
    return images.permute(*order).tile([origin[axis] for axis in order], shape)


@dataclass(frozen=True)
class ConvolutionLoads(ContractionLoads):
    geometry: Geometry
    line: int | None  # The axis along which a tile's pixels lie, if they do.
    has_pixels_last: bool  # Whether the result does. The pixels are then the GEMM's columns, and not its rows.

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return (_Gathering if self.line is None else _AlongLines)(self, builder, config)


class _Reader(TileReader):
    def __init__(self, loads: ConvolutionLoads, builder: ModuleBuilder, config: GemmConfig) -> None:
        self._loads, self._geometry, self._config = loads, loads.geometry, config
        self._images, self._weights = builder.operand("images"), builder.operand("weights")
        self._lengths = [positive_size(builder, name) for name in length_names(loads.geometry)]
        self._pixels, self._results = self._ordered(config.block_m, config.block_n)

    def _ordered(self, first: Any, second: Any) -> tuple[Any, Any]:
        """From the GEMM's row and column to the pixel and the channel, or back."""
        return (second, first) if self._loads.has_pixels_last else (first, second)

    def _prefetched(self, accumulator: rl.Accumulator, pixels: rl.View, weights: rl.View) -> Sequence[rl.View]:
        a, b = self._ordered(pixels, weights)
        return prefetched(self._config, accumulator, a, b.T)


class _Gathering(_Reader):
    def place(self, origin: tuple[Any, ...]) -> Place:
        group, windows = geometries.group_and_windows(self._geometry, origin[0])
        images = geometries.by_pixel_and_tap(of_group(self._images, group), windows, self._lengths)
        weights = self._weights[group]
        weights = geometries.by_tap(weights, self._geometry, windows) if self._geometry.is_transposed else weights
        k = math.prod(window.taps for window in windows) * self._images.shape[-1]
        return Place(origin, rl.ceil_div(k, self._config.block_k), source=(as_matrix(images), as_matrix(weights)))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        (images, weights), (pixel, result), depth = place.source, self._ordered(*place.origin[1:]), self._config.block_k
        images = images.tile((pixel, step * depth), (self._pixels, depth))
        return self._prefetched(accumulator, images, weights.tile((result, step * depth), (self._results, depth)))


class _AlongLines(_Reader):
    """The result has a batch for each line. The tiles see all lines end to end, so a cluster shares its weights."""

    def __init__(self, loads: ConvolutionLoads, builder: ModuleBuilder, config: GemmConfig) -> None:
        super().__init__(loads, builder, config)
        assert loads.line is not None
        self._line, self._others = loads.line, self._lengths[: loads.line] + self._lengths[loads.line + 1 :]
        self._tiles_of_a_line = rl.ceil_div(self._lengths[loads.line], self._pixels)
        self._batches = self._weights.shape[0] * math.prod(geometries.phase_counts(loads.geometry))
        self._steps_of_a_tap = rl.ceil_div(self._images.shape[-1], config.block_k)

    def covered(self, shape: Sequence[Any]) -> Sequence[Any]:
        pixels = math.prod(self._others) * self._tiles_of_a_line * self._pixels
        return self._batches, *self._ordered(pixels, self._weights.shape[1])

    def place(self, origin: tuple[Any, ...]) -> Place:
        batch, (pixel, result) = origin[0], self._ordered(*origin[1:])
        line, tile = digits(pixel // self._pixels, [None, self._tiles_of_a_line])
        group, windows = geometries.group_and_windows(self._geometry, batch)
        (first := digits(line, self._others)).insert(self._line, tile * self._pixels)
        corner = [x * window.stride + window.start for x, window in zip(first, windows, strict=True)]
        steps = math.prod(window.taps for window in windows) * self._steps_of_a_tap
        in_result = line * self._batches + batch, *self._ordered(tile * self._pixels, result)
        return Place(in_result, steps, source=(group, windows, corner, result))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        windows: Sequence[Window]
        (group, windows, corner, result), depth = place.source, self._config.block_k
        *taps, part = digits(step, [*geometries.tap_counts(windows[1:]), self._steps_of_a_tap])
        pixel = [x + tap * window.dilation for x, tap, window in zip(corner, [0, *taps], windows, strict=True)]
        images = box(self._images, self._line, (*pixel, group, part * depth), (self._pixels, depth))
        weight = geometries.weight_position(self._geometry, windows, [0, *taps])
        weights = box(self._weights, 1, (group, result, weight, part * depth), (self._results, depth))
        return self._prefetched(accumulator, images, weights)
