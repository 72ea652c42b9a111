"""Rules for the ops on tensor memory. ptxas accepts counts of columns that the hardware does not."""

from __future__ import annotations

from rockwise.ir.dialect import RockOp
from rockwise.ir.rules.checks import (
    kernel_of,
    require,
    require_feature,
    require_flat_buffer,
    require_pair,
    require_view,
    rule,
)
from rockwise.ir.structure import walk
from rockwise.ir.types import LDS, dtype_of
from rockwise.layout.tiles import PIECE_LINES, PIECE_SCALES
from rockwise.targets.archs import PAIR
from rockwise.targets.matrix import SCALE_BLOCKS, MatrixInstruction, instructions, suits_a_pair

_COLUMNS = (32, 64, 128, 256, 512)
_LOADED_REGISTERS = (4, 8, 16, 32, 64, 128)


@rule("tmem_wait", "tmem_fence", "tmem_copy")
def _require_tensor_memory(op: RockOp) -> None:
    require_feature(op, "tensor_memory_columns", "tensor memory")
    if "paired" in op.definition.defaults:
        if op.paired:
            require_pair(op)
        allocations = walk(kernel_of(op).op, "rock.tmem_alloc")
        require(
            op, all(RockOp(x).paired == op.paired for x in allocations), "must be paired exactly if 'tmem_alloc' is"
        )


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
    require(op, op.instruction in known, f"names '{op.instruction}', but takes such as {known[0]} on {arch}")
    instruction = instructions(arch)[op.instruction]
    wanted = "the addresses of both scales" if instruction.scale_type else "no scales"
    require(op, len(op.scales) == (2 if instruction.scale_type else 0), f"needs {wanted} for {instruction.name}")
    bytes_ = range(0, PIECE_SCALES, instruction.k // instruction.scale_block) if instruction.scale_type else [0]
    require(op, op.scale_byte in bytes_, f"needs a scale_byte among {list(bytes_)} for {instruction.name}")
    require(
        op, not op.paired or suits_a_pair(instruction.m, instruction.n), f"cannot be paired with {instruction.name}"
    )
    return instruction


@rule("tmem_gemm")
def _gemm(op: RockOp) -> None:
    instruction = _require_instruction(op)
    columns = instruction.n // (PAIR if op.paired else 1)
    for name, lines, dtype in (("a", instruction.m, instruction.a_type), ("b", columns, instruction.b_type)):
        length, stored = instruction.k // dtype.per_storage, dtype.storage
        fits = require_view(op, name, LDS) == (lines, length) and dtype_of(getattr(op, name).type) is stored
        require(op, fits, f"needs '{name}' of {lines} x {length} elements of {stored}")


@rule("tmem_copy_scales")
def _copy_scales(op: RockOp) -> None:
    _require_tensor_memory(op)
    fits = require_view(op, "source", LDS) == (PIECE_LINES, PIECE_SCALES) and dtype_of(op.source.type) in SCALE_BLOCKS
    require(op, fits, f"needs 'source' of {PIECE_LINES} x {PIECE_SCALES} scales")


@rule("tmem_mma")
def _mma(op: RockOp) -> None:
    can_transpose = _require_instruction(op).a_type.bits == 16
    require(op, can_transpose or not (op.a_mn_major or op.b_mn_major), f"takes no mn-major tile for {op.instruction}")
