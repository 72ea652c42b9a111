"""The configs of a GEMM with a packed weight. A step is always 128 columns, as the layout's are."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType, as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.key import GemmKey
from rockwise.layout.expr import ceil_div
from rockwise.runtime.packed_weight import STEP
from rockwise.targets.archs import CACHE_LINE_BYTES, Arch
from rockwise.targets.selection import usable_instructions

_LEAST_PREFETCHED_GROUP = 16
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_LEAST_STEPS = 4  # Of each part of a split.
_MOST_STAGES = 8
_STAGING_BYTES = 128  # For each thread, so that its wave can store through LDS.


@dataclass(frozen=True)
class Weights:
    """The format of a packed weight."""

    bits: int
    group_size: int | None  # None if a row is one group.
    group_dtypes: tuple[DType, ...]  # Of the scales, and of any zero points.

    @property
    def has_tiny_groups(self) -> bool:
        """Their scales would crowd LDS, so each thread reads its own from global memory."""
        return (self.group_size or STEP) < _LEAST_PREFETCHED_GROUP

    def lines(self, block_n: int, arch: Arch) -> int:
        """How many groups' scales a step loads: all that it may touch, and enough to make a box of TMA."""
        group = self.group_size or STEP
        touched = ceil_div(STEP - math.gcd(group, STEP), group) + 1 if STEP % group else STEP // group
        multiple = max(ceil_div(CACHE_LINE_BYTES, block_n), 2) if arch.has_tma else 1
        return ceil_div(touched, multiple) * multiple

    def step_bytes(self, block_n: int, arch: Arch) -> int:
        lines = 0 if self.has_tiny_groups else self.lines(block_n, arch)
        return block_n * (STEP * self.bits // 8 + lines * sum(x.bytes for x in self.group_dtypes))


def default_config(key: GemmKey, weights: Weights, arch: Arch, multiprocessors: int) -> GemmConfig:
    """The lowest tile that holds all the rows, so that each weight is unpacked once. Splits then fill the GPU."""
    dtype = as_dtype(key.dtype)
    tiles = _tiles(arch, dtype, key.precision)
    fitting = [x for tile in tiles if (x := _config(tile, weights, arch, dtype, key.precision))]
    height = next((x for x in fitting if x.block_m >= key.m), fitting[-1]).block_m

    def columns_of_a_multiprocessor(config: GemmConfig) -> int:
        return ceil_div(key.tiles(config), multiprocessors) * config.block_n

    config = min((x for x in reversed(fitting) if x.block_m == height), key=columns_of_a_multiprocessor)
    return dataclasses.replace(config, split_k=_split(config, key, arch, multiprocessors))


def other_configs(key: GemmKey, weights: Weights, arch: Arch, multiprocessors: int) -> Iterator[GemmConfig]:
    """Those with the fewest changes to the default come first."""
    dtype, default = as_dtype(key.dtype), default_config(key, weights, arch, multiprocessors)
    heights = [x for x in (default.block_m, default.block_m // 2, default.block_m * 2) if 8 <= x < 2 * max(key.m, 16)]
    widths, threads = (dict.fromkeys([x, 128, 256, 64]) for x in (default.block_n, default.threads))
    choices = heights, widths, threads, dict.fromkeys([default.occupancy, 1, 2]), (1, 2, 0.5)
    for _, *tile, occupancy, factor in sorted(_with_changes_counted(choices), key=lambda x: x[0]):
        if config := _config(tuple(tile), weights, arch, dtype, key.precision, occupancy):
            split_k = _split(config, key, arch, multiprocessors) * factor
            if 1 <= split_k <= max(ceil_div(key.k, STEP) // 2, 1):
                yield dataclasses.replace(config, split_k=int(split_k))


def _with_changes_counted(choices: tuple) -> Iterator[tuple]:
    for numbered in itertools.product(*map(enumerate, choices)):
        yield sum(number > 0 for number, _ in numbered), *(choice for _, choice in numbered)


def lightest_config(arch: Arch, dtype: DType, precision: str | None) -> GemmConfig:
    """For misaligned arrays, which pass through registers one element at a time."""
    config = _plain((16, 64, 4 * arch.wave_size), arch, dtype, precision)
    return dataclasses.replace(config, stages=1)


def for_tiling(config: GemmConfig) -> GemmConfig:
    """The same split among waves, with steps that `tiling_of` finds room for. It takes both operands to be unpacked."""
    return dataclasses.replace(config, block_k=32, stages=1)


def is_rdna(arch: Arch) -> bool:
    return arch.vendor == "amd" and arch.wave_size == 32


def _tiles(arch: Arch, dtype: DType, precision: str | None) -> list[tuple[int, int, int]]:
    """(block_m, block_n, threads), from the lowest to the tallest."""
    if not usable_instructions(arch, dtype, dtype, precision):
        return [(16, 64, 256), (32, 64, 256), (64, 64, 256)]
    if arch.has_wgmma:
        return [*((m, 128, 256) for m in (8, 16, 32, 64, 128)), (128, 256, 256)]
    if arch.vendor == "nvidia":
        return [*((m, 128, 256) for m in (8, 16, 32, 64)), (64, 256, 256)]
    return [(16, 64, 4 * arch.wave_size), (32, 128, 256), (64, 128, 256), (128, 128, 256)]


def _plain(tile: tuple[int, ...], arch: Arch, dtype: DType, precision: str | None) -> GemmConfig:
    """The waves lie side by side along n, so that no two unpack the same weights."""
    m, n, threads = tile
    config = GemmConfig(block_m=m, block_n=n, block_k=STEP, threads=threads, stages=1)
    if not (found := [x for x in usable_instructions(arch, dtype, dtype, precision) if not x.uses_tensor_memory]):
        return config
    name = max(found, key=lambda x: (-x.m, x.k)).name if arch.vendor == "amd" else "wgmma" if arch.has_wgmma else "mma"
    return dataclasses.replace(config, instruction=name, swap_operands=True, waves_m=1)


def _config(
    tile: tuple[int, ...], weights: Weights, arch: Arch, dtype: DType, precision: str | None, occupancy: int = 1
) -> GemmConfig | None:
    """With as many stages as serve. None if it does not fit."""
    config = dataclasses.replace(_plain(tile, arch, dtype, precision), occupancy=occupancy)
    try:
        uses_fma = tiling_of(for_tiling(config), arch, dtype, precision) is None
    except ArgumentError:
        return None
    room = arch.shared_bytes_at(occupancy) - config.threads * _STAGING_BYTES * arch.has_tma - 1024
    room -= uses_fma * config.block_n * STEP * dtype.bytes  # Plain multiply-adds read the weights from LDS.
    stages = room // (config.block_m * STEP * dtype.bytes + weights.step_bytes(config.block_n, arch))
    most = _MOST_STAGES if arch.has_tma else 4 if arch.async_copy_bytes else 1 if is_rdna(arch) else 2
    return dataclasses.replace(config, stages=min(stages, most), persistent=arch.has_wgmma) if stages > 0 else None


def _split(config: GemmConfig, key: GemmKey, arch: Arch, multiprocessors: int) -> int:
    """Without a producer that runs far ahead, a multiprocessor needs several blocks to keep enough loads in flight."""
    blocks = multiprocessors * (
        config.occupancy if arch.has_tma or config.block_m > 32 else 2 + 2 * (config.stages < 3)
    )
    most = min(blocks // key.tiles(config), ceil_div(key.k, STEP) // _LEAST_STEPS)
    return max(x for x in _SPLITS if x <= max(most, 1))
