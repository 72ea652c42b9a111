"""The configs of an f32 GEMM on NVIDIA, where it has no matrix instruction, and a model of their times.

Such a kernel is bound by the instructions that it issues. A large tile for each thread spends the fewest on reading
LDS. A small result needs small tiles, or a split of k, to reach all multiprocessors.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.long_sums import LONGEST_IN_ORDER, MOST_SUMS, has_room_for_totals
from rockwise.kernels.gemm.model import GemmSizes, Shapes, slowest
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.targets.archs import Arch
from rockwise.targets.cards import card_of
from rockwise.targets.tiling import FMA_GROUP_SIDE, FMA_GROUPS

# (block_m, block_n, threads), and for those that TMA loads on Hopper, how many blocks share a multiprocessor.
_LARGE_TILES = {(256, 128, 256): 1, (128, 128, 256): 1, (128, 64, 128): 2, (64, 64, 128): 2, (128, 32, 128): 2}
_SMALL_TILES = ((64, 32, 128), (32, 64, 64), (32, 32, 128), (128, 16, 128), (8, 64, 64), (64, 8, 64), (16, 16, 64))
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_DEPTH, _STAGES, _BYTES, _SHARPNESS = 32, 3, 4, 4
_CROWDED = 10  # How many times slower a tile counts that has no room for the totals of a long sum.
_SCHEDULERS, _SPARE_REGISTERS = 4, 64


@dataclass(frozen=True)
class Costs:
    """In cycles of a multiprocessor, unless they say otherwise. They are fitted to timings on an H200."""

    read: float = 3.6  # Of LDS, for a wave's vector.
    copy: float = 42  # One asynchronous copy, with its address and its mask.
    step: float = 136  # What else a step takes.
    lone_wave: float = 1.6  # For each instruction, where no other wave covers its stalls.
    latency: float = 500  # The least that a step takes.
    store: float = 35  # For each of a thread's sums.
    block: float = 360  # From its start until its first tiles have arrived.
    producer: float = 440  # The same with TMA.
    split_microseconds: float = 0.8
    part_microseconds: float = 0.015


_FITTED = Costs()


def uses_multiply_adds(arch: Arch, dtype: DType, precision: str | None) -> bool:
    return arch.vendor == "nvidia" and dtype is dtypes.f32 and precision != "tf32"


def multiply_add_configs(arch: Arch, b_layout: str, is_aligned: bool = True) -> list[GemmConfig]:
    configs = []
    for tile in (*_LARGE_TILES, *_SMALL_TILES):
        m, n, threads = tile
        if m * n > MOST_SUMS * threads and b_layout == "nk":  # A thread's longer side is fastest along b's k.
            m, n = n, m
        config = GemmConfig(block_m=m, block_n=n, block_k=_DEPTH, threads=threads, stages=_STAGES, loads="async")
        if arch.has_wgmma and is_aligned and (occupancy := _LARGE_TILES.get(tile)):
            configs.append(replace(config, stages=4, loads="best", persistent=True, occupancy=occupancy))
        elif has_room_for_totals(config):
            configs.append(config if arch.async_copy_bytes else replace(config, block_k=_DEPTH // 2, stages=2))
    return [replace(config, split_k=parts) for config, parts in itertools.product(configs, _SPLITS)]


def multiply_add_times(
    tiles: Shapes, sizes: GemmSizes, arch: Arch, multiprocessors: int, costs: Costs = _FITTED
) -> np.ndarray:
    """In microseconds."""
    (batch, m, n, k), card = (np.asarray(size, float) for size in sizes), card_of(arch)
    groups = np.array([FMA_GROUPS[count] for count in tiles.threads]).T
    sums, stage_bytes = tiles.m * tiles.n / tiles.threads, (tiles.m + tiles.n) * tiles.k * _BYTES
    reads = tiles.k * (tiles.m / groups[0] + tiles.n / groups[1]) / FMA_GROUP_SIDE * _BYTES / CHUNK_BYTES
    copies = np.where(tiles.has_producer, 0, stage_bytes / CHUNK_BYTES / tiles.threads)
    instructions = tiles.k * sums + reads + copies * costs.copy + costs.step
    steps, stores = ceil_div(ceil_div(k, tiles.k), tiles.split_k), sums * costs.store
    # What the busiest multiprocessor has to issue, and how long its blocks take if nothing else holds them up.
    blocks = ceil_div(batch * ceil_div(m, tiles.m) * ceil_div(n, tiles.n) * tiles.split_k, multiprocessors)
    blocks = np.where(blocks > 1, ceil_div(blocks, tiles.occupancy) * tiles.occupancy, 1)  # They take equal shares.
    for_a_wave = steps * np.maximum(instructions / _SCHEDULERS, reads * costs.read) + stores / _SCHEDULERS
    by_registers = arch.registers_per_block // (tiles.threads * (sums + _SPARE_REGISTERS))
    fitting = np.minimum(arch.shared_bytes // (tiles.stages * stage_bytes), by_registers)
    rounds = ceil_div(blocks, np.where(tiles.has_producer, tiles.occupancy, fitting))
    alone = steps * np.maximum(instructions * costs.lone_wave, costs.latency) + stores
    alone = alone + np.where(tiles.has_producer, costs.producer, costs.block)
    working = slowest(_SHARPNESS, blocks * tiles.threads / arch.wave_size * for_a_wave, rounds * alone) / card.megahertz
    per_element = batch * _BYTES / (card.memory_gigabytes_per_second * 1e3)
    for_a_part = costs.part_microseconds + m * n * per_element
    adding = (tiles.split_k > 1) * (costs.split_microseconds + tiles.split_k * for_a_part)
    times = slowest(_SHARPNESS, working, ((m + n) * k + m * n) * per_element) + adding
    return times * np.where((k > LONGEST_IN_ORDER) & (sums > MOST_SUMS), _CROWDED, 1)
