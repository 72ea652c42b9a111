"""The loads and the update of a GEMM whose second operand is a packed weight.

A step prefetches a tile of x, the words, and their scales and zero points. Each thread then reads the words that hold
its own fragment, and dequantises them in its registers. The operands swap, since wgmma takes only its first one from
registers.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.kernels.gemm.body import AccumulatorUpdate, MatmulUpdate, Place, TileReader, lds_layout
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.contraction import ContractionLoads, positive_size
from rockwise.kernels.gemm.packed_configs import Weights, for_tiling, is_rdna, lightest_config
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.builders import TopDownBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, along_lines, reshaped, row_major, swizzled
from rockwise.runtime.packed_weight import LANE_WORDS, LANES, LINE_ROWS, STEP
from rockwise.targets.archs import Arch

_BOTH_HALVES = 0x10001
_SLICE = 32  # Of a step's columns.


@dataclass(frozen=True)
class PackedLoads(ContractionLoads):
    weights: Weights

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        by_group = [builder.operand(name) for name in ("scales", "zeros")[: len(self.weights.group_dtypes)]]
        x, words, mask = builder.operand("x"), builder.operand("words"), positive_size(builder, "code_mask")
        return _PackedReader(x, words, by_group, mask, self, config, builder.arch)

    def update(self) -> AccumulatorUpdate:
        return _PackedUpdate(self.dtype, self.precision)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        return dataclasses.replace(lightest_config(arch, self.dtype, self.precision), split_k=config.split_k)


class _Step(NamedTuple):
    x: rl.View
    weights: Iterator[rl.Tile]  # Slices along k, each of which is computed when it is asked for.


class _PackedUpdate(MatmulUpdate):
    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Accumulator:
        return super().zeros(builder, for_tiling(config))

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[Any]) -> None:
        x, slices = tiles
        for number, weights in enumerate(slices):
            width = weights.shape[1]
            super().add(accumulator, (x.tile((0, number * width), (x.shape[0], width)), weights.T))


@dataclass(frozen=True)
class _PackedReader(TileReader):
    x: rl.View
    words: rl.View
    by_group: Sequence[rl.View]  # The scales, and any zero points.
    code_mask: Any  # An argument, since an instruction that masks and sets bits at once takes only one constant.
    loads: PackedLoads
    config: GemmConfig
    arch: Arch

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, self.words.shape[0])

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> _Step:
        config, weights, (_, row, column) = self.config, self.loads.weights, place.origin
        x = self.x.tile((row, step * STEP), (config.block_m, STEP))
        words = self.words.tile((step, column // LINE_ROWS, 0), (config.block_n // LINE_ROWS, self.words.shape[2]))
        group, lines = weights.group_size, weights.lines(config.block_n, self.arch)
        first, within = (step * STEP // group, step * STEP % group) if group else (0, 0)
        by_group = [each.tile((first, column), (lines, config.block_n)) for each in self.by_group]
        layouts = [lds_layout(config, accumulator, x, "a"), self._layout_in_lds(words.shape)]
        options: dict[str, Any] = {"depth": config.stages, "mechanism": config.loads}
        if weights.has_tiny_groups:
            x, words = rl.prefetch(x, words, layouts=layouts, **options)
        else:
            layouts += [row_major(each.shape) for each in by_group]
            x, words, *by_group = rl.prefetch(x, words, *by_group, layouts=layouts, **options)
        return _Step(x, self._slices(self._own_words(words), [self._of_each_run(each, within) for each in by_group]))

    def _layout_in_lds(self, shape: Sequence[int]) -> Stack:
        """On AMD, neighbouring lanes read the same chunk of different rows, and would meet in the banks."""
        if self.arch.vendor != "amd":
            return row_major(shape)
        by_row = math.prod(shape) // (LANES * LANE_WORDS), LANES * LANE_WORDS
        return reshaped(by_row, shape) + swizzled(by_row, 1, 4, LANES * CHUNK_BYTES, 4 * self.arch.banks)

    def _fragments(self, columns: int) -> Distribution:
        """How the threads hold so many columns of the weights."""
        config, dtype = self.config, self.loads.dtype
        if (tiling := tiling_of(for_tiling(config), self.arch, dtype, self.loads.precision)) is None:
            return Distribution(along_lines((config.block_n, columns), config.threads, 0, 1))
        widest = max(CHUNK_BYTES // dtype.bytes // tiling.instruction.a.run, 1)  # So x is read in whole vectors.
        return dataclasses.replace(tiling, packed=widest if self.arch.vendor == "amd" else 1).a(columns)

    def _by_digit(self, columns: int) -> Distribution:
        """The same by (row, word, pair, lane, half)."""
        pairs = 16 // self.loads.weights.bits
        return self._fragments(columns).reshaped((self.config.block_n, columns // (pairs * LANES * 2), pairs, LANES, 2))

    def _own_words(self, tile: rl.View) -> rl.Tile:
        """By (row, word, 1, lane, 1)."""
        n, parts = self.config.block_n, self.loads.weights.bits // 4
        stored = tile.reshape(n // LINE_ROWS, parts, LINE_ROWS, LANES, LANE_WORDS)
        view = stored.permute(0, 2, 1, 4, 3).reshape(n, parts * LANE_WORDS, 1, LANES, 1)
        layout = self._by_digit(STEP).broadcast_from(view.shape)
        # A fragment has its registers in the order of k. With that axis last, a chunk of words is one read.
        count = len(np.unique(layout.table.coordinates[1][0]))
        builder = TopDownBuilder(thread=layout.threads, register=layout.registers)
        builder.merge("register", other=layout.registers // count, word=count).below()
        by_chunk = builder.unmerge("register", "word", "other").build("thread", "register") + layout.stack
        return rl.load(view, layout=by_chunk)

    def _of_each_run(self, lines: rl.View, within: Any) -> rl.Tile:
        """By (row, run, 1), where a run is as many columns as are sure to be of one group.

        The step starts `within` columns into the group of the first line.
        """
        (count, n), group = lines.shape, self.loads.weights.group_size or STEP
        run = math.gcd(group, STEP)
        runs, per_group = STEP // run, group // run
        builder = TopDownBuilder(row=n, run=runs, unit=1).ignore("unit")
        builder.slice("run", within // run if min(runs, per_group) > 1 else 0, of=count * per_group).below()
        builder.merge("run", line=count, in_group=per_group).below().ignore("in_group")
        view = lines.under(builder.build("line", "row"))
        return rl.load(view, layout=self._fragments(STEP).reshaped((n, runs, run)).broadcast_from(view.shape))

    def _slices(self, words: rl.Tile, by_run: Sequence[rl.Tile]) -> Iterator[rl.Tile]:
        """With wgmma, one is dequantised while the one before is multiplied. On RDNA, a whole step would spill."""
        width = _SLICE if self.config.instruction == "wgmma" or is_rdna(self.arch) else STEP
        for start in range(0, STEP, width):
            cuts = [(x, STEP // x.shape[1]) for x in (words, *by_run)]
            yield self._dequantised(width, *(x[:, start // run : -(-(start + width) // run)] for x, run in cuts))

    def _dequantised(self, columns: int, words: rl.Tile, scales: rl.Tile, zeros: rl.Tile | None = None) -> rl.Tile:
        """`(code - zero) * scale`, rounded to the dtype. It is computed in f32, unless the dtype gives the same."""
        (n, runs, _), bits, dtype = scales.shape, self.loads.weights.bits, self.loads.dtype
        has_fractions, by_digit = zeros is not None and zeros.dtype.is_float, self._by_digit(columns)
        has_pairs = dtype is dtypes.f16 or (dtype is dtypes.bf16 and bits == 4 and self.arch.has_paired_rounding)
        working = dtype if has_pairs and scales.dtype is dtype and not has_fractions else dtypes.f32
        unit, integer = dtypes.UNIT_SPACING[working], f"i{working.bits}"
        if working is dtypes.f32:
            shifts = rl.coordinates(by_digit, 2, dtypes.i32) * bits + rl.coordinates(by_digit, 4, dtypes.i32) * 16
            biased = words.to_layout(by_digit) >> shifts & self.code_mask | unit
        else:
            pairs = by_digit.reduced(4)
            shifted = words.to_layout(pairs) >> rl.coordinates(pairs, 2, dtypes.i32) * bits
            biased = shifted & self.code_mask * _BOTH_HALVES | unit * _BOTH_HALVES
        values = rl.bitcast(biased, working).reshape(n, runs, columns // runs)
        if zeros is None or has_fractions:
            whole = rl.full(scales, 0 if has_fractions else 1 << bits - 1, integer)
        else:
            whole = zeros.astype(integer)
        # It adds the negated number, since AMD has no subtraction of pairs.
        centred = values + rl.bitcast(whole | unit | 1 << working.bits - 1, working)
        centred = centred - zeros if has_fractions else centred
        return (centred * scales.astype(working)).astype(dtype).reshape(n, columns)
