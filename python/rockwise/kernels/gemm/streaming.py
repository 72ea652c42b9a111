"""Configs for a GEMM whose operands pass through its threads' registers, because they are computed or misaligned.

No copy can run far ahead there. So the tiles are small and k is split, until each multiprocessor holds enough blocks to
keep memory busy.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import ArgumentError
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.scheduling import power_of_two_from
from rockwise.layout.expr import ceil_div
from rockwise.targets.archs import CACHE_LINE_BYTES, Arch
from rockwise.targets.selection import usable_instructions

_STREAMED_LINES, _LEAST_LINES = 64, 16
_BLOCKS_TO_FILL, _LEAST_STEPS = 4, 4  # For each multiprocessor, and in each part of k.
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_SHORT_SPLITS = (1, 4, 8, 16, 32, 64)
_MOST_BESIDE_FRAGMENTS = 32


def streaming_configs(key: GemmKey, streamed: str, arch: Arch, multiprocessors: int, most: int) -> Iterator[GemmConfig]:
    """`streamed` is "a" or "b". A tile has at most `most` lines of the other."""
    dtype, others = as_dtype(key.dtype), key.m if streamed == "b" else key.n
    families = [x.family for x in usable_instructions(arch, dtype, dtype, key.precision) if not x.uses_tensor_memory]
    instruction = (
        "wgmma" if "wgmma" in families and dtype.bits == 16 else next((x for x in families if x != "wgmma"), "fma")
    )
    fields: dict[str, Any] = {"block_k": CACHE_LINE_BYTES // max(dtype.bytes, 2), "stages": 2, "loads": "async"}
    fields |= {"instruction": instruction, "swap_operands": (streamed == "b") if arch.vendor == "nvidia" else True}
    thread_counts = (
        (128, 256) if arch.vendor == "nvidia" else (256, 128)
    )  # On AMD, operands and masks take more registers.
    least = min(max(power_of_two_from(others), _LEAST_LINES), most)
    for lines, threads in itertools.product((least, 2 * least, 4 * least), thread_counts):
        m, n = (lines, _STREAMED_LINES) if streamed == "b" else (_STREAMED_LINES, lines)
        config = GemmConfig(block_m=m, block_n=n, threads=threads, **fields)
        try:
            tiling_of(config, arch, dtype, key.precision)
        except ArgumentError:
            continue
        yield split_to_fill(config, key, _BLOCKS_TO_FILL * multiprocessors, _LEAST_STEPS)


def fragment_configs(key: GemmKey, streamed: str, arch: Arch, multiprocessors: int, run: int) -> Iterator[GemmConfig]:
    """Those in which the streamed operand stays in mma.sync's registers, in runs of about this length."""
    dtype, others = as_dtype(key.dtype), key.m if streamed == "b" else key.n
    depths = [x.k for x in usable_instructions(arch, dtype, dtype, key.precision) if x.family == "mma"]
    if dtype.bits != 16 or 16 not in depths or others > _MOST_BESIDE_FRAGMENTS:
        return
    lines = max(power_of_two_from(others), 8)
    k_pack = min(max(run, 8), 32 if lines == 8 else 16)  # In longer runs, reads of the other operand share banks.
    m, n = (lines, _STREAMED_LINES) if streamed == "b" else (_STREAMED_LINES, lines)
    fields: dict[str, Any] = {"instruction": "mma", "swap_operands": streamed == "b", "loads": "async"}
    fields |= {"waves_m": 1 if streamed == "b" else 4, "k_pack": k_pack, "block_k": 8 * k_pack}
    stages = min(arch.shared_bytes // (2 * (m + n) * 8 * k_pack), 3)  # Every config must have room for both operands.
    config = GemmConfig(block_m=m, block_n=n, threads=128, stages=stages, **fields)
    yield split_to_fill(config, key, 2 * _BLOCKS_TO_FILL * multiprocessors, _LEAST_STEPS)


def streamed_misaligned_config(key: GemmKey, streamed: str, multiprocessors: int, in_words: bool) -> GemmConfig:
    """For 16-bit operands on Hopper. Where their lines are whole words, copies can run ahead after all."""
    others, own = (key.m, key.n) if streamed == "b" else (key.n, key.m)
    lines = max(power_of_two_from(others), _LEAST_LINES)
    is_wide = lines > 32 or (in_words and own >= 32 * multiprocessors)
    width, threads = (2 * _STREAMED_LINES, 256) if is_wide else (_STREAMED_LINES, 128)
    m, n = (lines, width) if streamed == "b" else (width, lines)
    config = GemmConfig(block_m=m, block_n=n, block_k=64, threads=threads, stages=3, swap_operands=streamed == "b")
    if in_words:
        config = replace(config, instruction="wgmma", loads="async", occupancy=2)
    else:
        config = replace(config, instruction="mma", loads="registers", stages=1, block_k=64 if lines <= 32 else 32)
    blocks = (8 if not is_wide else 3) * multiprocessors
    return config if key.k <= 192 else split_to_fill(config, key, blocks, 1 if key.k <= 1024 else 2)


def shallow_misaligned_config(key: GemmKey) -> GemmConfig:
    """Its time goes into storing single elements, which many small blocks overlap best."""
    n, k = (128, 16) if key.k <= 16 else (64, 32)
    return GemmConfig(block_m=64, block_n=n, block_k=k, threads=128, stages=1, instruction="mma", loads="registers")


def small_misaligned_config(key: GemmKey, multiprocessors: int) -> GemmConfig:
    """Each step waits for its loads, so a block takes as few as can be. All row counts share the config."""
    config = GemmConfig(block_m=32, block_n=32, block_k=64, threads=128, stages=2, instruction="mma", loads="registers")
    steps = ceil_div(key.k, config.block_k)
    enough = ceil_div(2 * _BLOCKS_TO_FILL * multiprocessors, key.batch * ceil_div(key.n, config.block_n))
    parts = min(enough, steps / 2, max(steps / 4, 32))  # Beyond that, adding the parts takes as long as it saves.
    return replace(config, split_k=next((x for x in _SHORT_SPLITS if x >= parts), _SHORT_SPLITS[-1]))


def split_to_fill(config: GemmConfig, key: GemmKey, blocks: int, least_steps: int) -> GemmConfig:
    """Into about so many blocks, as long as each has so many steps."""
    enough = ceil_div(blocks, key.tiles(config))
    parts = min(enough, max(key.k // (least_steps * config.block_k), 1))
    return replace(config, split_k=max(x for x in _SPLITS if x <= parts))
