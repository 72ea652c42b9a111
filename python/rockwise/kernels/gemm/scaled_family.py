"""The matmul of operands with e8m0 or e4m3 scales."""

from __future__ import annotations

from collections.abc import Iterable

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.family import Buffer, Trial
from rockwise.kernels.gemm.choice import SMALL_SIDE
from rockwise.kernels.gemm.config import names_tcgen05
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column, with_room_for
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.scaled import ScaledLoads, ScaledOperand, has_scaled_instruction
from rockwise.kernels.gemm.scaled_tcgen05 import Tcgen05Loads, has_scaled_tcgen05, tcgen05_config
from rockwise.lang.assumptions import MAX_32_BIT_INDEX
from rockwise.layout.expr import ceil_div
from rockwise.layout.tiles import PIECE_LINES
from rockwise.ops.scaled_matmul import SCALED_MATMUL
from rockwise.runtime.simulation import Target
from rockwise.targets.archs import PAIR
from rockwise.targets.matrix import SCALE_BLOCKS


class ScaledGemmFamily(ContractionFamily):
    name, ops = "scaled_matmul", (SCALED_MATMUL,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        (_, m, n), k = problem.shape, problem.operands[2].shape[1] * SCALE_BLOCKS[_scale_type(problem)]
        return GemmKey.of((1, m, n, k), dtypes.bf16, problem.result_dtype, "mk", "nk", None)

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        a, b = _operands(problem)
        types, is_small = (a.dtype, b.dtype, _scale_type(problem)), all(size <= SMALL_SIDE for size in problem.shape)
        if not is_small and has_scaled_tcgen05(target.arch, *types) and _suits_tma(self.key(problem)):
            return self._for_tcgen05(problem, target, *types)
        is_native = has_scaled_instruction(target.arch, *types)
        side, threads = (128, 256) if is_native else (64, 128)
        if is_small:
            side, threads = 32, 64
        # Without an occupancy, ptxas spills a few registers to reach one of its own choice.
        depth, occupancy = (128, 1) if is_native else (64, 2)
        return GemmConfig(block_m=side, block_n=side, block_k=depth, threads=threads, stages=1, occupancy=occupancy)

    def _for_tcgen05(self, problem: ContractionProblem, target: Target, *types: DType) -> GemmConfig:
        """The wide tile where there is one for each multiprocessor, and pairs where tiles lie below each other."""
        key = self.key(problem).with_size_classes()
        rows = ceil_div(key.m, PIECE_LINES)
        narrow, wide = (tcgen05_config(x * PIECE_LINES, min(rows, PAIR), target.arch, *types) for x in (1, 2))
        is_busy = rows * (key.n // wide.block_n) >= target.multiprocessors
        return wide if is_busy and with_room_for(problem.epilogue, wide, target.arch) == wide else narrow

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        return [self.default_config(problem, target)]

    def trial(self, problem: ContractionProblem) -> Trial | None:
        return None

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        (a, b), scale_type = _operands(problem), _scale_type(problem)
        block = SCALE_BLOCKS[scale_type]
        operands = [_data("a", "m", a, problem.operands[0], block), _data("b", "n", b, problem.operands[1], block)]
        # Scales are seldom made of whole chunks, so no variant counts on it.
        scales = (Operand(f"{x}_scale", scale_type.name, (lines, "blocks")) for x, lines in ("am", "bn"))
        operands += zip(scales, problem.operands[2:], strict=True)
        loads = (Tcgen05Loads if names_tcgen05(config) else ScaledLoads)(dtypes.bf16, None, a, b, scale_type)
        return Plan(loads, by_batch_row_and_column(*problem.shape), operands)


def _suits_tma(key: GemmKey) -> bool:
    return all(size <= MAX_32_BIT_INDEX for size in (key.m, key.n, key.k))


def _scale_type(problem: ContractionProblem) -> DType:
    return problem.operands[2].dtype


def _operands(problem: ContractionProblem) -> list[ScaledOperand]:
    return [
        ScaledOperand(dtypes.e2m1 if is_packed else x.dtype, is_packed, x.strides[1] == 1 or x.strides[0] != 1)
        for x, is_packed in zip(problem.operands, problem.attrs, strict=False)
    ]


def _data(name: str, lines: str, operand: ScaledOperand, buffer: Buffer, block: int) -> tuple[Operand, Buffer]:
    """e2m1 that is not packed yet is passed as u8, with any strides."""
    shape = lines, f"{block // (1 + operand.is_packed)} * blocks"
    dtype, axis = (dtypes.u8, None) if operand.needs_packing else (operand.dtype, int(operand.is_k_contiguous))
    return Operand(name, dtype.name, shape, contiguous_axis=axis), buffer._replace(dtype=dtype)
