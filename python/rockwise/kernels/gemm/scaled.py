"""The GEMM of fp4 and fp8 operands that have an e8m0 scale for each 32 elements of k."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.lang.assumptions import Assumptions
from rockwise.lang.gemm import operand_layout
from rockwise.lang.math import unpack_e2m1
from rockwise.lang.module_builder import ModuleBuilder, strided_view, variant
from rockwise.layout.tiles import row_major
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import Arch
from rockwise.targets.matrix import SCALE_BLOCK, instructions

_PACKING_TILE = (8, 128)  # Lines, and pairs along k.


@dataclass(frozen=True)
class ScaledOperand:
    """How a or b lies in memory."""

    dtype: DType
    is_packed: bool  # Two e2m1 to a byte, along k. Otherwise each element has a byte of its own.
    is_k_contiguous: bool

    @property
    def needs_packing(self) -> bool:
        return self.dtype is dtypes.e2m1 and not self.is_packed


def scaled_gemm_kernel(arch: Arch, a: ScaledOperand, b: ScaledOperand, *, is_small: bool = False) -> Kernel:
    """A kernel of (a, a_scale, b, b_scale, c), with b and its scales transposed so that k is the last axis of all four.

    e2m1 that is not packed yet is passed as u8.
    """

    def data(name: str, lines: str, operand: ScaledOperand) -> Operand:
        shape = lines, f"{SCALE_BLOCK // (1 + operand.is_packed)} * blocks"
        dtype = dtypes.u8 if operand.needs_packing else operand.dtype
        return Operand(name, dtype.name, shape, contiguous_axis=int(operand.is_k_contiguous))

    signature = (
        data("a", "m", a),
        Operand("a_scale", "e8m0", ("m", "blocks")),
        data("b", "n", b),
        Operand("b_scale", "e8m0", ("n", "blocks")),
        Operand("c", "f32", ("m", "n"), "output"),
    )
    is_native = any(x.scale and (x.a_type, x.b_type) == (a.dtype, b.dtype) for x in instructions(arch).values())
    side, threads = (32, arch.wave_size) if is_small else (128 if is_native else 64, 256 if is_native else 128)
    # Scales are seldom made of whole chunks, so no variant counts on it.
    inputs = frozenset(name for name, operand in (("a", a), ("b", b)) if not operand.needs_packing)
    variants = []
    for aligned, bits in dict.fromkeys([(inputs | {"c"}, 32), (inputs, 32), (frozenset(), 32), (frozenset(), 64)]):
        block_k = 128 if is_native and aligned >= inputs else 64
        config = GemmConfig(block_m=side, block_n=side, block_k=block_k, threads=threads, stages=1)
        body = functools.partial(_scaled_gemm, config=config, operands=(a, b), is_native=is_native)
        variants.append(variant("scaled_gemm", arch, Assumptions(signature, aligned, bits), config, body))
    return Kernel("scaled_gemm", arch, signature, variants)


def _scaled_gemm(
    program: ModuleBuilder, config: GemmConfig, operands: tuple[ScaledOperand, ...], is_native: bool
) -> None:
    for name, lines, operand in zip("ab", "mn", operands, strict=True):
        if operand.needs_packing:
            _pack(program, name, lines)
    shape, blocks = (config.block_m, config.block_n), config.block_k // SCALE_BLOCK
    with program.launch("scaled_gemm", threads=config.threads):
        a, b = (
            _packed_copy(program, name, lines, dtypes.e2m1) if operand.needs_packing else program.operand(name)
            for name, lines, operand in zip("ab", "mn", operands, strict=True)
        )
        a_scale, b_scale, c = map(program.operand, ("a_scale", "b_scale", "c"))
        for row, column in rl.tiles(c.shape, shape, persistent=False):
            sums = rl.accumulator(shape, (a.dtype, b.dtype) if is_native else dtypes.bf16, scaled=is_native)
            for step in rl.pipelined(rl.ceil_div(a_scale.shape[1], blocks)):

                def cut(view: rl.View, line: object, lines: int, length: int) -> rl.View:
                    return view.tile((line, step * length), (lines, length))  # noqa: B023 - it is called at once

                # Past the edge the data is zero, and a scale's bits are too, which is 2^-127 and not NaN.
                data = [
                    cut(view, line, lines, config.block_k // view.dtype.per_storage)
                    for view, line, lines in ((a, row, config.block_m), (b, column, config.block_n))
                ]
                scales = [cut(a_scale, row, config.block_m, blocks), cut(b_scale, column, config.block_n, blocks)]
                layouts = [operand_layout(sums, x, k_axis=1) for x in data] + [row_major(x.shape) for x in scales]
                a_tile, b_tile, a_scales, b_scales = rl.prefetch(*data, *scales, depth=config.stages, layouts=layouts)
                if is_native:
                    rl.gemm(a_tile, b_tile.T, sums, a_scale=a_scales, b_scale=b_scales.T)
                else:
                    _multiply_then_scale(_as_bf16(a_tile), a_scales, _as_bf16(b_tile), b_scales, sums)
            rl.store(sums, c.tile((row, column), shape))


def _as_bf16(tile: rl.View) -> rl.View:
    """Every fp4 and fp8 value is a normal number of bf16."""
    values, (lines, length) = rl.load(tile), tile.shape
    parts = unpack_e2m1(values) if tile.dtype is dtypes.e2m1 else (values,)
    widened = rl.shared((lines, length * len(parts)), dtypes.bf16)
    for position, part in enumerate(parts):
        rl.store(part, widened.reshape(lines, length, len(parts)).permute(2, 0, 1)[position])
    return widened


def _multiply_then_scale(a: rl.View, a_scale: rl.View, b: rl.View, b_scale: rl.View, sums: rl.Accumulator) -> None:
    """A scaled operand may lie outside f32 when the product does not, so the scales go on each block's sums."""
    m, n = sums.shape
    for block in rl.loop(a_scale.shape[1]):
        partial, start = rl.accumulator((m, n), dtypes.bf16), (0, block * SCALE_BLOCK)
        rl.gemm(a.tile(start, (m, SCALE_BLOCK)), b.tile(start, (n, SCALE_BLOCK)).T, partial)
        a_low, a_high = _halves(rl.load(a_scale.tile((0, block), (m, 1)), like=sums))
        b_low, b_high = _halves(rl.load(b_scale.tile((0, block), (n, 1)).T, like=sums))
        # Neither factor overflows, and the first product lies midway between the sum and the result.
        sums += partial * (a_low.like(sums) * b_high) * (a_high.like(sums) * b_low)


def _halves(scale: rl.Tile) -> tuple[rl.Tile, rl.Tile]:
    """Two powers of two in f32 whose product is the scale. The second is the first, or twice that."""
    biased = rl.bitcast(scale, dtypes.u8).astype(dtypes.i32)
    low, high = (rl.bitcast((biased + bias) >> 1 << 23, dtypes.f32) for bias in (127, 128))
    return rl.where(biased == 255, float("nan"), low), high


def _pack(program: ModuleBuilder, name: str, lines: str) -> None:
    """A launch that copies an e2m1 operand to a workspace, two to a byte."""
    program.workspace(f"packed_{name}", f"{lines} * blocks * {SCALE_BLOCK // 2}")
    height, pairs = _PACKING_TILE
    with program.launch(f"pack_{name}", threads=128):
        source, dest = program.operand(name), _packed_copy(program, name, lines, dtypes.u8)
        for line, pair in rl.tiles(dest.shape, _PACKING_TILE, persistent=False):
            nibbles = source.tile((line, 2 * pair), (height, 2 * pairs)).reshape(height, pairs, 2).permute(2, 0, 1)
            even = rl.load(nibbles[0])
            rl.store(even & 15 | rl.load(nibbles[1], like=even) << 4, dest.tile((line, pair), _PACKING_TILE))


def _packed_copy(program: ModuleBuilder, name: str, lines: str, dtype: DType) -> rl.View:
    pairs = program.size("blocks") * (SCALE_BLOCK // 2)
    return strided_view(f"packed_{name}", dtype, (program.size(lines), pairs), (pairs, 1), fast=1, is_aligned=True)
