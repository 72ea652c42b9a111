"""Chooses a GEMM's config from its sizes, without running anything."""

from __future__ import annotations

from rockwise import dtypes
from rockwise.dtypes import DType
from rockwise.kernels.gemm_config import GemmConfig
from rockwise.targets.archs import Arch
from rockwise.targets.selection import needs_promotion, usable_instructions

_TINY = 8  # A problem with no size above this gets a thread for each sum.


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
) -> GemmConfig:
    """A size of None stands for a large one."""
    instructions, line = usable_instructions(arch, dtype, dtype, precision), 128 // dtype.bytes
    is_small = m is not None and n is not None and max(m, n) <= 64
    if is_small and max(m or 0, n or 0) <= _TINY and k is not None and k <= _TINY:
        return GemmConfig(block_m=_TINY, block_n=_TINY, block_k=_TINY, threads=64, stages=1, instruction="fma")
    if not instructions:
        side = 32 if is_small else 64 if dtype is dtypes.f64 else 128
        return GemmConfig(block_m=side, block_n=side, block_k=16, threads=64 if is_small else 256, stages=2)
    if any(instruction.reads_lds for instruction in instructions):
        if is_small:
            return GemmConfig(block_m=64, block_n=64, block_k=line, threads=128, stages=4, persistent=True)
        width = 128 if needs_promotion(arch, dtype, precision) or (n is not None and n <= 128) else 256
        cluster = 1 if m is not None and m <= 128 else 2
        return GemmConfig(
            block_m=128, block_n=width, block_k=line, threads=256, stages=4, cluster=cluster, persistent=True
        )
    side = 32 if is_small else 64 if dtype is dtypes.f64 else 128
    if arch.vendor == "nvidia":
        return GemmConfig(block_m=side, block_n=side, block_k=line, threads=32 if is_small else 128, stages=3)
    threads = arch.wave_size if is_small else 256
    return GemmConfig(block_m=side, block_n=side, block_k=line, threads=threads, stages=1, swap_operands=True)
