"""The GEMM, in one source for all targets. What becomes of its sums is an epilogue that plugs in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.ir.description import host_formula
from rockwise.ir.indices import as_value
from rockwise.kernels.gemm.config import tiling_of
from rockwise.lang.assumptions import fast_axis
from rockwise.lang.gemm import operand_layout
from rockwise.lang.module_builder import ModuleBuilder, strided_view
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, along_lines, rotated
from rockwise.targets.archs import CACHE_LINE_BYTES

Epilogue: TypeAlias = Callable[
    [ModuleBuilder, rl.Tile, Sequence[Any]], None
]  # Takes sums, and their (batch, row, column).

_PARTS_AT_ONCE = 8


def store_to_c(program: ModuleBuilder, sums: rl.Tile, origin: Sequence[Any]) -> None:
    rl.store(sums, program.operand("c").tile(origin, sums.shape))


@dataclass(frozen=True)
class Gemm:
    """Multiplies the operands "a" and "b". Those in `repacked` are first copied to memory that is aligned."""

    config: GemmConfig
    dtype: DType
    precision: str | None
    epilogue: Epilogue = store_to_c
    repacked: tuple[str, ...] = ()

    def __call__(self, program: ModuleBuilder) -> None:
        config = self.config
        for name in self.repacked:
            self._repack(program, name)
        options: dict[str, Any] = {"cluster": config.cluster, "occupancy": config.occupancy, "overlaps": True}
        with program.launch("gemm", threads=config.threads, **options):
            self._multiply(program)
        if config.split_k > 1:
            self._add_parts(program)

    def _multiply(self, program: ModuleBuilder) -> None:
        config, (batches, m, n, k) = self.config, _sizes(program)
        block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
        a, b = (self._copy_of(program, name) if name in self.repacked else program.operand(name) for name in "ab")
        all_steps = rl.ceil_div(k, block_k)
        share = rl.ceil_div(all_steps, config.split_k)
        for batch, part, row, column in self._tiles(batches, m, n):
            sums, first = self._accumulator(program), part * share
            for step in rl.pipelined(share if config.split_k == 1 else rl.minimum(share, all_steps - first)):
                start = (first + step) * block_k
                a_tile = a.tile((batch, row, start), (block_m, block_k))
                b_tile = b.tile((batch, start, column), (block_k, block_n))
                layouts = self._layout(sums, a_tile, "a"), self._layout(sums, b_tile, "b")
                tiles = rl.prefetch(a_tile, b_tile, depth=config.stages, layouts=layouts, mechanism=config.loads)
                rl.gemm(tiles[0], tiles[1], sums)
            if config.split_k == 1:
                self.epilogue(program, sums, (batch, row, column))
            else:
                rl.store(sums, self._parts(program).tile((batch, part, row, column), sums.shape))

    def _tiles(self, batches: Any, m: Any, n: Any) -> Iterator[tuple[Any, ...]]:
        """The blocks of a cluster lie along the first axis of the tiles, so to lie along n they swap the two."""
        config, way = self.config, -1 if self.config.cluster_along == "n" else 1
        shape, tile = (batches, config.split_k, *(m, n)[::way]), [config.block_m, config.block_n][::way]
        for batch, part, *origin in rl.tiles(shape, tile, persistent=config.persistent, group=config.group):
            yield batch, part if config.split_k > 1 else 0, *origin[::way]

    def _accumulator(self, program: ModuleBuilder) -> rl.Accumulator:
        config = self.config
        tiling = tiling_of(config, program.arch, self.dtype, self.precision)
        return rl.accumulator(
            (config.block_m, config.block_n),
            self.dtype,
            precision=self.precision,
            waves=None if tiling is None else tiling.waves[::-1] if config.swap_operands else tiling.waves,
            instruction=tiling.instruction.name if tiling else "fma",
            swap_operands=config.swap_operands,
            k_pack=config.k_pack or None,
        )

    def _layout(self, sums: rl.Accumulator, tile: rl.View, side: str) -> Stack:
        config, k_axis = self.config, 1 if side == "a" else 0
        if config.lds_layout == "swizzled":
            return operand_layout(sums, tile, k_axis, config.transposing_reads in (side, "both"))
        pack = config.k_pack or math.gcd(CHUNK_BYTES // tile.dtype.bytes, config.block_k)
        return rotated(tile.shape, k_axis, pack, stride=int(config.lds_layout == "rotated"))

    def _parts(self, program: ModuleBuilder) -> rl.View:
        batches, m, n, _ = _sizes(program)
        return _workspace(program, "parts", accumulator_dtype(self.dtype), (batches, self.config.split_k, m, n), 3)

    def _add_parts(self, program: ModuleBuilder) -> None:
        """A launch of its own adds the parts of a split, always in the same order, and then runs the epilogue."""
        threads, shape, split_k = 128, (4, 128), self.config.split_k
        with program.launch("gemm_sum", threads=threads, overlaps=True):
            (batches, m, n, _), parts = _sizes(program), self._parts(program)
            batch, row, column = rl.grid(batches, rl.ceil_div(m, shape[0]), rl.ceil_div(n, shape[1]))
            row, column, layout = row * shape[0], column * shape[1], along_lines(shape, threads, 1, 4)

            def sum_from(first: Any) -> rl.Tile:
                views = (
                    parts.tile((batch, first + x, row, column), shape) for x in range(min(split_k, _PARTS_AT_ONCE))
                )
                loaded = [rl.load(view, layout=layout) for view in views]
                return sum(loaded[1:], loaded[0])

            sums = sum_from(0)
            for first in range(_PARTS_AT_ONCE, split_k, _PARTS_AT_ONCE):
                sums += sum_from(first)
            self.epilogue(program, sums, (batch, row, column))

    def _copy_of(self, program: ModuleBuilder, name: str) -> rl.View:
        """Only 16-bit operands can be transposed on their way to the matrix cores, so others get k contiguous."""
        operand = next(operand for operand in program.assumptions.signature if operand.name == name)
        axis = fast_axis(operand) if self.dtype.bits == 16 else 2 if name == "a" else 1
        return _workspace(program, f"{name}_copy", self.dtype, [program.size(size) for size in operand.shape], axis)

    def _repack(self, program: ModuleBuilder, name: str) -> None:
        with program.launch(f"repack_{name}", threads=256, overlaps=True):
            source, copy = program.operand(name), self._copy_of(program, name)
            axis = copy._resolved.fastest_axis()
            shape = [16, 256][:: 1 if axis == 2 else -1] if source._resolved.fastest_axis() == axis else [64, 64]
            batches, rows, columns = copy.shape
            batch, row, column = rl.grid(batches, rl.ceil_div(rows, shape[0]), rl.ceil_div(columns, shape[1]))
            origin = batch, row * shape[0], column * shape[1]
            rl.store(rl.load_shared(source.tile(origin, shape)), copy.tile(origin, shape))


def _sizes(program: ModuleBuilder) -> list[Any]:
    """batch, m, n and k."""
    a, b = (operand.shape for operand in program.assumptions.signature if operand.name in ("a", "b"))
    return [program.size(size) for size in (a[0], a[1], b[2], a[2])]


def _workspace(program: ModuleBuilder, name: str, dtype: DType, shape: Sequence[Any], axis: int) -> rl.View:
    """An array that is contiguous along `axis`, where it is padded to whole vectors."""
    sizes, per_vector, per_line = list(shape), CHUNK_BYTES // dtype.bytes, CACHE_LINE_BYTES // dtype.bytes
    sizes[axis] = rl.ceil_div(sizes[axis], per_vector) * per_vector
    strides, span = [1] * len(sizes), rl.ceil_div(shape[axis], per_line) * per_line
    for each in reversed([each for each in range(len(sizes)) if each != axis]):
        strides[each], span = span, span * sizes[each]
    program.workspace(name, f"{host_formula(as_value(span))} * {dtype.bytes}")
    return strided_view(name, dtype, sizes, strides, axis, is_aligned=True)
