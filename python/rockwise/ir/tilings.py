"""What the attributes of the GEMM and reduction ops stand for. Their verifiers and their lowerings both ask here."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mlir import ir

from rockwise.ir.dialect import RockOp
from rockwise.ir.kernel_function import KernelFunction
from rockwise.ir.types import LDS, space_of
from rockwise.ir.views import RegisterTile, View, alignment_of, is_register_tile
from rockwise.layout.analysis import coordinates_of, enumerate_index, enumerate_stack
from rockwise.layout.tiles import CHUNK_BYTES, PIECE_LINES, PIECE_SCALES, in_pieces
from rockwise.targets.matrix import MatrixInstruction, instructions
from rockwise.targets.tiling import AccelTiling, FmaTiling


def instruction_of(op: RockOp) -> MatrixInstruction:
    return instructions(KernelFunction.around(op.operation).arch)[op.instruction]


def accel_tiling(op: RockOp) -> AccelTiling:
    instruction, (m, n) = instruction_of(op), op.c.type.shape
    return AccelTiling(instruction, m, n, op.waves, max(op.k_pack // instruction.a.run, 1))


def lies_in_pieces(scales: View) -> bool:
    """Whether a tile of (lines, blocks of k) lies in LDS as tcgen05 needs its scales."""
    tile, (lines, blocks) = coordinates_of(scales.stack), scales.shape
    (offset,), conditions = scales.locate(tile)
    if conditions or lines % PIECE_LINES or blocks % PIECE_SCALES or space_of(scales.buffer.type) != LDS:
        return False
    if alignment_of(scales.buffer) % CHUNK_BYTES or (table := enumerate_index(offset, tile)) is None:
        return False
    start, (wanted,) = table[:, :1, :1], enumerate_stack(in_pieces(scales.shape))
    return not (start % CHUNK_BYTES).any() and bool((table - start == wanted).all())


def fma_tiling(op: RockOp) -> FmaTiling:
    """The distribution of C says how the threads of a group lie."""
    m, n = op.c.type.shape
    in_quads = FmaTiling(m, n, KernelFunction.around(op.operation).threads, op.per_thread, in_quads=True)
    is_in_quads = is_register_tile(op.c) and RegisterTile.of(op.c).distribution.matches(in_quads.c)
    return replace(in_quads, in_quads=is_in_quads)


class Member(NamedTuple):
    """One tile of the tuple that a reduction combines."""

    source: ir.Value
    outputs: list[ir.Value]


def reduction_members(op: RockOp) -> list[Member]:
    slots = [[getattr(op, role + suffix) for role in ("source", "dest", "extra")] for suffix in ("", "1", "2")]
    return [Member(source, [x for x in outputs if x is not None]) for source, *outputs in slots if source is not None]
