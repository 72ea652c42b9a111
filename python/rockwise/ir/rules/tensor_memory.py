"""Rules for the ops on tensor memory. ptxas accepts counts of columns that the hardware does not."""

from __future__ import annotations

from rockwise.ir.dialect import RockOp
from rockwise.ir.rules.checks import kernel_of, require, require_feature, require_flat_buffer, require_view, rule
from rockwise.ir.structure import walk
from rockwise.ir.types import LDS, dtype_of
from rockwise.targets.matrix import MatrixInstruction, instructions

_COLUMNS = (32, 64, 128, 256, 512)
_LOADED_REGISTERS = (4, 8, 16, 32, 64, 128)


@rule("tmem_wait", "tmem_fence")
def _require_tensor_memory(op: RockOp) -> None:
    require_feature(op, "tensor_memory_columns", "tensor memory")


@rule("tmem_alloc", "tmem_free")
def _allocation(op: RockOp) -> None:
    _require_tensor_memory(op)
    require(op, op.columns in _COLUMNS, f"needs a power of two from 32 to 512 columns, not {op.columns}")
    if op.operation.name == "rock.tmem_alloc":
        require_flat_buffer(op, "dest", LDS)
        require(op, str(op.dest.type.element_type) == "i32", "needs 'dest' of i32")
        require(op, walk(kernel_of(op).op, "rock.tmem_alloc")[0] == op.operation, "may occur only once in a kernel")


@rule("tmem_commit")
def _commit(op: RockOp) -> None:
    _require_tensor_memory(op)
    require_flat_buffer(op, "barriers", LDS)
    require(op, str(op.barriers.type.element_type) == "i64", "needs 'barriers' of i64")


@rule("tmem_load")
def _load(op: RockOp) -> None:
    _require_tensor_memory(op)
    type_ = op.result.type
    fits = type_.rank == 1 and type_.shape[0] in _LOADED_REGISTERS and str(type_.element_type) in ("f32", "i32")
    require(op, fits, "gives a power of two from 4 to 128 elements of f32 or i32")


def _require_instruction(op: RockOp) -> MatrixInstruction:
    _require_tensor_memory(op)
    arch = kernel_of(op).arch
    known = [name for name, each in instructions(arch).items() if each.uses_tensor_memory]
    require(op, op.instruction in known, f"names '{op.instruction}', but takes such as {known[-1]} on {arch}")
    return instructions(arch)[op.instruction]


@rule("tmem_gemm")
def _gemm(op: RockOp) -> None:
    instruction = _require_instruction(op)
    for name, lines, dtype in (("a", instruction.m, instruction.a_type), ("b", instruction.n, instruction.b_type)):
        fits = require_view(op, name, LDS) == (lines, instruction.k) and dtype_of(getattr(op, name).type) is dtype
        require(op, fits, f"needs '{name}' of {lines} x {instruction.k} elements of {dtype}")


@rule("tmem_mma")
def _mma(op: RockOp) -> None:
    can_transpose = _require_instruction(op).a_type.bits == 16
    require(op, can_transpose or not (op.a_mn_major or op.b_mn_major), f"takes no mn-major tile for {op.instruction}")
