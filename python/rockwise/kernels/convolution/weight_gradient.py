"""The gradient of a convolution's weights: a GEMM whose k is all the pixels, and which therefore splits it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.symbolic import Size, size_class
from rockwise.kernels.convolution import windows as geometries
from rockwise.kernels.convolution.family import MOST_PADDING, has_lines, padded_share
from rockwise.kernels.convolution.loads import box, of_group, traversed
from rockwise.kernels.convolution.operands import ALL_CHANNELS, PIXELS, can_merge, images_operand, merged
from rockwise.kernels.convolution.results import Result
from rockwise.kernels.convolution.windows import as_matrix, digits
from rockwise.kernels.gemm.body import Place, TileReader, prefetched
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionLoads, ContractionProblem, Plan
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.rankings import cheapest_first, loaded_by_threads, loaded_by_tma
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.expr import ceil_div
from rockwise.layout.im2col import Traversal
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.convolution.contractions import WEIGHT_GRADIENT, Geometry
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import CACHE_LINE_BYTES, MOST_PIECES

_PIXEL_COUNTS = (2**9, 2**13, 2**17)  # The classes of a symbolic k.
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)
_GATHERING = 3  # Each load of each step has to find its own pixel, which takes about this many times the instructions.


class WeightGradientFamily(ContractionFamily):
    name, ops = "convolution_weight_gradient", (WEIGHT_GRADIENT,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        grad, (results, channels, *taps) = problem.operands[0], problem.shape
        *lengths, groups, _ = grad.shape
        sizes = groups, results // groups, math.prod(taps) * channels, pixel_count(lengths)
        return GemmKey.of(sizes, grad.dtype, problem.result_dtype, "km", "kn", problem.attrs.precision)

    def operations(self, problem: ContractionProblem) -> Size:
        return 2 * math.prod(problem.shape) * math.prod(problem.operands[0].shape[:-2])

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        key = self.key(problem)
        by_tap = dataclasses.replace(key, batch=key.batch * math.prod(problem.shape[2:]), n=problem.shape[1])

        def padding(config: GemmConfig) -> dict[str, float] | None:
            share = _padding_of_the_batch(problem, config)
            return {"k": share} if share <= MOST_PADDING else None

        gathering = loaded_by_threads(key.with_size_classes(), target, _GATHERING)
        can_traverse = bool(_traversals(problem))

        def padding_of_taps(config: GemmConfig) -> dict[str, float] | None:
            shares = padding(config)
            return None if shares and _run(problem, config) else {} if can_traverse else shares

        by_taps = loaded_by_tma(by_tap.with_size_classes(), target, padding_of_taps)
        whole = key.with_size_classes()

        def padding_of_runs(config: GemmConfig) -> dict[str, float] | None:
            """Runs past the last start over, so they cost as much as real ones."""
            shares = padding(config) if _run(problem, config) else None
            return shares and shares | {"n": padded_share(whole.n, config.block_n)}

        in_runs = loaded_by_tma(whole, target, padding_of_runs, functools.partial(_split_to_fill_a_wave, whole, target))
        return cheapest_first(gathering, by_taps, in_runs)

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (grad, images), (results, channels, *counts) = problem.operands, problem.shape
        groups, taps, by_tma = images.shape[-2], math.prod(counts), config.loads == "tma"
        rows = SubAxis(results // groups, channels * taps)
        batches, columns = [SubAxis(groups, rows.size * rows.stride)], [SubAxis(channels, taps)]
        share = _padding_of_the_batch(problem, config)
        run = _run(problem, config) if by_tma and share <= MOST_PADDING else 0
        traversals = _traversals(problem) if by_tma and not run and share > 1 else ()
        if by_tma and not run:
            batches.append(SubAxis(taps, 1))
        else:
            columns.insert(0, SubAxis(taps, 1))
        operands = [
            images_operand("grad", grad, "length", "results"),
            images_operand("images", images, "size", "channels"),
        ]
        if traversals:
            operands = [merged(*operands[0], PIXELS), merged(*operands[1], ALL_CHANNELS)]
        loads = _Loads(grad.dtype, problem.attrs.precision, problem.attrs, by_tma, run, traversals)
        return Plan(loads, StridedMap.of([batches, [rows], columns]), operands)


def pixel_count(lengths: Sequence[Size]) -> int:
    """That for which the config is chosen."""
    return size_class(math.prod(lengths), _PIXEL_COUNTS)


def split_of_pixels(wanted: int, steps: int) -> int:
    """Each count of parts is a kernel of its own, so there are few."""
    return max(parts for parts in _SPLITS if parts <= max(min(wanted, steps), 1))


def _padding_of_the_batch(problem: ContractionProblem, config: GemmConfig) -> float:
    images, geometry = problem.operands[0].shape[0], problem.attrs
    return math.inf if not has_lines(geometry, images) else padded_share(images, config.block_k) if geometry.axes else 1


def _traversals(problem: ContractionProblem) -> tuple[Traversal, ...]:
    """Those of the spatial axes, if TMA can load the images in its im2col mode, and the gradient as one matrix."""
    grad, images = problem.operands
    if not (can_merge(grad, PIXELS) and can_merge(images, ALL_CHANNELS)):
        return ()
    count, *lengths, groups, results = grad.shape
    return Result((count, groups * results, *lengths), problem.attrs, groups).traversals(images.shape[1:-2])


def _split_to_fill_a_wave(key: GemmKey, target: Target, config: GemmConfig) -> GemmConfig:
    """The usual counts of parts lie far apart once they are many, and would leave multiprocessors idle."""
    tiles = key.batch * ceil_div(key.m, config.block_m) * ceil_div(key.n, config.block_n)
    parts = target.multiprocessors // tiles
    return dataclasses.replace(config, split_k=parts) if config.split_k < parts <= config.split_k * 3 // 2 else config


def _run(problem: ContractionProblem, config: GemmConfig) -> int:
    """If a tile is wider than a tap's channels, it may take whole cache lines of them from several taps."""
    channels, line = problem.shape[1], CACHE_LINE_BYTES // problem.operands[1].dtype.bytes
    is_wider = isinstance(channels, int) and channels < config.block_n and math.prod(problem.shape[2:]) > 1
    run = math.gcd(channels, config.block_n) if is_wider else 0
    return run if run % line == 0 and run * MOST_PIECES >= config.block_n else 0


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    geometry: Geometry
    by_tma: bool
    run: int
    traversals: tuple[Traversal, ...]

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        operands = builder.operand("grad"), builder.operand("images")
        if self.traversals:
            return _Traversing(*operands, self.geometry, config, self.traversals)
        if self.by_tma:
            return _AlongTheBatch(*operands, self.geometry, config, self.run)
        return _Gathering(*operands, self.geometry, config)


@dataclass(frozen=True)
class _Gathering(TileReader):
    """The columns are taps and channels, and a step takes any run of the pixels."""

    grad: rl.View
    images: rl.View
    geometry: Geometry
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(math.prod(self.grad.shape[:-2]), self.config.block_k))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, (batch, row, column), (*lengths, _, results) = self.config, place.origin, self.grad.shape
        (group, windows), start = geometries.group_and_windows(self.geometry, batch), step * config.block_k
        grad = of_group(self.grad, group).reshape(math.prod(lengths), results)
        images = as_matrix(geometries.by_pixel_and_tap(of_group(self.images, group), windows, lengths))
        a = grad.tile((start, row), (config.block_k, config.block_m)).T
        return prefetched(config, accumulator, a, images.tile((start, column), (config.block_k, config.block_n)))


@dataclass(frozen=True)
class _Traversing(TileReader):
    """Each tap is a batch, and a step takes any run of the pixels. The images have all groups along their channels."""

    grad: rl.View
    images: rl.View
    geometry: Geometry
    config: GemmConfig
    traversals: tuple[Traversal, ...]

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.grad.shape[0], self.config.block_k))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, axes, (batch, row, column) = self.config, self.geometry.axes, place.origin
        (group, *taps), start = digits(batch, [None, *(axis.taps for axis in axes)]), step * config.block_k
        shifts = [tap * axis.dilation - axis.padding for tap, axis in zip(taps, axes, strict=True)]
        images = traversed(self.images, self.geometry, self.traversals, [0, *shifts])
        a = box(self.grad, 0, (start, group, row), (config.block_k, config.block_m))
        vector = CHUNK_BYTES // images.dtype.bytes  # A group has whole ones. TMA has to be shown that.
        channel = group * (self.images.shape[-1] // self.grad.shape[1] // vector) * vector + column
        b = images.tile((start, channel), (config.block_k, config.block_n))
        return prefetched(config, accumulator, a.T, b)


@dataclass(frozen=True)
class _AlongTheBatch(TileReader):
    """A step takes one pixel of many images, which TMA loads. Each tap is a batch, unless there is a `run`.

    Along another axis the two operands would end at different places, and an infinity would meet the other's padding.
    """

    grad: rl.View
    images: rl.View
    geometry: Geometry
    config: GemmConfig
    run: int  # If not 0, the columns are taps and channels, and a tile takes runs of so many channels.

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, math.prod(self._step_counts()))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, axes, (batch, row, column) = self.config, self.geometry.axes, place.origin
        group, *taps = digits(batch, [None, *(1 if self.run else axis.taps for axis in axes)])
        part, *pixel = digits(step, self._step_counts())
        read = [
            x * axis.stride + tap * axis.dilation - axis.padding for x, tap, axis in zip(pixel, taps, axes, strict=True)
        ]
        a = box(self.grad, 0, (part * config.block_k, *pixel, group, row), (config.block_k, config.block_m))
        origin = part * config.block_k, *read, group, column
        b = self._in_runs(origin) if self.run else box(self.images, 0, origin, (config.block_k, config.block_n))
        return prefetched(config, accumulator, a.T, b)

    def _in_runs(self, origin: Sequence[Any]) -> rl.View:
        (*corner, column), width = origin, self.config.block_n
        taps = {f"tap{number}": axis for number, axis in enumerate(self.geometry.axes)}
        counts = {name: axis.taps for name, axis in taps.items()} | {
            "part": rl.ceil_div(self.images.shape[-1], self.run)
        }
        builder = TopDownBuilder(image=self.config.block_k, channel=width)
        geometries.in_runs(builder, "channel", column // width, width, self.run, **counts)
        steps = [{"image": 1}, *({name: axis.dilation} for name, axis in taps.items()), {}]
        axes = [*zip(corner, steps, strict=True), (0, {"part": self.run, "channel": 1})]
        return geometries.placed(self.images, builder, axes)

    def _step_counts(self) -> list[Any]:
        images, *lengths, _, _ = self.grad.shape
        return [rl.ceil_div(images, self.config.block_k), *lengths]
