"""The fp8 matmul with f32 scales that vary along k, or with operands of two flavours."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.errors import ArgumentError
from rockwise.base.symbolic import divides
from rockwise.kernels.family import Buffer
from rockwise.kernels.gemm.blocks import WIDE_TILE, BlockLoads
from rockwise.kernels.gemm.calls import default_config
from rockwise.kernels.gemm.candidates import candidates_for
from rockwise.kernels.gemm.choice import faster_of
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.packed_configs import is_rdna
from rockwise.layout.tiles import CHUNK_BYTES
from rockwise.ops.scaled_matmul import BLOCK_MATMUL, F32_BLOCK, Blocks
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import WARPGROUP, Arch, find_arch, specific_archs
from rockwise.targets.selection import usable_instructions

_MOST_SUMS = 64  # Of a thread. It holds as many partial sums, and the scales of two steps.
_MOST_THREADS, _MOST_STAGES = 256, 8
_WIDE_GAIN = 1.15
_LEAST_K = 32  # A shallower product would get plain multiply-adds.


class BlockGemmFamily(ContractionFamily):
    name, ops = "block_matmul", (BLOCK_MATMUL,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        a, (_, m, n) = problem.operands[0], problem.shape
        return GemmKey.of((1, m, n, a.shape[1]), a.dtype, problem.result_dtype, "mk", "nk", None)

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        a, b, *_ = problem.operands
        usable_instructions(target.arch, a.dtype, b.dtype)  # It raises if there are none.
        key, arch = self.key(problem).with_size_classes(), _without_tensor_memory(target.arch)
        key = dataclasses.replace(key, k=max(key.k, _LEAST_K))
        config = _with_room(default_config(key, arch, target.multiprocessors), problem.attrs, arch)
        is_large = arch.has_wgmma and config.block_m == config.block_n == F32_BLOCK and config.split_k == 1
        wide = dataclasses.replace(config, block_n=WIDE_TILE[1], stages=4)
        return faster_of(config, wide, _WIDE_GAIN, key, target.multiprocessors) if is_large else config

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        arch, found = _without_tensor_memory(target.arch), {self.default_config(problem, target): None}
        for config in candidates_for(self.key(problem), arch, target.multiprocessors):
            try:
                if tiling_of(config := _with_room(config, problem.attrs, arch), arch, problem.operands[0].dtype, None):
                    found[config] = None
            except ArgumentError:
                continue
        return found

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        a, b, *_ = problem.operands
        data = [
            Operand(x, y.dtype.name, (lines, "k"), contiguous_axis=1) for x, y, lines in (("a", a, "m"), ("b", b, "n"))
        ]
        blocks = [(name, lines) for name, lines in zip("ab", problem.attrs, strict=True) if lines]
        scales = [
            Operand(f"{name}_scale", "f32", (f"{name}_lines", "blocks"), contiguous_axis=_vector_axis(buffer, lines))
            for (name, lines), buffer in zip(blocks, problem.operands[2:], strict=True)
        ]
        operands = list(zip([*data, *scales], problem.operands, strict=True))
        return Plan(
            BlockLoads(a.dtype, None, b.dtype, problem.attrs), by_batch_row_and_column(*problem.shape), operands
        )


def _vector_axis(scales: Buffer, lines: int) -> int | None:
    """Scales that are loaded in vectors are declared contiguous. Others must not keep a call from the aligned code."""
    (count, _), (along_lines, along_k), per_vector = scales.shape, scales.strides, CHUNK_BYTES // scales.dtype.bytes
    is_whole = scales.is_aligned and divides(per_vector, count) and divides(per_vector, along_k)
    return 0 if lines == 1 and along_lines == 1 and is_whole else None


def _without_tensor_memory(arch: Arch) -> Arch:
    """With tcgen05, each step's sums would pass through it on their way to the scales."""
    return find_arch(arch.stand_in) if arch.stand_in else arch


def _with_room(config: GemmConfig, blocks: Blocks, arch: Arch) -> GemmConfig:
    """A plain GEMM's config, with steps of at most one block, and registers for a second set of sums."""
    # A thread's sums lie in a few rows and many columns, so a scale for each column takes many registers.
    most = _MOST_SUMS // (2 if blocks.b == 1 else 1)
    most //= 2 if is_rdna(arch) or specific_archs(arch.name) else 1  # RDNA and sm_100 spill otherwise.
    m, n, threads = config.block_m, config.block_n, config.threads
    while m * n > most * threads:
        if arch.has_wgmma and m > 64 * threads // WARPGROUP:  # A warpgroup takes 64 rows at once.
            m //= 2
        elif threads < _MOST_THREADS and not arch.has_wgmma:
            threads *= 2
        else:
            n = 1 << (n - 1).bit_length() - 1
    depth, stages = min(config.block_k, F32_BLOCK), config.stages
    if arch.has_wgmma:
        stages = min(stages * (config.block_m + config.block_n) * config.block_k // ((m + n) * depth), _MOST_STAGES)
    elif arch.vendor == "nvidia":  # Beside a producer for TMA, the other threads would have too few registers.
        config = dataclasses.replace(config, loads="async", persistent=False)
    return dataclasses.replace(config, block_m=m, block_n=n, block_k=depth, threads=threads, stages=stages)
