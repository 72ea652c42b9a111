"""The convolution in which each channel has weights of its own. No product is shared, so it needs no matrix cores.

The threads read each tap straight into registers. Neighbouring pixels read the same lines, and find them in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.base.symbolic import ceil_div, example
from rockwise.kernels.convolution import windows as geometries
from rockwise.kernels.convolution.loads import length_names
from rockwise.kernels.convolution.results import Result
from rockwise.kernels.gemm.body import AccumulatorUpdate, Place, TileReader
from rockwise.kernels.gemm.contraction import (
    ContractionFamily,
    ContractionLoads,
    ContractionProblem,
    Plan,
    positive_size,
)
from rockwise.kernels.gemm.key import GemmKey
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import CHUNK_BYTES, along_lines
from rockwise.ops.convolution.products import DEPTHWISE_CONVOLUTION, Geometry
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_THREADS, _MOST_UNROLLED = 128, 7
_VECTORS_ACROSS = (16, 8, 4, 2)  # Of channels, in a tile.
_PIXELS_OF_A_THREAD = (4, 2, 8)
_MOST_PADDING = 1.15
_CHANNELS_OF_A_THREAD = 8  # Where the pixels are contiguous. The channels then share each pixel's mask.


class DepthwiseFamily(ContractionFamily):
    name, ops = "depthwise_convolution", (DEPTHWISE_CONVOLUTION,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        (taps, channels), dtype = problem.operands[1].shape, problem.operands[1].dtype
        sizes = channels, math.prod(problem.shape) // channels, 1, taps
        return GemmKey.of(sizes, dtype, problem.result_dtype, "mk", "nk", None)

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        return next(iter(self.configs(problem, target)))

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        images = problem.operands[0]
        channels, vector = example(images.shape[-1]), CHUNK_BYTES // max(images.dtype.bytes, 2)
        if _has_pixels_last(problem):
            tiles = [(_CHANNELS_OF_A_THREAD, _THREADS * count) for count in (2, 1, 4)]
        else:
            widths = [count * vector for count in _VECTORS_ACROSS]
            widths.sort(key=lambda width: max(ceil_div(channels, width) * width / channels, _MOST_PADDING))
            tiles = [(_THREADS * vector * count // width, width) for width in widths for count in _PIXELS_OF_A_THREAD]
        fields: dict[str, Any] = {"block_k": 1, "threads": _THREADS, "stages": 1, "instruction": "fma"}
        return [GemmConfig(block_m=m, block_n=n, **fields) for m, n in tiles]

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (images, weights), has_pixels_last = problem.operands, _has_pixels_last(problem)
        result, rank = Result(problem.shape, problem.attrs, 1), len(images.shape) - 1
        axes = (None, None) if has_pixels_last else (rank, 1)
        shapes = (*(f"size{axis}" for axis in range(rank)), "channels"), (str(weights.shape[0]), "channels")
        operands = [
            (Operand(name, buffer.dtype.name, shape, contiguous_axis=axis), buffer)
            for name, buffer, shape, axis in zip(("images", "weights"), (images, weights), shapes, axes, strict=True)
        ]
        loads = _Loads(images.dtype, None, problem.attrs, has_pixels_last)
        return Plan(loads, result.arrangement(None, has_pixels_last), operands, result.sizes)


def _has_pixels_last(problem: ContractionProblem) -> bool:
    return any(x.strides[-1] != 1 for x in problem.operands)


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    geometry: Geometry
    has_pixels_last: bool

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _Reader(self, builder)

    def update(self) -> AccumulatorUpdate:
        return _MultiplyAdd(self.dtype, 1 if self.has_pixels_last else CHUNK_BYTES // max(self.dtype.bytes, 2))

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        return config


class _Reader(TileReader):
    """A step takes all the taps along the last axis, if those are few and the same in every phase."""

    def __init__(self, loads: _Loads, builder: ModuleBuilder) -> None:
        self._loads, self._images, self._weights = loads, builder.operand("images"), builder.operand("weights")
        self._lengths = [positive_size(builder, name) for name in length_names(loads.geometry)]

    def place(self, origin: tuple[Any, ...]) -> Place:
        _, windows = geometries.group_and_windows(self._loads.geometry, origin[0])
        last = windows[-1].taps
        unrolled = last if isinstance(last, int) and 0 < last <= _MOST_UNROLLED else 1
        steps = math.prod(window.taps for window in windows[:-1]) * (last // unrolled)
        return Place(origin, steps, source=(windows, unrolled))

    def load(self, accumulator: rl.Tile, place: Place, step: Any) -> Sequence[Any]:
        (windows, unrolled), way = place.source, -1 if self._loads.has_pixels_last else 1
        (pixel, channel), (pixels, channels) = place.origin[1:][::way], accumulator.shape[::way]
        *counts, last = geometries.tap_counts(windows[1:])
        *taps, first = geometries.digits(step, [*counts, last // unrolled])
        rank = len(windows)
        images = geometries.by_pixel_and_tap(self._images, windows, self._lengths)
        images, pairs = images.permute(*range(1, rank + 1), 0, rank + 1), []
        for each in range(unrolled):
            tap = [0, *taps, each if unrolled > 1 else first]
            weight = geometries.weight_position(self._loads.geometry, windows, tap)
            views = (
                images.tile((*tap, pixel, channel), (pixels, channels)),
                self._weights.tile((weight, channel), (1, channels)),
            )
            pairs.append([rl.load(view.T if way < 0 else view, like=accumulator) for view in views])
        return pairs


@dataclass(frozen=True)
class _MultiplyAdd:
    dtype: DType
    vector: int

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.dtype)

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Tile:
        layout = along_lines((config.block_m, config.block_n), config.threads, 1, self.vector)
        return rl.full(Distribution(layout), 0, self.accumulator_dtype)

    def add(self, accumulator: rl.Tile, tiles: Sequence[Any]) -> None:
        for pair in tiles:
            pixels, weights = (tile.astype(accumulator.dtype) for tile in pair)
            is_float = self.dtype.is_float
            accumulator.assign(rl.fma(pixels, weights, accumulator) if is_float else accumulator + pixels * weights)
