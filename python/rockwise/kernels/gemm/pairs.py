"""Two matmuls of one left operand, on one main loop with two accumulators. Neither right operand is copied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import layouts_of
from rockwise.graph.groups import Group
from rockwise.kernels.gemm.body import MatmulUpdate, Place, TileReader, lds_layout
from rockwise.kernels.gemm.calls import ANY_SIZES
from rockwise.kernels.gemm.choice import has_model, has_whole_lines
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionLoads, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.rankings import cheapest_first, loaded_by_threads, modelled_configs
from rockwise.kernels.gemm.variants import operands, with_spare_registers
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import Arch


class PairFamily(ContractionFamily):
    name, ops = "paired_gemm", ()

    def accepts(self, group: Group) -> bool:
        return group.sibling is not None and group.sizes is None

    def key(self, problem: ContractionProblem) -> GemmKey:
        """With both right operands side by side."""
        (a, b, *_), (batch, m, n) = problem.operands, problem.shape
        layouts = layouts_of(a.strides, b.strides)
        return GemmKey.of((batch, m, 2 * n, a.shape[2]), a.dtype, problem.result_dtype, *layouts, None)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterator[GemmConfig]:
        """Each product gets half of a tile's columns."""
        key, dtype = self.key(problem).with_size_classes(), problem.operands[0].dtype
        is_modelled = has_model(target.arch, dtype, None)
        for whole in modelled_configs(key, target) if is_modelled else cheapest_first(loaded_by_threads(key, target)):
            config = replace(with_spare_registers(whole, target.arch), block_n=whole.block_n // 2)
            try:
                tiling_of(config, target.arch, dtype, None)
            except ArgumentError:
                continue
            if not target.arch.has_tma or has_whole_lines(
                config.block_m, config.block_n, dtype, key.a_layout, key.b_layout
            ):
                yield config

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (a, b, _, second), key = problem.operands, self.key(problem)
        of_a, of_b = operands(ANY_SIZES, a.dtype, key.a_layout, key.b_layout)
        arrays = [(of_a, a), (of_b, b), (replace(of_b, name="second_b"), second)]
        return Plan(_Loads(a.dtype, None), by_batch_row_and_column(*problem.shape), arrays)


@dataclass(frozen=True)
class _Loads(ContractionLoads):
    products = 2

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        return _Reader(builder.operand("a"), [builder.operand(name) for name in ("b", "second_b")], config)

    def update(self) -> _Update:
        return _Update(self.dtype, None)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        whole = super().when_misaligned(replace(config, block_n=2 * config.block_n), arch, index_bits)
        return replace(config, block_k=whole.block_k)


@dataclass(frozen=True)
class _Reader(TileReader):
    a: rl.View
    both_b: Sequence[rl.View]
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.a.shape[2], self.config.block_k))

    def load(self, accumulator: Any, place: Place, step: Any) -> Sequence[rl.View]:
        config, (batch, row, column), start = self.config, place.origin, step * self.config.block_k
        tiles = [self.a.tile((batch, row, start), (config.block_m, config.block_k))]
        tiles += [b.tile((batch, start, column), (config.block_k, config.block_n)) for b in self.both_b]
        layouts = [lds_layout(config, accumulator[0], tile, side) for tile, side in zip(tiles, "abb", strict=True)]
        return rl.prefetch(*tiles, depth=config.stages, layouts=layouts, mechanism=config.loads)


@dataclass(frozen=True)
class _Update(MatmulUpdate):
    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> Any:
        return tuple(MatmulUpdate.zeros(self, builder, config) for _ in range(2))

    def add(self, accumulator: Any, tiles: Sequence[rl.View]) -> None:
        for each, b in zip(accumulator, tiles[1:], strict=True):
            rl.gemm(tiles[0], b, each)
