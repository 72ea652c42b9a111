"""The configs of an f32 GEMM on NVIDIA, where it has no matrix instruction, and a model of their times.

Such a kernel is bound by the instructions that it issues. A large tile for each thread spends the fewest on reading
LDS. A small result needs small tiles, or a split of k, to reach all multiprocessors.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.long_sums import MOST_SUMS, longest_in_order
from rockwise.kernels.gemm.model import GemmSizes, Shapes, slowest
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.targets.archs import Arch
from rockwise.targets.cards import card_of
from rockwise.targets.tiling import FMA_GROUP_SIDE, FMA_GROUPS

# (block_m, block_n, threads), and for those that TMA loads on Hopper, how many blocks share a multiprocessor.
_TILES_FOR_TMA = {(256, 128, 256): 1, (128, 128, 256): 1, (128, 64, 128): 2, (64, 64, 128): 2, (128, 32, 128): 2}
# The same for those that their threads load, by the depth of a step. Shallow steps leave room for more blocks.
_TILES_FOR_THREADS = {
    8: ((64, 128, 256), (64, 64, 128), (64, 32, 128), (32, 64, 64)),
    16: ((128, 128, 256), (128, 64, 128), (64, 64, 64), (64, 64, 128), (128, 32, 128), (64, 32, 64), (32, 64, 64)),
    32: (
        *((64, 64, 128), (128, 32, 128), (64, 32, 128), (32, 64, 64), (32, 32, 128)),
        *((128, 16, 128), (16, 64, 64), (8, 64, 64), (64, 8, 64), (16, 16, 64)),
    ),
}
_LARGE_TILES = (128, 128, 256), (128, 64, 128)  # Other archs take these, and no shallow steps.
_MOST_BYTES_OF_PARTS = 1 << 27
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_DEPTH, _BYTES, _SHARPNESS = 32, 4, 4
_UNFIT = 10  # How many times slower a config counts that lacks registers or TMA, or takes too much workspace.
_SCHEDULERS, _SPARE_REGISTERS = 4, 48
REPACKING_WORK = 1 << 25  # From this many products on, two more launches may cost less than slow loads.


@dataclass(frozen=True)
class Costs:
    """In cycles of a multiprocessor, unless they say otherwise. `tools/fit_f32_model.py` fits them to an H200."""

    read: float = 2.29  # Of LDS, for a wave's vector.
    copy: float = 34.4  # One asynchronous copy of a vector, with its address and its mask.
    element_copy: float = 16.1
    element_in_lds: float = 1  # For how long a wave's copy of elements keeps LDS busy.
    along_k: float = 0.0912  # The share of multiply-adds that meet in the register banks, for each such operand.
    step: float = 24.6  # What else a step takes.
    producer_step: float = 283
    lone_wave: float = 1.12  # For each instruction, where no other wave covers its stalls.
    stalls: float = 0.228  # The share of time that a block waits at its barriers, where no other block runs.
    latency: float = 786  # Of a load, which the stages in flight must cover.
    store: float = 9.71  # For each of a thread's sums.
    element_store: float = 15.4
    lone_store: float = 0.155
    setup: float = 21.9  # Of a wave.
    block: float = 271  # From its start until its first tiles have arrived.
    producer: float = 747  # The same with TMA.
    reading: float = 1.13  # How many times longer than at the memory's full rate.
    short_lines: float = 3.08  # The elements by which each line of a step seems longer, if it runs along k.
    writing: float = 1.11
    element_writing: float = 1.59
    repacking: float = 2.12
    launch_microseconds: float = 1.8
    split_microseconds: float = 0.841
    part_microseconds: float = 0.0137
    parts: float = 0.677
    repacking_microseconds: float = 7.1


class Operands(NamedTuple):
    """How a and b lie in memory."""

    a_layout: str = "mk"
    b_layout: str = "kn"
    are_aligned: bool = True


_FITTED = Costs()


def uses_multiply_adds(arch: Arch, dtype: DType, precision: str | None) -> bool:
    return arch.vendor == "nvidia" and dtype is dtypes.f32 and precision != "tf32"


def least_side_to_repack(arch: Arch, is_aligned: bool) -> int:
    """Of the result. An aligned operand is only copied to turn it across k.

    On Hopper, only tiles that TMA loads are repacked, and the model weighs them against those that need no copy.
    """
    return 1536 if is_aligned else 64 if arch.has_wgmma else 512


def multiply_add_configs(arch: Arch, b_layout: str) -> list[GemmConfig]:
    configs = []
    for (m, n, threads), occupancy in _TILES_FOR_TMA.items() if arch.has_wgmma else ():
        if m * n > MOST_SUMS * threads and b_layout == "nk":  # A thread's longer side is fastest along b's k.
            m, n = n, m
        fields: dict[str, Any] = {"stages": 4, "persistent": True, "occupancy": occupancy}
        configs.append(GemmConfig(block_m=m, block_n=n, block_k=_DEPTH, threads=threads, **fields))
    by_depth = _TILES_FOR_THREADS
    if not arch.has_wgmma:  # Without asynchronous copies, registers hold a whole step, so it is half as deep.
        by_depth = {_DEPTH if arch.async_copy_bytes else _DEPTH // 2: (*_LARGE_TILES, *_TILES_FOR_THREADS[_DEPTH])}
    for depth, tiles in by_depth.items():
        fields = {"block_k": depth, "stages": 3 if arch.async_copy_bytes and depth > 8 else 2, "loads": "async"}
        configs += [GemmConfig(block_m=m, block_n=n, threads=threads, **fields) for m, n, threads in tiles]
    return [replace(x, split_k=parts) for x in configs for parts in (_SPLITS if x.block_k > 8 else (1,))]


def multiply_add_times(
    tiles: Shapes, sizes: GemmSizes, operands: Operands, arch: Arch, multiprocessors: int, costs: Costs = _FITTED
) -> np.ndarray:
    """In microseconds."""
    (batch, m, n, k), card = (np.asarray(size, float) for size in sizes), card_of(arch)
    is_wide = np.minimum(m, n) >= least_side_to_repack(arch, operands.are_aligned)
    is_repacked = is_wide & (batch * m * n * k >= REPACKING_WORK) & (tiles.has_producer | (not arch.has_wgmma))
    by_elements, has_odd_rows = ~is_repacked & (not operands.are_aligned), (n % 4 > 0) & (tiles.split_k == 1)
    along_k = (operands.a_layout == "mk") * m, (operands.b_layout == "nk") * n
    is_long = k > longest_in_order(tiles.split_k)
    groups = np.array([FMA_GROUPS[count] for count in tiles.threads]).T
    sums, elements = tiles.m * tiles.n / tiles.threads, (tiles.m + tiles.n) * tiles.k

    # What one wave does in a step, and for its tile.
    reads = tiles.k * (tiles.m / groups[0] + tiles.n / groups[1]) / FMA_GROUP_SIDE * _BYTES / CHUNK_BYTES
    copies = np.where(tiles.has_producer, 0, elements / tiles.threads)
    instructions = tiles.k * sums * (1 + costs.along_k * ~is_repacked * sum(x > 0 for x in along_k)) + reads
    instructions = instructions + copies * np.where(by_elements, costs.element_copy, costs.copy * _BYTES / CHUNK_BYTES)
    instructions = instructions + np.where(tiles.has_producer, costs.producer_step, costs.step)
    in_lds = reads * costs.read + copies * by_elements * costs.element_in_lds
    steps = ceil_div(ceil_div(k, tiles.k), tiles.split_k)
    ends = sums * np.where(has_odd_rows, costs.element_store, costs.store) + costs.setup

    # What the busiest multiprocessor has to issue, and how long its blocks take if nothing else holds them up.
    blocks = ceil_div(batch * ceil_div(m, tiles.m) * ceil_div(n, tiles.n) * tiles.split_k, multiprocessors)
    blocks = np.where(blocks > 1, ceil_div(blocks, tiles.occupancy) * tiles.occupancy, 1)  # They take equal shares.
    waves = ceil_div(blocks * tiles.threads, _SCHEDULERS * arch.wave_size)  # Of a scheduler.
    for_a_wave = steps * slowest(_SHARPNESS, instructions, _SCHEDULERS * in_lds) + ends
    by_registers = arch.registers_per_block // (tiles.threads * (sums * (1.5 + is_long) + _SPARE_REGISTERS))
    fitting = np.minimum(arch.shared_bytes // (tiles.stages * elements * _BYTES), by_registers)
    resident = np.minimum(np.where(tiles.has_producer, tiles.occupancy, np.maximum(fitting, 1)), blocks)
    stalls = np.where(tiles.has_producer, 0, costs.stalls) / resident
    alone = steps * slowest(_SHARPNESS, instructions * costs.lone_wave, costs.latency / (tiles.stages - 1))
    alone = alone + ends * costs.lone_store + np.where(tiles.has_producer, costs.producer, costs.block)
    working = slowest(_SHARPNESS, waves * for_a_wave * (1 + stalls), blocks / resident * alone) / card.megahertz

    per_element = batch * _BYTES / (card.memory_gigabytes_per_second * 1e3)
    reading = k * (m + n + sum(along_k) * costs.short_lines / tiles.k) * costs.reading
    moving = (reading + m * n * np.where(has_odd_rows, costs.element_writing, costs.writing)) * per_element
    for_a_part = costs.part_microseconds + m * n * per_element * costs.parts
    adding = (tiles.split_k > 1) * (costs.split_microseconds + tiles.split_k * for_a_part)
    copied = k * (sum(along_k) if operands.are_aligned else m + n)
    repacking = is_repacked * (copied > 0) * (costs.repacking_microseconds + copied * per_element * costs.repacking)
    times = costs.launch_microseconds + slowest(_SHARPNESS, working, moving) + adding + repacking
    is_unfit = (is_long & (sums > MOST_SUMS)) | (tiles.has_producer & by_elements)
    is_unfit |= (tiles.split_k > 1) & (batch * m * n * tiles.split_k * _BYTES > _MOST_BYTES_OF_PARTS)
    return times * np.where(is_unfit, _UNFIT, 1)
