"""Whether a `GemmConfig` fits an arch, and how it splits its tile among waves."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.errors import ArgumentError
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.layout.transforms import LayoutError
from rockwise.targets.archs import MBARRIER_BYTES, PAIR, STAGING_BYTES, Arch
from rockwise.targets.matrix import suits_a_pair, tensor_memory_columns
from rockwise.targets.selection import choose_tiling, needs_promotion, usable_instructions
from rockwise.targets.tiling import AccelTiling, FmaTiling

MAX_SPLIT = 256
_BARRIER_BYTES = 256


def with_fields(default: GemmConfig, config: GemmConfig | Mapping[str, Any] | None) -> GemmConfig:
    if config is None or isinstance(config, GemmConfig):
        return config or default
    names = [field.name for field in dataclasses.fields(GemmConfig)]
    if not isinstance(config, Mapping):
        raise ArgumentError(f"config must be a GemmConfig or a dict of its fields, not {config!r}")
    if unknown := [name for name in config if name not in names]:
        raise ArgumentError(f"a GEMM config has no field {unknown[0]!r}; its fields are {' '.join(names)}")
    return dataclasses.replace(default, **config)


def names_tcgen05(config: GemmConfig) -> bool:
    return config.instruction.startswith("tcgen05")


def is_paired(config: GemmConfig) -> bool:
    """Whether its two blocks lie along the rows of a tcgen05 instruction that they can share."""
    m, n, along = (
        (config.block_n, config.block_m, "n") if config.swap_operands else (config.block_m, config.block_n, "m")
    )
    return names_tcgen05(config) and (config.cluster, config.cluster_along) == (PAIR, along) and suits_a_pair(m, n)


def loaded_lines(config: GemmConfig) -> int:
    """Of both operands, which a block holds for one step."""
    halved = config.block_m if config.swap_operands else config.block_n
    return config.block_m + config.block_n - (halved // PAIR if is_paired(config) else 0)


def stage_bytes(config: GemmConfig, dtype: DType) -> int:
    """Of LDS, for the tiles of one step."""
    return loaded_lines(config) * config.block_k * dtype.bytes


def ring_room(arch: Arch, threads: int, staged_pieces: int, occupancy: int = 1) -> int:
    """The LDS that is left for the stages, beside the barriers and so many pieces of the result for each wave."""
    return arch.shared_bytes_at(occupancy) - staged_pieces * threads * STAGING_BYTES - _BARRIER_BYTES


def arch_for(config: GemmConfig, arch: Arch, specific: Arch | None) -> Arch:
    """Only the tuner gives such a config to a GPU whose arch stands in for its own."""
    return specific if specific is not None and names_tcgen05(config) else arch


def tiling_of(config: GemmConfig, arch: Arch, dtype: DType, precision: str | None) -> AccelTiling | None:
    """As the instructions see it, so transposed if the operands are swapped; None without matrix cores.

    Raises if the config does not fit.
    """
    try:
        return _checked_tiling(config, arch, dtype, precision)
    except LayoutError as error:
        raise ArgumentError(f"the config does not fit {dtype} on {arch}: {error}") from None


def _check_dot_products(config: GemmConfig, dtype: DType) -> None:
    if not dtype.is_float or dtype.bits < 16:
        raise LayoutError("the instruction 'dot' takes floats of 16 bits or more")
    if not config.k_pack or config.block_k % config.k_pack or config.threads % (config.block_k // config.k_pack):
        raise LayoutError("with the instruction 'dot', block_k / k_pack threads share out k, and must divide the block")
    lines = max(config.block_m, config.block_n)
    if lines * config.block_k % (config.threads * config.k_pack):
        raise LayoutError(f"the threads that do not share out k cannot take equal parts of {lines} lines")


def _checked_tiling(config: GemmConfig, arch: Arch, dtype: DType, precision: str | None) -> AccelTiling | None:
    candidates = usable_instructions(arch, dtype, dtype, precision)
    stage = stage_bytes(config, dtype) + 2 * MBARRIER_BYTES * arch.has_tma
    sums = config.block_m * config.block_n * accumulator_dtype(dtype).bytes // 4 // config.threads
    sums *= 1 + needs_promotion(arch, dtype, precision)
    registers = min(arch.registers_per_thread, arch.registers_per_block // config.occupancy // config.threads)
    limits = (
        ("threads", config.threads, arch.max_threads),
        ("parts of k", config.split_k, MAX_SPLIT),
        ("blocks in a cluster", config.cluster, arch.max_cluster),
        ("bytes of LDS for its stages", config.stages * stage, arch.shared_bytes_at(config.occupancy)),
        ("registers of sums in each thread", sums, registers - 32),
    )
    for what, needed, available in limits:
        if needed > available:
            raise LayoutError(f"it needs {needed} {what}, but the limit is {available}")
    if config.transposing_reads != "none" and not (dtype.bits == 16 and arch.has_transposing_read):
        raise LayoutError("transposing_reads is for 16-bit operands on gfx950")
    if config.instruction == "dot":
        _check_dot_products(config, dtype)
        return None
    if config.instruction == "fma" or (config.instruction == "auto" and not candidates):
        FmaTiling(config.block_m, config.block_n, config.threads, (1, 1))
        if config.block_k % (config.k_pack or 1):
            raise LayoutError(f"k_pack = {config.k_pack} does not divide block_k = {config.block_k}")
        return None
    named = [x for x in candidates if config.instruction in ("auto", x.name, x.family)]
    if not named:
        known = " ".join([*(x.name for x in candidates[-4:]), "fma"])
        raise LayoutError(f"there is no instruction '{config.instruction}'; there are such as {known}")
    if config.lds_layout != "swizzled" and config.instruction == "auto":
        named = [x for x in named if not x.reads_lds]
    if not (deep_enough := [x for x in named if config.block_k % x.k == 0]):
        raise LayoutError(f"block_k = {config.block_k} is no multiple of {min(x.k for x in named)}")
    m, n = (config.block_n, config.block_m) if config.swap_operands else (config.block_m, config.block_n)
    tiling = choose_tiling(deep_enough, m, n, config.threads)
    if config.waves_m:
        waves = config.waves_m, config.threads // tiling.instruction.threads // config.waves_m
        tiling = choose_tiling(deep_enough, m, n, config.threads, waves[::-1] if config.swap_operands else waves)
    instruction, run = tiling.instruction, tiling.instruction.a.run
    producer = instruction.threads if config.loads in ("best", "tma") else 0
    at_launch = arch.registers_per_block // config.occupancy // (config.threads + producer)
    if instruction.uses_tensor_memory:
        if (columns := 2 * tensor_memory_columns(instruction) * config.occupancy) > arch.tensor_memory_columns:
            raise LayoutError(f"it needs {columns} columns of tensor memory, but has {arch.tensor_memory_columns}")
    elif instruction.reads_lds and instruction.c.elements + 26 > at_launch:  # ptxas ignores what a producer gives up.
        raise LayoutError(f"{instruction.name} needs more than the {at_launch} registers that a thread starts with")
    if config.lds_layout != "swizzled" and instruction.reads_lds:
        raise LayoutError(f"{instruction.name} reads only swizzled tiles")
    packed, rest = divmod(config.k_pack or run, run)
    if rest or config.block_k % (packed * instruction.k) or (packed > 1 and not instruction.can_pack):
        raise LayoutError(f"k_pack = {config.k_pack} does not suit {instruction.name} and block_k = {config.block_k}")
    return tiling
