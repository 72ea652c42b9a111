"""Where convolutions on Hopper want other configs than plain GEMMs do. The numbers come from timings."""

from __future__ import annotations

from dataclasses import replace

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.config import ring_room, stage_bytes
from rockwise.kernels.gemm.rankings import Ranking
from rockwise.kernels.scheduling import power_of_two_from
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import CACHE_LINE_BYTES, Arch

WINDOW_LINE = 2.5  # A line that TMA finds through a window takes as long as so many of a plain matrix.
_LARGE_TILE, _CLUSTER_OF_SMALL_TILES = 128 * 128, 1.15
_DEEP, _SPLIT_OF_A_DEEP_K = 4096, 0.8
_SHORT, _TALL = 128, 256  # Pixels of a tile.
_THIN, _NARROW, _WIDEST_TALL = 16, 64, 96  # Its result's channels.
_LEAST_BUSY, _MOST_STAGES = 0.75, 8


def line_costs(results: int | None) -> tuple[float, float]:
    """Those of a and of b, for a convolution with windows. Few results have rules of their own."""
    return (1, WINDOW_LINE) if results is None else (WINDOW_LINE if results > _WIDEST_TALL else 1, 1)


def corrected(ranking: Ranking, k: int, arch: Arch) -> Ranking:
    """The model's times, as convolutions have shown them to be."""
    return [(time * _correction(config, k), config) for time, config in ranking] if arch.has_wgmma else ranking


def _correction(config: GemmConfig, k: int) -> float:
    if config.cluster > 1 and config.block_m * config.block_n < _LARGE_TILE:
        return _CLUSTER_OF_SMALL_TILES
    return _SPLIT_OF_A_DEEP_K if config.split_k > 1 and k >= _DEEP else 1


def for_few_channels(config: GemmConfig, dtype: DType, channels: int, results: int | None) -> GemmConfig:
    """Such a tap takes a shorter step. That favours the tallest tile, which need be no wider than the result.

    `results` is None where the pixels are the columns.
    """
    line = CACHE_LINE_BYTES // dtype.bytes
    if not line // 8 < channels <= line // 2:
        return config
    is_narrow = results is not None and results <= _NARROW and not config.swap_operands
    width = min(config.block_n, _NARROW) if is_narrow else config.block_n
    return replace(config, block_k=power_of_two_from(channels), block_n=width)


def for_few_results(
    config: GemmConfig, dtype: DType, pixels: int, channels: int, results: int, target: Target
) -> GemmConfig:
    """TMA is slow to pad the weights, which each tile loads again. So taller tiles and clusters share them."""
    if config.split_k > 1 or config.block_m < _SHORT or not results <= config.block_n <= _WIDEST_TALL:
        return config
    if results <= _THIN:
        return _tall(replace(config, block_n=_THIN), dtype, target)
    if channels % config.block_k == 0:
        return config
    if pixels >= _LEAST_BUSY * target.multiprocessors * _TALL:
        halved = config.block_k // 2
        config = _tall(replace(config, block_k=config.block_k if channels % halved else halved), dtype, target)
    return replace(config, cluster=2, cluster_along="m")


def _tall(config: GemmConfig, dtype: DType, target: Target) -> GemmConfig:
    depth = min(config.block_k, CACHE_LINE_BYTES // dtype.bytes)
    config = replace(config, block_m=_TALL, block_k=depth, threads=_TALL)
    room = ring_room(target.arch, config.threads, staged_pieces=2)
    return replace(config, stages=min(room // stage_bytes(config, dtype), _MOST_STAGES))
