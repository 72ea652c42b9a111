"""The block-scaled GEMM on tcgen05. Launches ahead of it bring its operands into a form that TMA can load."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base import dtypes
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.body import AccumulatorUpdate, Place, TileReader
from rockwise.kernels.gemm.contraction import ContractionLoads
from rockwise.kernels.gemm.scaled import ScaledOperand, pack, without_sign
from rockwise.lang.assumptions import MAX_32_BIT_INDEX, Assumptions
from rockwise.lang.module_builder import ModuleBuilder, host_value
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.tiles import PIECE_LINES, PIECE_SCALES, SWIZZLE_ALIGNMENT, in_pieces, row_major
from rockwise.targets.archs import CACHE_LINE_BYTES, STAGING_BYTES, WARPGROUP, Arch
from rockwise.targets.matrix import SCALE_BLOCKS, instructions

_COPIED_TILE = (32, 128)
_ROW = 256  # The most scales that one row of a box of TMA can have.
_ARRANGED_BLOCKS = 32  # The scales of each line that one block of threads arranges.


def multiplied_types(a: DType, b: DType) -> tuple[DType, DType]:
    """Beside fp8, the instruction wants a byte for each e2m1. So that becomes e4m3, which holds it exactly."""
    return (a, b) if a is b else (dtypes.e4m3 if a is dtypes.e2m1 else a, dtypes.e4m3 if b is dtypes.e2m1 else b)


def has_scaled_tcgen05(arch: Arch, a: DType, b: DType, scale_type: DType) -> bool:
    known = ((x.a_type, x.b_type, x.scale_type) for x in instructions(arch).values() if x.uses_tensor_memory)
    return (*multiplied_types(a, b), scale_type) in known


def tcgen05_config(n: int, cluster: int, arch: Arch, a: DType, b: DType, scale_type: DType) -> GemmConfig:
    """A step takes one cache line of k, and the ring all the LDS that the stores leave."""
    m, threads = PIECE_LINES, n // PIECE_LINES * WARPGROUP
    k = CACHE_LINE_BYTES * multiplied_types(a, b)[0].per_storage
    room = arch.shared_bytes - threads * STAGING_BYTES - SWIZZLE_ALIGNMENT
    stages = room // ((m + n // cluster) * CACHE_LINE_BYTES + (m + n) * k // SCALE_BLOCKS[scale_type])
    tile = GemmConfig(block_m=m, block_n=n, block_k=k, threads=threads, stages=stages)
    return dataclasses.replace(tile, cluster=cluster, persistent=True, instruction="tcgen05")


@dataclass(frozen=True)
class Tcgen05Loads(ContractionLoads):
    """Loads tiles of a, b and their scales, in that order. Each has k as its last axis."""

    a: ScaledOperand
    b: ScaledOperand
    scale_type: DType

    def prepare(self, builder: ModuleBuilder, config: GemmConfig) -> None:
        for side in self._sides(builder, config):
            side.prepare()

    def update(self) -> AccumulatorUpdate:
        return _Update(multiplied_types(self.a.dtype, self.b.dtype), self.scale_type)

    def with_room_for_workspaces(self, assumptions: Assumptions) -> Assumptions:
        k = f"{SCALE_BLOCKS[self.scale_type]} * blocks"
        fits = f"(max(m, n) + 256) * ({k} + 256)" if assumptions.index_bits == 32 else f"max(max(m, n), {k})"
        needs = *assumptions.requirements, f"{fits} <= {MAX_32_BIT_INDEX}"
        return dataclasses.replace(assumptions, requirements=needs)

    def when_misaligned(self, config: GemmConfig, arch: Arch, index_bits: int) -> GemmConfig:
        return config

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        sides, blocks = self._sides(builder, config), config.block_k // SCALE_BLOCKS[self.scale_type]
        steps = rl.ceil_div(_size("blocks"), blocks)
        return _Reader([x.data() for x in sides], [x.scales() for x in sides], config, blocks, steps)

    def _sides(self, builder: ModuleBuilder, config: GemmConfig) -> list[_Side]:
        a_type, b_type = multiplied_types(self.a.dtype, self.b.dtype)
        return [
            _Side(builder, "a", "m", config.block_m, self.a, a_type, self.scale_type),
            _Side(builder, "b", "n", config.block_n, self.b, b_type, self.scale_type),
        ]


@dataclass(frozen=True)
class _Side:
    """One operand and its scales, in the variant that is being traced."""

    builder: ModuleBuilder
    name: str
    lines: str  # The name of that size.
    tile_lines: int
    given: ScaledOperand
    dtype: DType  # As it is multiplied.
    scale_type: DType

    def prepare(self) -> None:
        if self.given.needs_packing and self.dtype is dtypes.e2m1:
            pack(self.builder, self.name, self._workspace)
        elif not self._is_ready:
            self._copy()
        self._arrange_scales()

    def data(self) -> rl.View:
        return self.builder.operand(self.name) if self._is_ready else self._workspace(self.dtype)

    def scales(self) -> rl.View:
        """For each tile along the lines, its pieces in the order of k, cut into rows for TMA."""
        rows = rl.ceil_div(_size("blocks"), PIECE_SCALES) * (self.tile_lines * PIECE_SCALES // _ROW)
        shape = rl.ceil_div(_size(self.lines), self.tile_lines), rows, _ROW
        return workspace_array(self.builder, f"{self.name}_pieces", self.scale_type, shape)

    @property
    def _is_ready(self) -> bool:
        is_aligned = self.name in self.builder.assumptions.aligned
        return is_aligned and self.given.is_k_contiguous and self.given.dtype is self.dtype

    def _workspace(self, dtype: DType) -> rl.View:
        shape = _size(self.lines), _size(f"{SCALE_BLOCKS[self.scale_type] // self.dtype.per_storage} * blocks")
        return workspace_array(self.builder, f"{self.name}_copy", dtype, shape, padded_axis=1)

    def _copy(self) -> None:
        with self.builder.launch(f"repack_{self.name}", threads=WARPGROUP, overlaps=True):
            source, dest = self.builder.operand(self.name), self._workspace(self.dtype)
            for line, start in rl.tiles(dest.shape, _COPIED_TILE, persistent=False):
                tile: Any
                if self.given.dtype is self.dtype:
                    tile = rl.load_shared(source.tile((line, start), _COPIED_TILE))
                elif self.given.is_packed:
                    pairs = source.tile((line, start // 2), (_COPIED_TILE[0], _COPIED_TILE[1] // 2))
                    tile = _as_e4m3(rl.unpack(rl.load(pairs), "u4", dtype=dtypes.u8))
                else:
                    tile = _as_e4m3(rl.load(source.tile((line, start), _COPIED_TILE)))
                rl.store(tile, dest.tile((line, start), _COPIED_TILE))

    def _arrange_scales(self) -> None:
        shape = self.tile_lines, _ARRANGED_BLOCKS
        with self.builder.launch(f"arrange_{self.name}_scale", threads=self.tile_lines, overlaps=True):
            source, dest = self.builder.operand(f"{self.name}_scale"), self.scales()
            tile, step = rl.grid(dest.shape[0], rl.ceil_div(source.shape[1], shape[1]))
            scales = rl.load(source.tile((tile * shape[0], step * shape[1]), shape))
            scales = without_sign(scales) if self.scale_type is dtypes.e4m3 else scales
            rl.store(scales, _by_line(_pieces_at(dest, tile, step, shape), shape))


def _size(formula: str) -> Any:
    """TMA needs these bounds. No product here is empty, and every variant's guards hold the upper one."""
    return host_value(formula, min=1, max=MAX_32_BIT_INDEX)


def _as_e4m3(codes: rl.Tile) -> rl.Tile:
    """From 1 on, e2m1 is e4m3 with another bias and two bits less. Its only other values are 0 and 0.5."""
    magnitude = codes & 7
    bits = rl.where(magnitude > 1, 0x30 + (magnitude << 2), 0x30 * magnitude) | (codes & 8) << 4
    return rl.bitcast(bits.astype(dtypes.u8), dtypes.e4m3)


def _pieces_at(scales: rl.View, tile: Any, step: Any, shape: tuple[int, int]) -> rl.View:
    """The rows that hold scales of this shape."""
    rows = shape[0] * shape[1] // _ROW
    return scales.tile((tile, step * rows, 0), (rows, _ROW))


def _by_line(pieces: rl.View, shape: tuple[int, int]) -> rl.View:
    return pieces.reshape(shape[0] * shape[1]).under(in_pieces(shape))


@dataclass(frozen=True)
class _Reader(TileReader):
    data: Sequence[rl.View]
    scales: Sequence[rl.View]
    config: GemmConfig
    blocks: int  # Of one step.
    steps: Any

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, self.steps)

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[Any]:
        length, data, pieces = self.config.block_k // self.data[0].dtype.per_storage, [], []
        for view, scales, first, lines in zip(self.data, self.scales, place.origin[1:], accumulator.shape, strict=True):
            data.append(view.tile((first, step * length), (lines, length)))
            pieces.append(_pieces_at(scales, first // lines, step, (lines, self.blocks)))
        layouts = [rl.operand_layout(accumulator, x, k_axis=1) for x in data] + [row_major(x.shape) for x in pieces]
        a, b, *loaded = rl.prefetch(*data, *pieces, depth=self.config.stages, layouts=layouts)
        return a, b, *(_by_line(x, (lines, self.blocks)) for x, lines in zip(loaded, accumulator.shape, strict=True))


@dataclass(frozen=True)
class _Update:
    operand_dtypes: tuple[DType, DType]
    scale_type: DType

    @property
    def accumulator_dtype(self) -> DType:
        return dtypes.f32

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Accumulator:
        return rl.accumulator((config.block_m, config.block_n), self.operand_dtypes, scaled=self.scale_type)

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[Any]) -> None:
        a, b, a_scale, b_scale = tiles
        rl.gemm(a, b.T, accumulator, a_scale=a_scale, b_scale=b_scale.T)
