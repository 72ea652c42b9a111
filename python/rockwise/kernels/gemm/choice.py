"""Chooses a GEMM's config from its sizes, without running anything."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.config import ring_room
from rockwise.kernels.gemm.model import WGMMA_ROWS, GemmSizes, Shapes, estimate, machine_of
from rockwise.kernels.gemm.multiply_adds import Operands, multiply_add_configs, multiply_add_times, uses_multiply_adds
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.targets.archs import CACHE_LINE_BYTES, PAIR, Arch
from rockwise.targets.cards import card_of
from rockwise.targets.selection import needs_promotion, usable_instructions

SMALL_SIDE = 64  # Up to this many rows and columns, a small tile serves.
_TINY = 8  # A problem with no size above this gets a thread for each sum.
_LARGE = 8192  # What a size that is not known counts as.
_ENDLESS = 1 << 20  # The same for cards whose size is a guess, so that no last wave of blocks decides.
_SHALLOW = 1024  # A small result with no deeper k is one wave's work.
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
# A model meets every m up to a few thousand with the same n and k. So those share a few configs, which are chosen
# to serve all of them well, and powers of two and square results best.
_MOST_CONFIGS = 12
_ROWS = (1, 16, 24, 32, 48, 64, 96, 128, 160, 192, *range(256, 1024, 64), *range(1024, 4097, 128))
_PADDED = 4  # How many times slower a tile counts that is at least half padding.
_WIDE = 1.03  # The same for one that streams too many lines.
_LARGE_F64 = GemmConfig(block_m=128, block_n=128, block_k=32, threads=256, stages=3, persistent=True, waves_m=2)
_F64_GAIN = 1.2
# (block_m, block_n, waves)
_TILES_OF_WAVES = (
    *((256, 256, 8), (128, 256, 8), (128, 128, 4), (64, 128, 4), (64, 64, 4)),
    *((32, 128, 4), (32, 64, 4), (16, 128, 4), (16, 64, 4)),
)


def choose_config(
    arch: Arch,
    dtype: DType,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    *,
    batch: int | None = 1,
    multiprocessors: int | None = None,
    a_layout: str = "mk",
    b_layout: str = "kn",
    precision: str | None = None,
    is_aligned: bool = True,
) -> GemmConfig:
    """A size of None stands for a large one."""
    is_small = m is not None and n is not None and max(m, n) <= SMALL_SIDE
    if is_small and max(m or 0, n or 0) <= _TINY and k is not None and k <= _TINY:
        return GemmConfig(block_m=_TINY, block_n=_TINY, block_k=_TINY, threads=64, stages=1, instruction="fma")
    is_slight = is_small and not arch.has_wgmma and k is not None and k <= _SHALLOW
    if not uses_multiply_adds(arch, dtype, precision) and (is_slight or not has_model(arch, dtype, precision)):
        plain = plain_config(arch, dtype, precision, is_small)
        if dtype is not dtypes.f64 or not arch.has_wgmma:
            return plain
        sizes = GemmSizes(batch or 1, *(_LARGE if size is None else size for size in (m, n, k)))
        return faster_of(plain, _LARGE_F64, _F64_GAIN, sizes, multiprocessors or card_of(arch).multiprocessors)
    large = _LARGE if arch.has_wgmma else _ENDLESS
    sizes = GemmSizes(batch or 1, *(large if size is None else max(size, 1) for size in (m, n, k)))
    pool = _candidates(arch, dtype, a_layout, b_layout, precision, is_aligned)
    return pool.best(sizes, multiprocessors or card_of(arch).multiprocessors)


def config_to_change(arch: Arch, dtype: DType, **options: Any) -> GemmConfig:
    """What a dict of fields changes, whatever the sizes. Without wgmma it leaves room, so that most changes fit."""
    if arch.has_wgmma and has_model(arch, dtype, options["precision"]):
        return choose_config(arch, dtype, **options)
    return plain_config(arch, dtype, options["precision"], is_small=False)


def has_model(arch: Arch, dtype: DType, precision: str | None) -> bool:
    return dtype is not dtypes.f64 and bool(usable_instructions(arch, dtype, dtype, precision))


def plain_config(arch: Arch, dtype: DType, precision: str | None, is_small: bool) -> GemmConfig:
    side, line = 32 if is_small else 64 if dtype is dtypes.f64 else 128, CACHE_LINE_BYTES // dtype.bytes
    if not usable_instructions(arch, dtype, dtype, precision):
        return GemmConfig(block_m=side, block_n=side, block_k=16, threads=64 if is_small else 256, stages=2)
    if arch.vendor == "nvidia":
        # Loads through registers hold a whole step there, and have two stages at most.
        depth, stages = (line, 3) if arch.async_copy_bytes else (line // 2, 2)
        return GemmConfig(block_m=side, block_n=side, block_k=depth, threads=32 if is_small else 128, stages=stages)
    threads = arch.wave_size if is_small else 256
    return GemmConfig(block_m=side, block_n=side, block_k=line, threads=threads, stages=1, swap_operands=True)


def faster_of(small: GemmConfig, large: GemmConfig, gain: float, sizes: Any, multiprocessors: int) -> GemmConfig:
    """The large tile is `gain` times faster for its area, but may leave more multiprocessors idle."""

    def area_of_a_multiprocessor(config: GemmConfig) -> int:
        tiles = sizes.batch * ceil_div(sizes.m, config.block_m) * ceil_div(sizes.n, config.block_n)
        return ceil_div(tiles, multiprocessors) * config.block_m * config.block_n

    return large if area_of_a_multiprocessor(large) < gain * area_of_a_multiprocessor(small) else small


def promising_configs(
    arch: Arch,
    dtype: DType,
    sizes: GemmSizes,
    multiprocessors: int,
    a_layout: str = "mk",
    b_layout: str = "kn",
    precision: str | None = None,
) -> list[GemmConfig]:
    """All that the model knows, those that it expects most of first."""
    pool = _candidates(arch, dtype, a_layout, b_layout, precision, True)
    return [pool.configs[number] for number in np.argsort(pool.times(sizes, multiprocessors), kind="stable")]


class _Pool:
    def __init__(
        self, configs: list[GemmConfig], arch: Arch, dtype: DType, precision: str | None, operands: Operands
    ) -> None:
        self.configs, self._shapes = configs, Shapes(configs, arch, dtype.bytes)
        self._kind, self._operands = (arch, dtype, precision), operands
        self._shortlist = functools.lru_cache(maxsize=1024)(self._find_shortlist)

    def times(self, sizes: GemmSizes, multiprocessors: int) -> np.ndarray:
        arch, dtype, _ = self._kind
        if uses_multiply_adds(*self._kind):
            return multiply_add_times(self._shapes, sizes, self._operands, arch, multiprocessors)
        machine = machine_of(arch, multiprocessors)
        times = estimate(self._shapes, sizes, dtype.bytes, multiprocessors, machine, needs_promotion(*self._kind))
        # A taller tile than the rows need only multiplies padding. Hopper's timings have been fitted as they are.
        return (
            times if arch.has_wgmma else np.where(self._shapes.m < np.maximum(2 * sizes.m, 17), times, times * _PADDED)
        )

    def _plain_times(self, sizes: GemmSizes, multiprocessors: int) -> np.ndarray:
        """Beside a few rows, Hopper streams a plain matrix fastest in tiles of as many lines as one wgmma takes."""
        is_wide = (self._shapes.m < WGMMA_ROWS) & (self._shapes.n > WGMMA_ROWS) & self._kind[0].has_wgmma
        return self.times(sizes, multiprocessors) * np.where(is_wide, _WIDE, 1)

    def best(self, sizes: GemmSizes, multiprocessors: int) -> GemmConfig:
        pool = self if sizes.m > _ROWS[-1] else self._shortlist(sizes._replace(m=None), multiprocessors)
        return pool.configs[pool._plain_times(sizes, multiprocessors).argmin()]

    def _find_shortlist(self, sizes: GemmSizes, multiprocessors: int) -> _Pool:
        """Again and again, it takes the config that gains most over all row counts."""
        rows = np.array([*_ROWS, min(sizes.n, _ROWS[-1])])[:, None]
        is_usual = (rows & (rows - 1) == 0) | (rows == sizes.n)
        times = self._plain_times(sizes._replace(m=rows), multiprocessors)
        losses = (times / times.min(axis=1, keepdims=True)) ** 2 * np.where(is_usual, 10, 1 + (rows % 256 == 0))
        chosen, least = [], np.full(rows.shape, np.inf)
        for _ in range(_MOST_CONFIGS - uses_multiply_adds(*self._kind)):  # There one row has a config of its own.
            chosen.append(int(np.minimum(losses, least).sum(axis=0).argmin()))
            least = np.minimum(losses[:, chosen[-1:]], least)
        return _Pool([self.configs[number] for number in dict.fromkeys(chosen)], *self._kind, self._operands)


@functools.cache
def _candidates(
    arch: Arch, dtype: DType, a_layout: str, b_layout: str, precision: str | None, is_aligned: bool
) -> _Pool:
    if uses_multiply_adds(arch, dtype, precision):
        configs = multiply_add_configs(arch, b_layout)
    elif arch.has_wgmma:
        configs = _for_warpgroups(arch, dtype, a_layout, b_layout, needs_promotion(arch, dtype, precision))
    elif any(x.uses_tensor_memory for x in usable_instructions(arch, dtype, dtype, precision)):
        configs = _for_tensor_memory(arch, dtype, a_layout, b_layout)
    else:
        configs = _for_waves(arch, dtype, a_layout, b_layout, precision)
    return _Pool(configs, arch, dtype, precision, Operands(a_layout, b_layout, is_aligned))


def _for_waves(arch: Arch, dtype: DType, a_layout: str, b_layout: str, precision: str | None) -> list[GemmConfig]:
    """For MFMA, WMMA and mma.sync."""
    plain, configs = plain_config(arch, dtype, precision, is_small=False), list[GemmConfig]()
    fields: dict[str, Any] = {}
    if arch.has_transposing_read and dtype.bits == 16 and (a_layout, b_layout) != ("mk", "nk"):
        fields["transposing_reads"] = "both"
    # Direct-to-LDS loads cannot transpose. 8-bit operands that would need it are repacked first.
    if CHUNK_BYTES in arch.direct_to_lds_bytes and (dtype.bits <= 16 or (a_layout, b_layout) == ("mk", "nk")):
        fields["stages"] = 2
    if arch.vendor == "amd":  # The 16 x 16 MFMA is as fast as the 32 x 32 one, and draws less power.
        instructions = usable_instructions(arch, dtype, dtype, precision)
        fields["instruction"] = max(instructions, key=lambda x: (-x.m, x.k)).name
    is_rdna = arch.vendor == "amd" and arch.wave_size == 32
    for (m, n, waves), lines in itertools.product(_TILES_OF_WAVES, (1, 2)):
        threads = 256 if is_rdna and m * n > 64 * 128 else waves * arch.wave_size
        config = dataclasses.replace(
            plain, block_m=m, block_n=n, block_k=lines * plain.block_k, threads=threads, **fields
        )
        stage_bytes = (m + n) * config.block_k * dtype.bytes
        if arch.has_tma and 2 * config.stages * stage_bytes > arch.shared_bytes:
            # No second block can cover its epilogue, so its producer runs ahead into the next tile.
            config = dataclasses.replace(config, persistent=True)
        has_registers = m * n // threads <= (64 if is_rdna else 128) and stage_bytes // threads <= 256 // (1 + is_rdna)
        has_registers &= not (arch.has_accumulator_registers and waves == 8 and dtype.bits == 32)
        if has_registers and config.stages * stage_bytes <= arch.shared_bytes and (lines == 1 or m <= 32):
            configs += [dataclasses.replace(config, split_k=parts) for parts in _SPLITS]
    return configs


def _for_warpgroups(arch: Arch, dtype: DType, a_layout: str, b_layout: str, promotes: bool) -> list[GemmConfig]:
    configs, most_sums = [], 104 if promotes else 128
    for tile, lines in itertools.product(_tiles(), (1, 2)):
        m, n = tile["block_m"], tile["block_n"]
        is_whole = has_whole_lines(m, n, dtype, a_layout, b_layout)
        room = ring_room(arch, tile["threads"], staged_pieces=1 if m * n > 128 * 208 else 2)
        stages = min(room // ((m + n) * lines * CACHE_LINE_BYTES), 8)
        if is_whole and stages >= 4 and m * n // tile["threads"] <= most_sums:
            plain = GemmConfig(**tile, block_k=lines * CACHE_LINE_BYTES // dtype.bytes, stages=stages, persistent=True)
            configs += [dataclasses.replace(plain, split_k=parts) for parts in _SPLITS if parts == 1 or n % 64 == 0]
            configs += [dataclasses.replace(plain, cluster=2, cluster_along=axis) for axis in ("m", "n") if m >= 64]
    return configs


def _for_tensor_memory(arch: Arch, dtype: DType, a_layout: str, b_layout: str) -> list[GemmConfig]:
    """The instruction has its full rate only with 128 rows, so with fewer the operands swap."""
    configs = []
    for m, n in (*((128, n) for n in range(32, 257, 32)), (64, 128), (32, 128), (16, 128)):
        threads, depth = 128 if n <= 128 else 256, CACHE_LINE_BYTES // dtype.bytes
        room = ring_room(arch, threads, staged_pieces=2)
        stages = min(room // ((m + n) * CACHE_LINE_BYTES), 8)
        if has_whole_lines(m, n, dtype, a_layout, b_layout):
            plain = GemmConfig(block_m=m, block_n=n, block_k=depth, threads=threads, stages=stages, persistent=True)
            plain = dataclasses.replace(plain, instruction="tcgen05", swap_operands=m < 128)
            configs += [dataclasses.replace(plain, split_k=parts) for parts in _SPLITS if parts == 1 or n % 64 == 0]
            if m == 128 and has_whole_lines(m, n // PAIR, dtype, a_layout, b_layout):
                stages = min(room // ((m + n // PAIR) * CACHE_LINE_BYTES), 8)
                configs.append(dataclasses.replace(plain, cluster=PAIR, stages=stages))
    return configs


def has_whole_lines(m: int, n: int, dtype: DType, a_layout: str, b_layout: str) -> bool:
    """A tile that is contiguous along m or n is loaded in whole swizzled lines."""
    return not (dtype.bits == 16 and ((a_layout == "km" and m % 64) or (b_layout == "kn" and n % 64)))


def _tiles() -> Iterator[dict[str, Any]]:
    for m, threads, widths in ((64, 128, range(32, 257, 32)), (128, 256, range(32, 257, 16))):
        yield from ({"block_m": m, "block_n": n, "threads": threads} for n in widths)
    yield {"block_m": 192, "block_n": 128, "threads": 384}
    yield {"block_m": 256, "block_n": 128, "threads": 256}
    # With few rows, the operands swap: wgmma's n can be small, and TMA is slow to fill a tile with zeros.
    for m, (n, threads) in itertools.product((8, 16, 32), ((64, 128), (128, 128), (256, 256))):
        yield {"block_m": m, "block_n": n, "threads": threads, "swap_operands": True}
