"""What the launches of attention share: the order of their tiles, their accumulators and their workspaces."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import AttentionConfig
from rockwise.base.dtypes import DType, f32
from rockwise.kernels.attention.config import AttentionSpec
from rockwise.kernels.attention.scores import Scores
from rockwise.lang.module_builder import ModuleBuilder, formula_of, host_value
from rockwise.lang.workspaces import workspace_array
from rockwise.targets.archs import WARPGROUP


@contextlib.contextmanager
def scheduled_launch(
    builder: ModuleBuilder, name: str, spec: AttentionSpec, config: AttentionConfig
) -> Iterator[Schedule]:
    with builder.launch(
        name, threads=config.threads, occupancy=config.occupancy, overlaps=True, alternates=config.ping_pong
    ):
        yield Schedule(builder, spec, config)


class Schedule:
    """A block holds `block_m` rows of one sequence, and streams the other past them. Each wave has whole rows."""

    def __init__(self, builder: ModuleBuilder, spec: AttentionSpec, config: AttentionConfig) -> None:
        self.builder, self.spec, self.config, self.scores = builder, spec, config, Scores(builder, spec)
        self.q, self.k, self.v = map(builder.operand, "qkv")
        self.batches, self.heads, self.queries, _ = self.q.shape
        _, self.kv_heads, self.keys, _ = self.k.shape
        self.group = group_size()

    def tiles(self, leading: Sequence[Any], length: Any, *, longest_last: bool) -> Iterator[tuple[Any, ...]]:
        """Launches blocks, and loops over this one's tiles: their `leading` coordinates, and then their first row.

        Blocks that run together share a head, for the L2 cache. Under a causal mask the longest tiles go first,
        and a persistent block takes each with its mirror image, so that all get the same work.
        """
        count, is_persistent = rl.ceil_div(length, self.config.block_m), self.config.persistent
        slots = host_value("multiprocessors", min=1) * self.config.occupancy
        together: Any = 1
        if is_persistent:
            tiles = formula_of(math.prod(leading) * count)
            together = host_value(f"1 + (diagonal < keys and {tiles} > {formula_of(slots)})", min=1, max=2)
        sizes = [*leading, rl.ceil_div(count, together) if is_persistent else count]
        blocks = slots.minimum(math.prod(sizes)) if is_persistent else math.prod(sizes)
        for number in rl.loop(rl.grid(blocks), math.prod(sizes), rl.maximum(blocks, 1)):
            *place, rank = _digits(number, sizes)
            mirror = (count - 1 - rank).maximum(0)
            longer, shorter = (mirror, rank) if longest_last else (rank, mirror)
            for half in rl.loop(rl.where(rank == mirror, 1, together) if is_persistent else 1):
                yield *place, rl.where(half == 0, longer, shorter) * self.config.block_m

    def steps(self, start: Any, edges: Any, stop: Any) -> Iterator[tuple[Any, Any]]:
        """Loops over the steps, and tells whether each is among the first `edges`, which need their scores cut."""
        if self.config.peeled:
            middle = rl.minimum(rl.maximum(edges, start), stop)
            for step in rl.pipelined(middle - start):
                yield start + step, True
            for step in rl.pipelined(stop - middle):
                yield middle + step, False
        else:
            for step in rl.pipelined(stop - start):
                yield start + step, start + step < edges

    def key_blocks(self, row: Any) -> tuple[Any, Any]:
        """How many blocks of keys all the queries of a tile see whole, and how many any of them sees."""
        first, last = (self.scores.keys_seen_by(row + x) for x in (0, self.config.block_m - 1))
        return first // self.config.block_n, rl.ceil_div(last, self.config.block_n)

    def accumulator(self, width: int) -> rl.Accumulator:
        config, arch = self.config, self.builder.arch
        wave = WARPGROUP if arch.has_wgmma else arch.wave_size
        waves = config.threads // wave, 1
        return rl.accumulator((config.block_m, width), self.spec.dtype, waves=waves, instruction=config.instruction)

    def matmul(self, held: rl.View, streamed: rl.View) -> rl.Accumulator:
        rl.gemm(held, streamed.T, accumulator := self.accumulator(self.config.block_n))
        return accumulator


def group_size() -> Any:
    """How many heads of q share a head of k and v."""
    return host_value("max(heads // max(kv_heads, 1), 1)", min=1)


def for_each_row(tile: rl.Tile, value: float) -> rl.Tile:
    """A column of f32, in which each thread has the rows that it has of `tile`."""
    return rl.full(tile.layout.reduced(1), value, f32)


def reciprocal_or_zero(row_sum: rl.Tile) -> rl.Tile:
    """1 over each row's sum of weights, or 0 for a row that sees no key."""
    return rl.where(row_sum == 0, 0.0, rl.fast_reciprocal(row_sum))


def query_lines(builder: ModuleBuilder, name: str, count: int, dtype: DType = f32) -> rl.View:
    """A workspace of `count` lines for each head, with a value for each query. TMA reads whole vectors of 4."""
    queries = rl.ceil_div(builder.size("queries"), 4) * 4
    return workspace_array(builder, name, dtype, (builder.size("batch"), builder.size("heads"), count, queries))


def _digits(number: Any, sizes: Sequence[Any]) -> list[Any]:
    digits = []
    for size in reversed(sizes[1:]):
        digits.append(number % size)
        number = number // size
    return [number, *reversed(digits)]
