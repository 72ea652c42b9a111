"""The GEMM of fp4 and fp8 operands that have an e8m0 scale for each 32 elements of k, or an e4m3 one for each 16."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.body import AccumulatorUpdate, Place, TileReader
from rockwise.kernels.gemm.contraction import ContractionLoads
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.tiles import row_major
from rockwise.targets.archs import Arch
from rockwise.targets.matrix import SCALE_BLOCKS, instructions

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


def has_scaled_instruction(arch: Arch, a: DType, b: DType, scale_type: DType) -> bool:
    """One that takes its scales in registers."""
    return any(
        x.scale and (x.a_type, x.b_type, x.scale_type) == (a, b, scale_type) for x in instructions(arch).values()
    )


@dataclass(frozen=True)
class ScaledLoads(ContractionLoads):
    """Loads tiles of a, b and their scales, in that order. Each has k as its last axis."""

    a: ScaledOperand
    b: ScaledOperand
    scale_type: DType

    def prepare(self, builder: ModuleBuilder, config: GemmConfig) -> None:
        for name, lines, operand in zip("ab", "mn", (self.a, self.b), strict=True):
            if operand.needs_packing:
                pack(builder, name, functools.partial(self._packed_copy, builder, name, lines))

    def update(self) -> AccumulatorUpdate:
        return _ScaledUpdate((self.a.dtype, self.b.dtype), self.scale_type)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        return dataclasses.replace(config, block_k=64)

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        a, b = (
            self._packed_copy(builder, name, lines, dtypes.e2m1) if operand.needs_packing else builder.operand(name)
            for name, lines, operand in zip("ab", "mn", (self.a, self.b), strict=True)
        )
        return _ScaledReader((a, b), (builder.operand("a_scale"), builder.operand("b_scale")), config, builder.arch)

    def _packed_copy(self, builder: ModuleBuilder, name: str, lines: str, dtype: DType) -> rl.View:
        pairs = builder.size("blocks") * (SCALE_BLOCKS[self.scale_type] // 2)
        return workspace_array(builder, f"packed_{name}", dtype, (builder.size(lines), pairs))


@dataclass(frozen=True)
class _ScaledReader(TileReader):
    data: tuple[rl.View, rl.View]
    scales: tuple[rl.View, rl.View]
    config: GemmConfig
    arch: Arch

    @property
    def _blocks(self) -> int:
        """Of one step."""
        return self.config.block_k // SCALE_BLOCKS[self.scales[0].dtype]

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, rl.ceil_div(self.scales[0].shape[1], self._blocks))

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[Any]:
        def cut(view: rl.View, side: int, length: int) -> rl.View:
            return view.tile((place.origin[1 + side], step * length), (accumulator.shape[side], length))

        # Past the edge the data is zero, and a scale's bits are too, which is 2^-127 and not NaN.
        config = self.config
        data = [cut(view, side, config.block_k // view.dtype.per_storage) for side, view in enumerate(self.data)]
        scales = [cut(view, side, self._blocks) for side, view in enumerate(self.scales)]
        layouts = [rl.operand_layout(accumulator, x, k_axis=1) for x in data] + [row_major(x.shape) for x in scales]
        return self.arch, *rl.prefetch(*data, *scales, depth=config.stages, layouts=layouts, mechanism=config.loads)


@dataclass(frozen=True)
class _ScaledUpdate:
    operand_dtypes: tuple[DType, DType]
    scale_type: DType

    @property
    def accumulator_dtype(self) -> DType:
        return dtypes.f32

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Accumulator:
        is_native = has_scaled_instruction(builder.arch, *self.operand_dtypes, self.scale_type)
        operands = self.operand_dtypes if is_native else dtypes.bf16
        return rl.accumulator((config.block_m, config.block_n), operands, scaled=is_native)

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[Any]) -> None:
        arch, a, b, a_scale, b_scale = tiles
        if has_scaled_instruction(arch, *self.operand_dtypes, self.scale_type):
            rl.gemm(a, b.T, accumulator, a_scale=a_scale, b_scale=b_scale.T)
        elif self.scale_type is dtypes.e4m3:
            rl.gemm(_as_bf16(a, a_scale), _as_bf16(b, b_scale).T, accumulator)
        else:
            _multiply_then_scale(_as_bf16(a), a_scale, _as_bf16(b), b_scale, accumulator)


def without_sign(scales: rl.Tile) -> rl.Tile:
    """tcgen05 takes e4m3 scales that have none. So that no arch gives another result, a negative one becomes NaN."""
    bits = rl.bitcast(scales, dtypes.u8)
    return rl.bitcast(rl.where(bits > 0x80, 0x7F, bits & 0x7F).astype(dtypes.u8), dtypes.e4m3)


def _as_bf16(tile: rl.View, scales: rl.View | None = None) -> rl.View:
    """Every fp4 and fp8 value is a normal number of bf16, and so is the product of an e2m1 and an e4m3 scale."""
    values = rl.unpack(rl.load(tile), "e2m1", dtype="f32") if tile.dtype is dtypes.e2m1 else rl.load(tile)
    if scales is not None:
        repeated = scales.reshape(*scales.shape, 1).broadcast_to((*scales.shape, SCALE_BLOCKS[scales.dtype]))
        values *= without_sign(rl.load(repeated.reshape(*values.shape), like=values)).astype(dtypes.f32)
    rl.store(values, widened := rl.shared(values.shape, dtypes.bf16))
    return widened


def _multiply_then_scale(
    a: rl.View, a_scale: rl.View, b: rl.View, b_scale: rl.View, accumulator: rl.Accumulator
) -> None:
    """A scaled operand may lie outside f32 when the result does not, so the scales go on each block's partial sums."""
    (m, n), depth = accumulator.shape, SCALE_BLOCKS[dtypes.e8m0]
    for block in rl.loop(a_scale.shape[1]):
        partial, start = rl.accumulator((m, n), dtypes.bf16), (0, block * depth)
        rl.gemm(a.tile(start, (m, depth)), b.tile(start, (n, depth)).T, partial)
        a_low, a_high = _halves(rl.load(a_scale.tile((0, block), (m, 1)), like=accumulator))
        b_low, b_high = _halves(rl.load(b_scale.tile((0, block), (n, 1)).T, like=accumulator))
        # Neither factor overflows, and the first product lies midway between the sum and the result.
        accumulator += partial * (a_low.like(accumulator) * b_high) * (a_high.like(accumulator) * b_low)


def _halves(scale: rl.Tile) -> tuple[rl.Tile, rl.Tile]:
    """Two powers of two in f32 whose product is the scale. The second is the first, or twice that."""
    biased = rl.bitcast(scale, dtypes.u8).astype(dtypes.i32)
    low, high = (rl.bitcast((biased + bias) >> 1 << 23, dtypes.f32) for bias in (127, 128))
    return rl.where(biased == 255, float("nan"), low), high


def pack(builder: ModuleBuilder, name: str, workspace: Callable[[DType], rl.View]) -> None:
    """A launch that copies an e2m1 operand to a workspace, two to a byte."""
    height, pairs = _PACKING_TILE
    with builder.launch(f"pack_{name}", threads=128):
        source, dest = builder.operand(name), workspace(dtypes.u8)
        for line, pair in rl.tiles(dest.shape, _PACKING_TILE, persistent=False):
            nibbles = source.tile((line, 2 * pair), (height, 2 * pairs)).reshape(height, pairs, 2).permute(2, 0, 1)
            even = rl.load(nibbles[0])
            rl.store(even & 15 | rl.load(nibbles[1], like=even) << 4, dest.tile((line, pair), _PACKING_TILE))
