"""The GEMM, in one source for all targets. Its operand loads, accumulator update and epilogue plug in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.abi.description import Operand
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.long_sums import blocks_of_steps
from rockwise.kernels.gemm.multiply_adds import uses_multiply_adds
from rockwise.lang.assumptions import fast_axis
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, along_lines, permuted, rotated, row_major

_PARTS_AT_ONCE = 16
SUMMED_TILE, _SUMMING_THREADS = (4, 128), 128  # Of the launch that adds the parts of a split.


class Place(NamedTuple):
    """Where one tile of the result lies, and what it takes."""

    origin: tuple[Any, ...]  # Its batch, if there is one, and its first row and column.
    steps: Any = 0  # How many cover its k.
    end: Any = None  # The rows from here on belong to another tile.
    source: Any = None  # Whatever else the reader needs to find its operands.

    def window(self, result: rl.View, shape: Sequence[int]) -> rl.View:
        return (result if self.end is None else result[:, : self.end]).tile(self.origin, shape)


LastLaunch: TypeAlias = Callable[[], None] | None  # It adds the launch that finishes an epilogue's work, if one must.
Epilogue: TypeAlias = Callable[[ModuleBuilder, Sequence[rl.Tile], Place], LastLaunch]  # It takes the accumulators.


class TileReader(ABC):
    """The operands as one launch sees them."""

    def covered(self, shape: Sequence[Any]) -> Sequence[Any]:
        """What the tiles are laid over, for a result of this shape. `place` takes them from there to the result."""
        return shape

    @abstractmethod
    def place(self, origin: tuple[Any, ...]) -> Place: ...

    def started(self, accumulator: Any, place: Place, first: Any) -> Place:
        """The place that `load` gets. A reader may put tiles in its `source`, to carry them from step to step."""
        return place

    @abstractmethod
    def load(self, accumulator: Any, place: Place, step: Any) -> Sequence[Any]:
        """The tiles of one step."""


class OperandLoads(Protocol):
    def prepare(self, builder: ModuleBuilder, config: GemmConfig) -> None:
        """Adds any launches that must run first."""

    def result_shape(self, builder: ModuleBuilder) -> Sequence[Any]:
        """Any batch axes, then m and n."""

    def reader(self, builder: ModuleBuilder, config: GemmConfig) -> TileReader: ...


class AccumulatorUpdate(Protocol):
    @property
    def accumulator_dtype(self) -> DType: ...

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> Any:
        """An accumulator, or a tuple with one for each of the GEMM's `products`."""

    def add(self, accumulator: Any, tiles: Sequence[Any]) -> None:
        """Adds one step, from the tiles that the reader gave."""


def store_to_c(builder: ModuleBuilder, accumulators: Sequence[rl.Tile], place: Place) -> None:
    rl.store(accumulators[0], place.window(builder.operand("c"), accumulators[0].shape))


@dataclass(frozen=True)
class TiledGemm:
    """The main loop, the order of the tiles, and split-K."""

    config: GemmConfig
    loads: OperandLoads
    update: AccumulatorUpdate
    epilogue: Epilogue
    name: str = "gemm"
    overlaps: bool = True  # Whether its launches may start before the one ahead has ended.
    products: int = 1
    blocks_sums: bool = False
    workspace: str = "parts"

    def __call__(self, builder: ModuleBuilder) -> None:
        self.loads.prepare(builder, self.config)
        with self.main_launch(builder):
            reader = self.loads.reader(builder, self.config)
            for origin, part in self.tiles(reader.covered(self.loads.result_shape(builder))):
                last_launch = self.multiply(builder, reader, origin, part)
        if self.config.split_k > 1:
            with self.summing_launch(builder):
                last_launch = self.add_parts(builder, summed_tile(self.loads.result_shape(builder)))
        if last_launch is not None:
            last_launch()

    def main_launch(self, builder: ModuleBuilder) -> AbstractContextManager[None]:
        config = self.config
        options: dict[str, Any] = {"cluster": config.cluster, "occupancy": config.occupancy, "overlaps": self.overlaps}
        return builder.launch(self.name, threads=config.threads, **options)

    def summing_launch(self, builder: ModuleBuilder) -> AbstractContextManager[None]:
        """Without an occupancy, ptxas keeps so few registers that its loads wait for each other."""
        return builder.launch(f"{self.name}_sum", threads=_SUMMING_THREADS, occupancy=2, overlaps=self.overlaps)

    def multiply(self, builder: ModuleBuilder, reader: TileReader, origin: tuple[Any, ...], part: Any) -> LastLaunch:
        """One tile, or one part of its k."""
        place, is_split = reader.place(origin), self.config.split_k > 1
        share = rl.ceil_div(place.steps, self.config.split_k) if is_split else 0
        accumulator, first = self.update.zeros(builder, self.config), part * share
        place = reader.started(accumulator, place, first)
        accumulators = accumulator if self.products > 1 else [accumulator]
        count = rl.minimum(share, place.steps - first) if is_split else place.steps
        blocks = blocks_of_steps(count, self.config.block_k, accumulators) if self.blocks_sums else [(0, count)]
        for start, length in blocks:
            for step in rl.pipelined(length):
                self.update.add(accumulator, reader.load(accumulator, place, first + start + step))
        if not is_split:
            return self.epilogue(builder, accumulators, place)
        self._store_part(builder, accumulators, place, part)
        return None

    def tiles(self, shape: Sequence[Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Loops over this block's tiles: the origin of each, and its part of k.

        The blocks of a cluster lie along the first axis of the tiles, so to lie along n they swap the two.
        """
        config, way = self.config, -1 if self.config.cluster_along == "n" else 1
        parts, tile = [config.split_k] * (config.split_k > 1), [config.block_m, config.block_n][::way]
        whole = (*shape[:-2], *parts, *shape[-2:][::way])
        for *batch, first, second in rl.tiles(whole, tile, persistent=config.persistent, group=config.group):
            part = batch.pop() if parts else 0
            yield (*batch, *(first, second)[::way]), part

    def _parts(self, builder: ModuleBuilder, product: int) -> rl.View:
        *batches, m, n = self.loads.result_shape(builder)
        shape = *batches, self.config.split_k, m, n
        name = f"{self.workspace}{product or ''}"
        return workspace_array(builder, name, self.update.accumulator_dtype, shape, padded_axis=len(shape) - 1)

    def _store_part(self, builder: ModuleBuilder, accumulators: Sequence[rl.Tile], place: Place, part: Any) -> None:
        for product, accumulator in enumerate(accumulators):
            parts, (*batch, row, column) = self._parts(builder, product), place.origin
            parts = parts if place.end is None else parts[:, :, : place.end]
            rl.store(accumulator, parts.tile((*batch, part, row, column), accumulator.shape))

    def add_parts(self, builder: ModuleBuilder, origin: tuple[Any, ...]) -> LastLaunch:
        """Adds the parts of a split, always in the same order, and then runs the epilogue."""
        (*batch, row, column), split_k = origin, self.config.split_k
        workspaces = [self._parts(builder, product) for product in range(self.products)]
        layout = along_lines(SUMMED_TILE, _SUMMING_THREADS, 1, 4)

        def sum_from(parts: rl.View, first: Any) -> rl.Tile:
            starts = ((*batch, first + x, row, column) for x in range(min(split_k, _PARTS_AT_ONCE)))
            loaded = [rl.load(parts.tile(start, SUMMED_TILE), layout=layout) for start in starts]
            return sum(loaded[1:], loaded[0])

        accumulators = [sum_from(parts, 0) for parts in workspaces]
        for first in rl.loop(_PARTS_AT_ONCE, split_k, _PARTS_AT_ONCE):  # Unrolled, many parts would spill.
            for accumulator, parts in zip(accumulators, workspaces, strict=True):
                accumulator += sum_from(parts, first)
        return self.epilogue(builder, accumulators, Place(origin))


def summed_tile(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Launches a block for each `SUMMED_TILE` of a result, and gives the origin of this block's."""
    (*batches, m, n), (height, width) = shape, SUMMED_TILE
    *batch, row, column = rl.grid(*batches, rl.ceil_div(m, height), rl.ceil_div(n, width))
    return *batch, row * height, column * width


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
        loads, update = MatrixLoads(self.dtype, self.precision, self.repacked), MatmulUpdate(self.dtype, self.precision)
        if loads.keeps_axes(builder, self.config):
            # Threads that read along k take neighbouring lines, which the swizzle puts in different banks.
            a, b = (loads.contiguous_axis(builder, name) for name in "ab")
            update = replace(update, per_thread=(1 if a == 2 else 4, 1 if b == 1 else 4))
        TiledGemm(self.config, loads, update, self.epilogue, self.name, blocks_sums=self.blocks_sums)(builder)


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


def prefetched(
    config: GemmConfig, accumulator: rl.Accumulator, a: rl.View, b: rl.View, *others: rl.View
) -> Sequence[rl.View]:
    """The tiles of both operands, and any that travel with them, in LDS."""
    layouts = [lds_layout(config, accumulator, a, "a"), lds_layout(config, accumulator, b, "b")]
    layouts += [row_major(tile.shape) for tile in others]
    return rl.prefetch(a, b, *others, depth=config.stages, layouts=layouts, mechanism=config.loads)


def lds_layout(config: GemmConfig, accumulator: rl.Accumulator, tile: rl.View, side: str) -> Stack:
    k_axis, transposing_reads = 1 if side == "a" else 0, config.transposing_reads in (side, "both")
    if config.lds_layout == "swizzled":
        return rl.operand_layout(accumulator, tile, k_axis, transposing_reads=transposing_reads)
    pack = config.k_pack or math.gcd(CHUNK_BYTES // tile.dtype.bytes, config.block_k)
    return rotated(tile.shape, k_axis, pack, stride=int(config.lds_layout == "rotated"))


@dataclass(frozen=True)
class MatmulUpdate:
    """`accumulator += a @ b`."""

    dtype: DType
    precision: str | None
    per_thread: tuple[int, int] | None = None

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.dtype)

    def zeros(self, builder: ModuleBuilder, config: GemmConfig) -> rl.Accumulator:
        tiling = tiling_of(config, builder.arch, self.dtype, self.precision)
        return rl.accumulator(
            (config.block_m, config.block_n),
            self.dtype,
            precision=self.precision,
            waves=None if tiling is None else tiling.waves[::-1] if config.swap_operands else tiling.waves,
            instruction=tiling.instruction.name if tiling else "fma",
            swap_operands=config.swap_operands,
            k_pack=config.k_pack or None,
            per_thread=self.per_thread,
        )

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[rl.View]) -> None:
        a, b = tiles
        rl.gemm(a, b, accumulator)


def _declared(builder: ModuleBuilder, name: str) -> Operand:
    return next(operand for operand in builder.assumptions.signature if operand.name == name)


def _sizes(builder: ModuleBuilder) -> list[Any]:
    """batch, m, n and k."""
    a, b = (_declared(builder, name).shape for name in "ab")
    return [builder.size(size) for size in (a[0], a[1], b[2], a[2])]
