"""The matmul of operands with e8m0 scales."""

from __future__ import annotations

from collections.abc import Iterable

from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.kernels.family import Buffer, Trial
from rockwise.kernels.gemm.contraction import ContractionFamily, ContractionProblem, Plan
from rockwise.kernels.gemm.epilogue import by_batch_row_and_column
from rockwise.kernels.gemm.key import GemmKey
from rockwise.kernels.gemm.scaled import ScaledLoads, ScaledOperand, has_scaled_instruction
from rockwise.ops.scaled_matmul import SCALED_MATMUL
from rockwise.runtime.simulation import Target
from rockwise.targets.matrix import SCALE_BLOCK

_SMALL = 64  # Up to this many rows and columns, a small tile serves.


class ScaledGemmFamily(ContractionFamily):
    name, ops = "scaled_matmul", (SCALED_MATMUL,)

    def key(self, problem: ContractionProblem) -> GemmKey:
        (_, m, n), k = problem.shape, problem.operands[2].shape[1] * SCALE_BLOCK
        return GemmKey.of((1, m, n, k), dtypes.bf16, problem.result_dtype, "mk", "nk", None)

    def default_config(self, problem: ContractionProblem, target: Target) -> GemmConfig:
        is_native = has_scaled_instruction(target.arch, *(x.dtype for x in _operands(problem)))
        side, threads = (128, 256) if is_native else (64, 128)
        if all(size <= _SMALL for size in problem.shape):
            side, threads = 32, 64
        # Without an occupancy, ptxas spills a few registers to reach one of its own choice.
        depth, occupancy = (128, 1) if is_native else (64, 2)
        return GemmConfig(block_m=side, block_n=side, block_k=depth, threads=threads, stages=1, occupancy=occupancy)

    def configs(self, problem: ContractionProblem, target: Target) -> Iterable[GemmConfig]:
        return [self.default_config(problem, target)]

    def trial(self, problem: ContractionProblem) -> Trial | None:
        return None

    def plan(self, problem: ContractionProblem, config: GemmConfig) -> Plan:
        a, b = _operands(problem)
        operands = [_data("a", "m", a, problem.operands[0]), _data("b", "n", b, problem.operands[1])]
        # Scales are seldom made of whole chunks, so no variant counts on it.
        scales = Operand("a_scale", "e8m0", ("m", "blocks")), Operand("b_scale", "e8m0", ("n", "blocks"))
        operands += zip(scales, problem.operands[2:], strict=True)
        return Plan(ScaledLoads(dtypes.bf16, None, a, b), by_batch_row_and_column(*problem.shape), operands)


def _operands(problem: ContractionProblem) -> list[ScaledOperand]:
    return [
        ScaledOperand(dtypes.e2m1 if is_packed else x.dtype, is_packed, x.strides[1] == 1 or x.strides[0] != 1)
        for x, is_packed in zip(problem.operands, problem.attrs, strict=False)
    ]


def _data(name: str, lines: str, operand: ScaledOperand, buffer: Buffer) -> tuple[Operand, Buffer]:
    """e2m1 that is not packed yet is passed as u8, with any strides."""
    shape = lines, f"{SCALE_BLOCK // (1 + operand.is_packed)} * blocks"
    dtype, axis = (dtypes.u8, None) if operand.needs_packing else (operand.dtype, int(operand.is_k_contiguous))
    return Operand(name, dtype.name, shape, contiguous_axis=axis), buffer._replace(dtype=dtype)
