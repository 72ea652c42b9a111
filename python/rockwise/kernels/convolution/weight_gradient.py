"""The gradient of a convolution's weights: a GEMM whose k is all the pixels, and which therefore splits it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.symbolic import Size, size_class
from rockwise.kernels.convolution import windows as geometries
from rockwise.kernels.convolution.family import MOST_PADDING, has_lines, images_operand, padded_share
from rockwise.kernels.convolution.loads import box, of_group
from rockwise.kernels.convolution.windows import as_matrix, digits
from rockwise.kernels.gemm.body import Place, TileReader, prefetched
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionLoads, ContractionProblem, Plan
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.rankings import cheapest_first, loaded_by_threads, loaded_by_tma
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.strided import StridedMap, SubAxis
from rockwise.ops.convolution.products import WEIGHT_GRADIENT, Geometry
from rockwise.runtime.simulation import Target

_PIXEL_COUNTS = (2**9, 2**13, 2**17)  # The classes of a symbolic k.
_GATHERING = 3  # Each load of each step has to find its own pixel, which takes about this many times the instructions.


class WeightGradientFamily(ContractionFamily):
    name, ops = "convolution_weight_gradient", (WEIGHT_GRADIENT,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        grad, (results, channels, *taps) = problem.operands[0], problem.shape
        *lengths, groups, _ = grad.shape
        sizes = groups, results // groups, math.prod(taps) * channels, size_class(math.prod(lengths), _PIXEL_COUNTS)
        return GemmKey.of(sizes, grad.dtype, problem.result_dtype, "km", "kn", problem.attrs.precision)

    def operations(self, problem: ContractionProblem) -> Size:
        return 2 * math.prod(problem.shape) * math.prod(problem.operands[0].shape[:-2])

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        return next(iter(self.configs(problem, target)))

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        key, images = self.key(problem), problem.operands[0].shape[0]
        by_tap = dataclasses.replace(key, batch=key.batch * math.prod(problem.shape[2:]), n=problem.shape[1])

        def padding(config: GemmConfig) -> dict[str, float] | None:
            share = padded_share(images, config.block_k) if problem.attrs.axes else 1
            return {"k": share} if has_lines(problem.attrs, images) and share <= MOST_PADDING else None

        gathering = loaded_by_threads(key.with_size_classes(), target, _GATHERING)
        return cheapest_first(gathering, loaded_by_tma(by_tap.with_size_classes(), target, padding))

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (grad, images), (results, channels, *counts) = problem.operands, problem.shape
        groups, taps, has_lines = images.shape[-2], math.prod(counts), config.loads == "tma"
        rows = SubAxis(results // groups, channels * taps)
        batches, columns = [SubAxis(groups, rows.size * rows.stride)], [SubAxis(channels, taps)]
        batches, columns = (
            ([*batches, SubAxis(taps, 1)], columns) if has_lines else (batches, [SubAxis(taps, 1), *columns])
        )
        operands = [
            images_operand("grad", grad, "length", "results"),
            images_operand("images", images, "size", "channels"),
        ]
        loads = _Loads(grad.dtype, problem.attrs.precision, problem.attrs, has_lines)
        return Plan(loads, StridedMap.of([batches, [rows], columns]), operands)


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    geometry: Geometry
    has_lines: bool

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        operands = builder.operand("grad"), builder.operand("images")
        return (_AlongTheBatch if self.has_lines else _Gathering)(*operands, self.geometry, config)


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
class _AlongTheBatch(TileReader):
    """Each tap is a batch, and a step takes one pixel of many images, which TMA loads.

    Along another axis the two operands would end at different places, and an infinity would meet the other's padding.
    """

    grad: rl.View
    images: rl.View
    geometry: Geometry
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, math.prod(self._step_counts()))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, axes, (batch, row, column) = self.config, self.geometry.axes, place.origin
        group, *taps = digits(batch, [None, *(axis.taps for axis in axes)])
        part, *pixel = digits(step, self._step_counts())
        read = [
            x * axis.stride + tap * axis.dilation - axis.padding for x, tap, axis in zip(pixel, taps, axes, strict=True)
        ]
        a = box(self.grad, 0, (part * config.block_k, *pixel, group, row), (config.block_k, config.block_m))
        b = box(self.images, 0, (part * config.block_k, *read, group, column), (config.block_k, config.block_n))
        return prefetched(config, accumulator, a.T, b)

    def _step_counts(self) -> list[Any]:
        images, *lengths, _, _ = self.grad.shape
        return [rl.ceil_div(images, self.config.block_k), *lengths]
