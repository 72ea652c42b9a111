"""What the attributes of the GEMM and reduction ops stand for. Their verifiers and their lowerings both ask here."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.targets.matrix import MatrixInstruction, instructions
from rockwise.targets.tiling import AccelTiling, FmaTiling


def instruction_of(op: RockOp) -> MatrixInstruction:
    return instructions(KernelFunction.around(op.operation).arch)[op.instruction]


def accel_tiling(op: RockOp) -> AccelTiling:
    instruction, (m, n) = instruction_of(op), op.c.type.shape
    return AccelTiling(instruction, m, n, op.waves, max(op.k_pack // instruction.a.run, 1))


def fma_tiling(op: RockOp) -> FmaTiling:
    m, n = op.c.type.shape
    return FmaTiling(m, n, KernelFunction.around(op.operation).threads, op.per_thread)


class Member(NamedTuple):
    """One tile of the tuple that a reduction combines."""

    source: ir.Value
    outputs: list[ir.Value]


def reduction_members(op: RockOp) -> list[Member]:
    slots = [[getattr(op, role + suffix) for role in ("source", "dest", "extra")] for suffix in ("", "1", "2")]
    return [Member(source, [x for x in outputs if x is not None]) for source, *outputs in slots if source is not None]
