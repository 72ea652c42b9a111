"""Convolutions and the gradients of their images, on matrix cores."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.symbolic import Size, ceil_div, example
from rockwise.kernels.convolution.loads import ConvolutionLoads
from rockwise.kernels.convolution.results import Result
from rockwise.kernels.convolution.windows import phase_counts, pixel_axes
from rockwise.kernels.family import Buffer
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import with_room_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.rankings import cheapest_first, loaded_by_threads, loaded_by_tma
from rockwise.kernels.scheduling import bytes_touched, least_stride
from rockwise.layout.strided import compose
from rockwise.ops.convolution.products import CONVOLUTION, Geometry
from rockwise.runtime.simulation import Target

MOST_PADDING = 1.5  # Of a line, to whole tiles.
_FEW_READS, _SHALLOW, _ROOMY_TILE = 2, 512, 128 * 128
_MOST_PIXEL_AXES = 3  # A tensor map has five axes, and the groups and the channels take two.


def padded_share(length: Size, tile: int) -> float:
    """How much longer whole tiles are."""
    return ceil_div(example(length), tile) * tile / example(length)


def images_operand(name: str, buffer: Buffer, sizes: str, channels: str) -> tuple[Operand, Buffer]:
    shape = *(f"{sizes}{axis}" for axis in range(len(buffer.shape) - 2)), "groups", channels
    return Operand(name, buffer.dtype.name, shape, contiguous_axis=len(shape) - 1), buffer


def has_lines(geometry: Geometry, length: Size) -> bool:
    """A symbolic length may become too short to fill a tile, unless it counts all the pixels."""
    return len(pixel_axes(geometry)) <= _MOST_PIXEL_AXES and (isinstance(length, int) or not geometry.axes)


class ConvolutionFamily(ContractionFamily):
    name, ops = "convolution", (CONVOLUTION,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        weights, phases = problem.operands[1], math.prod(phase_counts(problem.attrs))
        groups, results, taps, channels = weights.shape
        pixels, k = math.prod(_result(problem).lengths), ceil_div(taps, phases) * channels
        is_across = _contiguous_axis(weights) == 1
        if _has_pixels_last(problem):
            m, n, layouts = results, pixels, ("km" if is_across else "mk", "nk")
        else:
            m, n, layouts = pixels, results, ("mk", "kn" if is_across else "nk")
        sizes = groups * phases, m, n, k
        return GemmKey.of(sizes, weights.dtype, problem.result_dtype, *layouts, problem.attrs.precision)

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        return next(iter(self.configs(problem, target)))

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        """After few steps the epilogue is most of the work. One with many arrays spills beside a large accumulator."""
        is_crowded = len(problem.epilogue.reads) > _FEW_READS and example(self.key(problem).k) <= _SHALLOW
        fitting = (x for x in self._ranked(problem, target) if not is_crowded or x.block_m * x.block_n <= _ROOMY_TILE)
        return dict.fromkeys(with_room_for(problem.epilogue, config, target.arch) for config in fitting)

    def _ranked(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        key, lines = self.key(problem).with_size_classes(), _lines(problem)
        side = "n" if _has_pixels_last(problem) else "m"

        def padding(config: GemmConfig) -> dict[str, float] | None:
            tile = getattr(config, f"block_{side}")
            share = min((padded_share(length, tile) for length in lines.values()), default=math.inf)
            if share > MOST_PADDING and problem.attrs.axes:
                return None
            return {
                side: share if problem.attrs.axes else 1,
                "k": padded_share(problem.operands[0].shape[-1], config.block_k),
            }

        return cheapest_first(loaded_by_threads(key, target), loaded_by_tma(key, target, padding))

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (images, weights), result, has_pixels_last = problem.operands, _result(problem), _has_pixels_last(problem)
        line, tile = None, config.block_n if has_pixels_last else config.block_m
        if config.loads == "tma":
            line = min((lines := _lines(problem)), key=lambda axis: padded_share(lines[axis], tile))
        shape = "groups", "results", str(weights.shape[2]), "channels"
        of_weights = Operand("weights", weights.dtype.name, shape, contiguous_axis=_contiguous_axis(weights))
        operands = [images_operand("images", images, "size", "channels"), (of_weights, weights)]
        loads = ConvolutionLoads(images.dtype, problem.attrs.precision, problem.attrs, line, has_pixels_last)
        return Plan(loads, result.arrangement(line, has_pixels_last), operands, result.sizes)


def _result(problem: ContractionProblem) -> Result:
    return Result(problem.shape, problem.attrs, problem.operands[1].shape[0])


def _contiguous_axis(weights: Buffer) -> int:
    return 3 if weights.strides[3] == 1 else 1


def _has_pixels_last(problem: ContractionProblem) -> bool:
    """An epilogue is fast along its columns, so those follow the largest array that it writes."""
    largest = max((written.access for written in problem.epilogue.writes), key=bytes_touched)
    arrangement = _result(problem).arrangement(None, has_pixels_last=False)
    _, pixels, channels = map(least_stride, compose((arrangement,), *largest.indexing)[0].axes)
    return pixels < channels < math.inf


def _lines(problem: ContractionProblem) -> dict[int, Size]:
    """The axes along which neighbours in the result read neighbours, and their lengths."""
    geometry, lengths = problem.attrs, _result(problem).lengths
    axes = list(enumerate(pixel_axes(geometry)))[-1 if _has_pixels_last(problem) else 0 :]
    dense = (number for number, axis in axes if axis.stride == 1 or geometry.is_transposed)
    return {axis: lengths[axis] for axis in dense if has_lines(geometry, lengths[axis])}
