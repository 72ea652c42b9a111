"""The GEMM of two strided matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.dtypes import DType
from rockwise.kernels.gemm.body import (
    AccumulatorUpdate,
    Epilogue,
    MatmulUpdate,
    Place,
    TiledGemm,
    TileReader,
    prefetched,
    store_to_c,
)
from rockwise.kernels.gemm.dot_products import DotReader, DotUpdate
from rockwise.kernels.gemm.multiply_adds import uses_multiply_adds
from rockwise.lang.assumptions import fast_axis
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.tiles import permuted, row_major


@dataclass(frozen=True)
class Gemm:
    """Multiplies the operands "a" and "b". Those in `repacked` are first copied to memory that is aligned."""

    config: GemmConfig
    dtype: DType
    precision: str | None
    epilogue: Epilogue = store_to_c
    repacked: tuple[str, ...] = ()
    name: str = "gemm"
    blocks_sums: bool = False

    def __call__(self, builder: ModuleBuilder) -> None:
        loads = MatrixLoads(self.dtype, self.precision, self.repacked)
        along_k = loads.contiguous_axis(builder, "a") == 2, loads.contiguous_axis(builder, "b") == 1
        update: AccumulatorUpdate = MatmulUpdate(self.dtype, self.precision)
        if self.config.instruction == "dot":
            update = DotUpdate(self.dtype, along_k)
        elif loads.keeps_axes(builder, self.config):
            # Threads that read along k take neighbouring lines, which the swizzle puts in different banks.
            update = MatmulUpdate(self.dtype, self.precision, (1 if along_k[0] else 4, 1 if along_k[1] else 4))
        # Blocks that start early crowd the multiprocessors that free up first, which slows a kernel bound by issue.
        may_crowd = uses_multiply_adds(builder.arch, self.dtype, self.precision) and self.config.loads == "async"
        gemm = TiledGemm(self.config, loads, update, self.epilogue, self.name, blocks_sums=self.blocks_sums)
        replace(gemm, overlaps=not may_crowd)(builder)


@dataclass(frozen=True)
class MatrixLoads:
    """Loads tiles of "a", which is (batch, m, k), and of "b", which is (batch, k, n)."""

    dtype: DType
    precision: str | None
    repacked: tuple[str, ...]

    def prepare(self, builder: ModuleBuilder, config: GemmConfig) -> None:
        for name in self.repacked:
            self._repack(builder, name)

    def result_shape(self, builder: ModuleBuilder) -> Sequence[Any]:
        return _sizes(builder)[:3]

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader:
        *_, k = _sizes(builder)
        a, b = (self._copy_of(builder, name) if name in self.repacked else builder.operand(name) for name in "ab")
        if config.instruction == "dot":
            return DotReader(a, b.permute(0, 2, 1), config)
        # On AMD, transposing both operands leaves the lanes no time for masks. So the step that k does not fill comes
        # first, and its masks stay ahead of the loop. Lines across k are as aligned wherever a step starts.
        starts_early = builder.arch.vendor == "amd" and (a.contiguous_axis, b.contiguous_axis) == (1, 2)
        start = (k + config.block_k - 1) % config.block_k - (config.block_k - 1) if starts_early else 0
        return _MatrixReader(a, b, config, rl.ceil_div(k, config.block_k), start, self.keeps_axes(builder, config))

    def keeps_axes(self, builder: ModuleBuilder, config: GemmConfig) -> bool:
        """Whether plain multiply-adds read each tile along the axis that it has in memory, so that copies are wide."""
        is_usual = config.lds_layout == "swizzled" and not config.k_pack and config.block_k % 4 == 0
        return is_usual and uses_multiply_adds(builder.arch, self.dtype, self.precision)

    def _copy_of(self, builder: ModuleBuilder, name: str) -> rl.View:
        shape, axis = (
            [builder.size(size) for size in _declared(builder, name).shape],
            self.contiguous_axis(builder, name),
        )
        return workspace_array(builder, f"{name}_copy", self.dtype, shape, padded_axis=axis)

    def contiguous_axis(self, builder: ModuleBuilder, name: str) -> int:
        """Matrix cores take only 16-bit operands across k. Plain multiply-adds are fastest that way."""
        if name not in self.repacked or self.dtype.bits == 16:
            return fast_axis(_declared(builder, name))
        k_axis = 2 if name == "a" else 1
        return 3 - k_axis if uses_multiply_adds(builder.arch, self.dtype, self.precision) else k_axis

    def _repack(self, builder: ModuleBuilder, name: str) -> None:
        with builder.launch(f"repack_{name}", threads=256, overlaps=True):
            source, copy = builder.operand(name), self._copy_of(builder, name)
            axis = copy.contiguous_axis
            shape = [16, 256][:: 1 if axis == 2 else -1] if source.contiguous_axis == axis else [64, 64]
            batches, rows, columns = copy.shape
            batch, row, column = rl.grid(batches, rl.ceil_div(rows, shape[0]), rl.ceil_div(columns, shape[1]))
            origin = batch, row * shape[0], column * shape[1]
            rl.store(rl.load_shared(source.tile(origin, shape)), copy.tile(origin, shape))


@dataclass(frozen=True)
class _MatrixReader(TileReader):
    a: rl.View
    b: rl.View
    config: GemmConfig
    steps: Any
    start: Any  # Where the first step starts along k.
    keeps_axes: bool

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, self.steps)

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, (batch, row, column), start = self.config, place.origin, step * self.config.block_k + self.start
        a = self.a.tile((batch, row, start), (config.block_m, config.block_k))
        b = self.b.tile((batch, start, column), (config.block_k, config.block_n))
        if not self.keeps_axes:
            return prefetched(config, accumulator, a, b)
        # Across k, neighbouring threads read neighbouring runs of one line. That needs no swizzle.
        of_a = None if a.contiguous_axis == 1 else permuted(a.shape[::-1], (1, 0)) + row_major(a.shape[::-1])
        of_b = None if b.contiguous_axis == 0 else row_major(b.shape)
        return rl.prefetch(a, b, depth=config.stages, layouts=(of_a, of_b), mechanism=config.loads)


def _declared(builder: ModuleBuilder, name: str) -> Operand:
    return next(operand for operand in builder.assumptions.signature if operand.name == name)


def _sizes(builder: ModuleBuilder) -> list[Any]:
    """batch, m, n and k."""
    a, b = (_declared(builder, name).shape for name in "ab")
    return [builder.size(size) for size in (a[0], a[1], b[2], a[2])]
