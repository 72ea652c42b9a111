"""The configs of an f32 GEMM on NVIDIA, where it has no matrix instruction, and a model of their times.

Such a kernel is bound by the instructions that it issues. A large tile for each thread spends the fewest on reading
LDS. A small result needs small tiles, or a split of k, to reach all multiprocessors.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.long_sums import LONGEST_IN_ORDER, MOST_SUMS, has_room_for_totals
from rockwise.kernels.gemm.model import GemmSizes, Shapes
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.targets.archs import Arch
from rockwise.targets.cards import card_of
from rockwise.targets.tiling import FMA_GROUP_SIDE, FMA_GROUPS

# (block_m, block_n, threads)
_TILES = (
    *((128, 256, 256), (128, 128, 256), (64, 128, 128), (64, 64, 128), (32, 64, 128), (64, 32, 128), (32, 32, 128)),
    *((16, 128, 128), (128, 16, 128), (8, 64, 64), (64, 8, 64), (16, 16, 64)),
)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
_DEPTH, _STAGES = 32, 3
_CROWDED = 10  # How many times slower a tile counts that has no room for the totals of a long sum.
_SCHEDULERS, _SPARE_REGISTERS = 4, 64


@dataclass(frozen=True)
class Costs:
    """In cycles of a multiprocessor, unless they say otherwise."""

    read: float = 2.5  # Of LDS, for a wave's vector.
    copy: float = 8  # The instructions around one asynchronous copy.
    step: float = 30  # Those around a step.
    lone_wave: float = 1.5  # For each instruction, where no other wave covers its stalls.
    latency: float = 500  # Of a step.
    store: float = 6  # For each of a thread's sums.
    block: float = 1200  # From its start until its first tiles have arrived.
    split_microseconds: float = 1.5
    memory_share: float = 0.85


def uses_multiply_adds(arch: Arch, dtype: DType, precision: str | None) -> bool:
    return arch.vendor == "nvidia" and dtype is dtypes.f32 and precision != "tf32"


def multiply_add_configs(arch: Arch) -> list[GemmConfig]:
    configs = []
    for m, n, threads in _TILES:
        stages = min(_STAGES, arch.shared_bytes // ((m + n) * _DEPTH * 4)) if arch.async_copy_bytes else 1
        config = GemmConfig(block_m=m, block_n=n, block_k=_DEPTH, threads=threads, stages=stages, loads="async")
        if _has_producer(arch, m * n):
            configs.append(replace(config, stages=4, loads="best", persistent=True))
        elif has_room_for_totals(config):
            configs.append(config if arch.async_copy_bytes else replace(config, block_k=16, stages=2))
    return [replace(config, split_k=parts) for config, parts in itertools.product(configs, _SPLITS)]


def multiply_add_times(
    tiles: Shapes, sizes: GemmSizes, arch: Arch, multiprocessors: int, costs: Costs | None = None
) -> np.ndarray:
    """In microseconds."""
    (batch, m, n, k), card, costs = (np.asarray(size, float) for size in sizes), card_of(arch), costs or Costs()
    block_m, block_n, depth, threads, parts = tiles.m, tiles.n, tiles.k, tiles.threads, tiles.split_k
    waves, sums, stage_bytes = threads / arch.wave_size, block_m * block_n / threads, (block_m + block_n) * depth * 4
    groups, has_producer = np.array([FMA_GROUPS[count] for count in threads]).T, _has_producer(arch, block_m * block_n)
    reads = depth * (block_m / groups[0] + block_n / groups[1]) / FMA_GROUP_SIDE / 4
    copies = ~has_producer * stage_bytes / CHUNK_BYTES / threads
    instructions = depth * sums + reads + copies * costs.copy + costs.step
    steps, stores = ceil_div(ceil_div(k, depth), parts), sums * costs.store
    blocks = ceil_div(batch * ceil_div(m, block_m) * ceil_div(n, block_n) * parts, multiprocessors)
    busy = blocks * waves * (steps * np.maximum(instructions / _SCHEDULERS, reads * costs.read) + stores / _SCHEDULERS)
    by_registers = arch.registers_per_block // (threads * (sums + _SPARE_REGISTERS))
    resident = np.where(has_producer, 1, np.minimum(arch.shared_bytes // (tiles.stages * stage_bytes), by_registers))
    alone = steps * np.maximum(instructions * costs.lone_wave, costs.latency) + stores + costs.block
    working = _slowest(busy, ceil_div(blocks, resident) * alone) / card.megahertz
    bytes_per_microsecond = card.memory_gigabytes_per_second * 1e3 * costs.memory_share
    moving = batch * 4 * ((m + n) * k + m * n) / bytes_per_microsecond
    adding = (parts > 1) * (costs.split_microseconds + batch * 8 * parts * m * n / bytes_per_microsecond)
    is_crowded = (k > LONGEST_IN_ORDER) & (sums > MOST_SUMS)
    return (_slowest(working, moving) + adding) * np.where(is_crowded, _CROWDED, 1)


def _has_producer(arch: Arch, area: Any) -> Any:
    """A smaller tile leaves room for more blocks without one."""
    return arch.has_wgmma & (area >= 128 * 128)


def _slowest(first: Any, second: Any) -> Any:
    return (first**4 + second**4) ** (1 / 4)
