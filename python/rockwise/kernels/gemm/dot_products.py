"""The loads and the update of a GEMM with so few rows or columns that it only streams its other operand.

The threads of a block share out k. They read single elements straight into registers, so any alignment serves, and
each keeps partial sums, which the block adds at the end. Most such products then need no split of k among blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.kernels.gemm.body import Place, TileReader
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.streaming import split_to_fill
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.layout.distribution import Distribution
from rockwise.layout.tiles import blocked

_BLOCKS_TO_FILL = 8


def dot_config(key: GemmKey, multiprocessors: int) -> GemmConfig:
    """For a matrix times a vector. A short k leaves more threads for the lines, and few lines leave more for k."""
    is_row = key.m == 1
    lines, is_along_k = (key.n, key.b_layout == "nk") if is_row else (key.m, key.a_layout == "mk")
    lines, k = key.batch * lines, key.k
    if not is_along_k:
        is_narrow = lines <= multiprocessors or (k <= 1024 and lines <= 16 * multiprocessors)
        side, depth, own = (8, 512, 16) if is_narrow else (32, 128, 16)
        may_split = k > (1024 if is_narrow else 512)
    elif (are_few := lines <= 2 * multiprocessors) or k > 1024:
        side, depth, own = 1 if are_few else 4, 2048, 8
        may_split = k > 3 * depth and lines <= multiprocessors
    else:
        side, depth, own = (8, 256, 8) if k > 192 else (32, 128, 4)
        may_split = False
    m, n = (1, side) if is_row else (side, 1)
    fields: dict[str, Any] = {"k_pack": own, "stages": 1, "instruction": "dot", "loads": "registers"}
    config = GemmConfig(block_m=m, block_n=n, block_k=depth, threads=256, **fields)
    return split_to_fill(config, key, _BLOCKS_TO_FILL * multiprocessors, 1) if may_split else config


@dataclass(frozen=True)
class DotUpdate:
    dtype: DType
    along_k: tuple[bool, bool]  # Whether a and b are contiguous that way.

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.dtype)

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Tile:
        """By (row, column, thread along k). The other threads lie along the longer side."""
        shape, side = (config.block_m, config.block_n, config.block_k // config.k_pack), config.block_n > config.block_m
        along = [1, 1, shape[2]]
        along[side] = config.threads // shape[2]
        layout = blocked(shape, config.threads, along, (1, 1, 1), (0, 1, 2) if self.along_k[side] else (2, 0, 1))
        return rl.full(Distribution(layout), 0, self.accumulator_dtype)

    def add(self, accumulator: rl.Tile, tiles: Sequence[tuple[rl.Tile, rl.Tile]]) -> None:
        for pair in tiles:
            a, b = (tile.astype(accumulator.dtype).to_layout(accumulator.layout) for tile in pair)
            accumulator.assign(rl.fma(a, b, accumulator))


@dataclass(frozen=True)
class DotReader(TileReader):
    a: rl.View
    b: rl.View  # With k last too.
    config: GemmConfig

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.a.shape[2], self.config.block_k))

    def load(self, accumulator: rl.Tile, place: Place, step: Any) -> list[tuple[rl.Tile, rl.Tile]]:
        (batch, row, column), (m, n, depth) = place.origin, accumulator.shape

        def part(view: rl.View, line: Any, start: Any, shape: tuple[int, int, int]) -> rl.Tile:
            tile = view.tile((batch, line, start), (shape[0] * shape[1], depth))
            return rl.load(tile.reshape(*shape), layout=accumulator.layout.broadcast_from(shape))

        starts = [step * self.config.block_k + offset for offset in range(0, self.config.block_k, depth)]
        return [(part(self.a, row, x, (m, 1, depth)), part(self.b, column, x, (1, n, depth))) for x in starts]

    def finished(self, accumulator: rl.Tile) -> rl.Tile:
        return rl.sum(accumulator, axis=2).reshape(*accumulator.shape[:2])
