"""The convolution whose groups have one channel, or a few. Matrix cores would mostly multiply padding, so it uses none.

The threads read their taps straight into registers. Each holds a run of neighbouring pixels, which share their reads.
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
from rockwise.kernels.convolution.small_groups import configs_for_groups, plan_for_groups
from rockwise.kernels.convolution.windows import Window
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
from rockwise.layout.tiles import along_lines, blocked
from rockwise.ops.convolution.products import DEPTHWISE_CONVOLUTION, Geometry, thread_vector
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch

_THREADS, _MOST_UNROLLED, _MOST_UNROLLED_WEIGHTS = 128, 7, 24
_BLOCKS_WITH_GROUPS = 3  # On a multiprocessor. Left alone, ptxas would take so many registers that only two fit.
_VECTORS_ACROSS = (16, 8, 4, 2)  # Of channels, in a tile.
_PIXELS_OF_A_THREAD = (4, 7, 5, 3, 2, 8)
_MOST_READS = 10  # Of a run, in one step.
_MOST_PADDING = 1.15
_CHANNELS_OF_A_THREAD = 8  # Where the pixels are contiguous. The channels then share each pixel's mask.


class DepthwiseFamily(ContractionFamily):
    name, ops = "depthwise_convolution", (DEPTHWISE_CONVOLUTION,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        (taps, group, channels), dtype = problem.operands[1].shape, problem.operands[1].dtype
        sizes = channels // group, math.prod(problem.shape) // channels, group, taps * group
        return GemmKey.of(sizes, dtype, problem.result_dtype, "mk", "nk", None)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        if found := configs_for_groups(problem, target.arch):
            return found
        images = problem.operands[0]
        channels, vector = example(images.shape[-1]), thread_vector(images.dtype)
        if _has_pixels_last(problem):
            tiles = [(_CHANNELS_OF_A_THREAD, _THREADS * count) for count in (2, 1, 4)]
        else:
            widths = [count * vector for count in _VECTORS_ACROSS]
            widths.sort(key=lambda width: max(ceil_div(channels, width) * width / channels, _MOST_PADDING))
            counts = sorted(_PIXELS_OF_A_THREAD, key=lambda count: _preference(problem, count), reverse=True)
            tiles = [(_THREADS * vector * count // width, width) for width in widths for count in counts]
        fields: dict[str, Any] = {"block_k": 1, "threads": _THREADS, "stages": 1, "instruction": "fma"}
        fields["occupancy"] = _BLOCKS_WITH_GROUPS if problem.operands[1].shape[1] > 1 else 1
        return [GemmConfig(block_m=m, block_n=n, **fields) for m, n in tiles]

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (images, weights), has_pixels_last = problem.operands, _has_pixels_last(problem)
        result, rank = Result(problem.shape, problem.attrs, 1), len(images.shape) - 1
        axes = (None, None) if has_pixels_last else (rank, 2)
        shapes = (*(f"size{axis}" for axis in range(rank)), "channels"), (*map(str, weights.shape[:2]), "channels")
        operands = [
            (Operand(name, buffer.dtype.name, shape, contiguous_axis=axis), buffer)
            for name, buffer, shape, axis in zip(("images", "weights"), (images, weights), shapes, axes, strict=True)
        ]
        if config.block_k > 1:
            return plan_for_groups(problem, config, operands)
        count = _pixels_of_a_thread(config, images.dtype)
        run = count if not has_pixels_last and _fills_lines(problem, count) else 1
        loads = _Loads(images.dtype, None, problem.attrs, has_pixels_last, run)
        return Plan(loads, result.arrangement(None, has_pixels_last), operands, result.sizes)


def _has_pixels_last(problem: ContractionProblem) -> bool:
    return any(x.strides[-1] != 1 for x in problem.operands)


def _fills_lines(problem: ContractionProblem, run: int) -> bool:
    """Whether runs of so many pixels stay within the result's lines along the last axis."""
    length = Result(problem.shape, problem.attrs, 1).lengths[-1]
    return isinstance(length, int) and length % run == 0


def _preference(problem: ContractionProblem, run: int) -> int:
    """A longer run shares more reads, as long as the registers hold them all."""
    last, group = problem.attrs.axes[-1], problem.operands[1].shape[1]
    is_held = last.taps * group <= _MOST_UNROLLED_WEIGHTS and (run - 1) * last.stride + last.extent <= _MOST_READS
    return 0 if not _fills_lines(problem, run) else run if is_held and run >= _PIXELS_OF_A_THREAD[0] else 1


def _pixels_of_a_thread(config: GemmConfig, dtype: DType) -> int:
    return config.block_m * config.block_n // (config.threads * thread_vector(dtype))


def _in_runs(config: GemmConfig, dtype: DType, run: int = 1) -> Distribution:
    """With the channels last. With a `run`, that of a tile that has one pixel for each run."""
    pixels, vector = _pixels_of_a_thread(config, dtype), thread_vector(dtype)
    along = config.block_m // pixels, config.block_n // vector
    return Distribution(
        blocked((config.block_m // run, config.block_n), config.threads, along, (pixels // run, vector))
    )


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    geometry: Geometry
    has_pixels_last: bool
    run: int  # The pixels of a thread, if they are sure to lie on one line. Otherwise 1.

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _Reader(self, builder, config)

    def update(self) -> AccumulatorUpdate:
        return _MultiplyAdd(self.dtype, self.has_pixels_last)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        return config


class _Reader(TileReader):
    """A step takes all the taps along the last axis, if those are few and the same in every phase."""

    def __init__(self, loads: _Loads, builder: ModuleBuilder, config: GemmConfig) -> None:
        self._loads, self._images, self._weights = loads, builder.operand("images"), builder.operand("weights")
        self._lengths = [positive_size(builder, name) for name in length_names(loads.geometry)]
        self._config, self._group = config, self._weights.shape[1]

    def place(self, origin: tuple[Any, ...]) -> Place:
        _, windows = geometries.group_and_windows(self._loads.geometry, origin[0])
        last, most = windows[-1].taps, min(_MOST_UNROLLED, _MOST_UNROLLED_WEIGHTS // self._group)
        unrolled = last if isinstance(last, int) and 0 < last <= most else 1
        steps = math.prod(window.taps for window in windows[:-1]) * (last // unrolled)
        return Place(origin, steps, source=(windows, unrolled))

    def load(self, accumulator: rl.Tile, place: Place, step: Any) -> Sequence[Any]:
        (windows, unrolled), way = place.source, -1 if self._loads.has_pixels_last else 1
        (pixel, channel), channels = place.origin[1:][::way], accumulator.shape[::way][1]
        *counts, last = geometries.tap_counts(windows[1:])
        *others, first = geometries.digits(step, [*counts, last // unrolled])
        taps = [[0, *others, each] for each in (range(unrolled) if unrolled > 1 else [first])]
        read = self._by_runs if unrolled > 1 and self._loads.run > 1 else self._by_taps
        pairs = []
        for tap, pixels in zip(taps, read(accumulator, windows, taps, pixel, channel), strict=True):
            position = geometries.weight_position(self._loads.geometry, windows, tap)
            for member in range(self._group):
                view = self._weights.tile((position, member, channel), (1, channels))
                pairs.append((self._spread(pixels, member), rl.load(view.T if way < 0 else view, like=accumulator)))
        return pairs

    def _by_taps(
        self, accumulator: rl.Tile, windows: Sequence[Window], taps: Sequence[Sequence[Any]], pixel: Any, channel: Any
    ) -> list[rl.Tile]:
        """What the tile's pixels read at each of these taps."""
        images = geometries.by_tap_and_pixel(self._images, windows, self._lengths)
        way = -1 if self._loads.has_pixels_last else 1
        views = (images.tile((*tap, pixel, channel), accumulator.shape[::way]) for tap in taps)
        return [rl.load(view.T if way < 0 else view, like=accumulator).astype(accumulator.dtype) for view in views]

    def _by_runs(
        self, accumulator: rl.Tile, windows: Sequence[Window], taps: Sequence[Sequence[Any]], pixel: Any, channel: Any
    ) -> list[rl.Tile]:
        """Likewise. Each run is one pixel of a wider window, so a thread reads nothing twice."""
        (*others, last), (*lengths, length), run = windows, self._lengths, self._loads.run
        places = [[x * last.stride + tap[-1] * last.dilation for x in range(run)] for tap in taps]
        wide = last._replace(taps=places[-1][-1] + 1, stride=run * last.stride, dilation=1)
        images = geometries.by_tap_and_pixel(self._images, [*others, wide], [*lengths, rl.maximum(length // run, 1)])
        layout, tiles = _in_runs(self._config, self._loads.dtype, run), {}
        for place in sorted({place for each in places for place in each}):
            view = images.tile((*taps[0][:-1], place, pixel // run, channel), layout.shape)
            tiles[place] = rl.load(view, layout=layout).astype(accumulator.dtype)
        return [rl.concat([tiles[place] for place in each]).reinterpret(accumulator.layout) for each in places]

    def _spread(self, pixels: rl.Tile, member: int) -> rl.Tile:
        """With this channel of each group in the place of all the group's channels."""
        if self._group == 1:
            return pixels
        numbers = [x - x % self._group + member for x in range(pixels.layout.registers)]
        return pixels.registers(numbers).reinterpret(pixels.layout)


@dataclass(frozen=True)
class _MultiplyAdd:
    dtype: DType
    has_pixels_last: bool

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.dtype)

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Tile:
        if self.has_pixels_last:
            layout = Distribution(along_lines((config.block_m, config.block_n), config.threads, 1, 1))
        else:
            layout = _in_runs(config, self.dtype)
        return rl.full(layout, 0, self.accumulator_dtype)

    def add(self, accumulator: rl.Tile, tiles: Sequence[Any]) -> None:
        for pixels, weights in tiles:
            weights, is_float = weights.astype(accumulator.dtype), self.dtype.is_float
            accumulator.assign(rl.fma(pixels, weights, accumulator) if is_float else accumulator + pixels * weights)
