"""The loads and the update of an fp8 GEMM with an f32 scale for each 128 of k.

Each step's products are summed on their own, and then scaled and added to the accumulator. On Hopper that is also the
promotion that fp8 sums need.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.body import AccumulatorUpdate, Place, TileReader, prefetched
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.contraction import ContractionLoads
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.builders import TopDownBuilder
from rockwise.ops.scaled_matmul import F32_BLOCK, Blocks
from rockwise.targets.archs import Arch
from rockwise.targets.selection import usable_instructions

WIDE_TILE = 128, 2 * F32_BLOCK


def narrowed(config: GemmConfig) -> GemmConfig:
    """A tile of two blocks' columns has no registers for all its partial sums, so its halves take turns."""
    return replace(config, block_n=F32_BLOCK) if (config.block_m, config.block_n) == WIDE_TILE else config


@dataclass(frozen=True)
class BlockLoads(ContractionLoads):
    b_dtype: DType
    blocks: Blocks

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        names = {side: f"{'ab'[side]}_scale" for side, lines in enumerate(self.blocks) if lines}
        scales = {side: builder.operand(name) for side, name in names.items()}
        in_ring = tuple(side for side, name in names.items() if name in builder.assumptions.aligned)
        return _BlockReader(builder.operand("a"), builder.operand("b").T, scales, in_ring, self, config, builder.arch)

    def update(self) -> AccumulatorUpdate:
        return _BlockUpdate(self)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        return super().when_misaligned(narrowed(config), arch, index_bits)

    def sums(self, config: GemmConfig, arch: Arch) -> rl.Accumulator:
        """Zeros, which take a step's products with no promotion of their own."""
        types, way = (self.dtype, self.b_dtype), -1 if config.swap_operands else 1
        first, second = types[::way]
        candidates, tiling = usable_instructions(arch, first, second), tiling_of(config, arch, self.dtype, "fast")
        assert tiling is not None
        like = tiling.instruction
        name = next(x.name for x in candidates if (x.family, x.m, x.n, x.k) == (like.family, like.m, like.n, like.k))
        options: dict[str, Any] = {"waves": tiling.waves[::way], "swap_operands": config.swap_operands}
        return rl.accumulator((config.block_m, config.block_n), types, precision="fast", instruction=name, **options)


@dataclass(frozen=True)
class _BlockReader(TileReader):
    """A step loads the scales of the next one into registers, so that it does not wait for its own.

    Where each line has a scale and those of a step are neighbours, every step reads new cache lines. One step does not
    cover that latency, so these scales travel with the operands.
    """

    a: rl.View
    b: rl.View
    scales: dict[int, rl.View]  # For the accumulator's axis that they vary along.
    in_ring: tuple[int, ...]
    loads: BlockLoads
    config: GemmConfig
    arch: Arch

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.a.shape[1], self.config.block_k))

    def started(self, accumulator: rl.Accumulator, place: Place, first: Any) -> Place:
        return place._replace(source=self._scales_of(accumulator, place, first))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[Any]:
        config, (_, row, column), start = self.config, place.origin, step * self.config.block_k
        a = self.a.tile((row, start), (config.block_m, config.block_k))
        b = self.b.tile((start, column), (config.block_k, config.block_n))
        lines = [self._window(accumulator, place, step, side) for side in self.in_ring]
        a, b, *lines = prefetched(config, accumulator, a, b, *(each.T for each in lines))
        return self, a, b, lines, place, step

    def add_step(
        self, accumulator: rl.Accumulator, a: rl.View, b: rl.View, lines: list[rl.View], place: Place, step: Any
    ) -> None:
        config = narrowed(self.config)
        by_side = {side: each.like(each) for side, each in place.source.items()}
        rl.gemm(a, b[:, : config.block_n], partial := self.loads.sums(config, self.arch))
        by_side |= {side: self._loaded(accumulator, x.T, side) for side, x in zip(self.in_ring, lines, strict=True)}
        scales = [by_side[side] for side in sorted(by_side)]
        # If these loads came before the product, ptxas would move their results first, and so wait for them.
        for side, following in self._scales_of(accumulator, place, step + 1).items():
            place.source[side].assign(following)
        self._add_scaled(accumulator, 0, partial, scales)
        if config.block_n < self.config.block_n:
            # The pin and this branch keep LLVM and ptxas from starting it before the first half's registers are free.
            with rl.when(place.origin[2] + config.block_n < self.b.shape[1]):
                rl.gemm(a, b[:, config.block_n :], partial := self.loads.sums(config, self.arch))
                self._add_scaled(accumulator, config.block_n, partial, scales)

    def _add_scaled(self, accumulator: rl.Accumulator, first: int, partial: rl.Tile, scales: list[rl.Tile]) -> None:
        """To the columns from `first` on."""
        by_run = self._by_run(accumulator)
        if len(scales) == 2 and F32_BLOCK in self.loads.blocks:  # Few of their products differ.
            shape = [max(sizes) for sizes in zip(scales[0].shape, scales[1].shape, strict=True)]
            scales = [scales[0].to_layout(by_run.broadcast_from(shape)) * scales[1]]
        runs = slice(first // by_run.shape[3], (first + partial.shape[1]) // by_run.shape[3])
        total = accumulator.reshape(*by_run.shape)[:, :, runs]
        factors = [x if x.shape[2] == 1 else x[:, :, runs] for x in scales]
        scaled = math.prod(factors[1:], start=partial.reshape(*total.shape))
        total.assign(rl.pin(rl.fma(scaled, factors[0], total) if factors else total + scaled))

    def _by_run(self, accumulator: rl.Accumulator) -> rl.Layout:
        """Its layout, with both axes split into runs whose lines are sure to share a scale."""
        runs = [
            math.gcd(size, lines or F32_BLOCK) for size, lines in zip(accumulator.shape, self.loads.blocks, strict=True)
        ]
        return accumulator.layout.reshaped(
            [x for size, run in zip(accumulator.shape, runs, strict=True) for x in (size // run, run)]
        )

    def _scales_of(self, accumulator: rl.Accumulator, place: Place, step: Any) -> dict[int, rl.Tile]:
        """Those that the threads load themselves."""
        sides = (side for side in self.scales if side not in self.in_ring)
        return {side: self._loaded(accumulator, self._window(accumulator, place, step, side), side) for side in sides}

    def _window(self, accumulator: rl.Accumulator, place: Place, step: Any, side: int) -> rl.View:
        """A column with a scale for each run."""
        (count, run), lines = self._by_run(accumulator).shape[2 * side :][:2], self.loads.blocks[side] or 1
        scales = self.scales[side]
        builder = TopDownBuilder(run=scales.shape[0] * (lines // run), block=scales.shape[1])
        builder.merge("run", line=scales.shape[0], in_line=lines // run).below().ignore("in_line")
        by_run = scales if run == lines else scales.under(builder.build("line", "block"))
        return by_run.tile((place.origin[1 + side] // run, step * self.config.block_k // F32_BLOCK), (count, 1))

    def _loaded(self, accumulator: rl.Accumulator, window: rl.View, side: int) -> rl.Tile:
        shape = [window.shape[0] if axis == 2 * side else 1 for axis in range(4)]
        return rl.load(window.reshape(*shape), layout=self._by_run(accumulator).broadcast_from(shape))


@dataclass(frozen=True)
class _BlockUpdate:
    loads: BlockLoads

    @property
    def accumulator_dtype(self) -> DType:
        return dtypes.f32

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Accumulator:
        return self.loads.sums(config, builder.arch)

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[Any]) -> None:
        """The reader does the work, since its loads of scales lie between the products."""
        reader, *step = tiles
        reader.add_step(accumulator, *step)
