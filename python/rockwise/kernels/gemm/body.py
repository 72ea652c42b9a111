"""The GEMM, in one source for all targets. Its operand loads, accumulator update and epilogue plug in."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from rockwise import lang as rl
from rockwise.abi.configs import GemmConfig
from rockwise.base.dtypes import DType
from rockwise.base.matmul_rules import accumulator_dtype
from rockwise.kernels.gemm.config import tiling_of
from rockwise.kernels.gemm.long_sums import blocks_of_steps
from rockwise.lang.assumptions import fast_axis
from rockwise.lang.module_builder import ModuleBuilder
from rockwise.lang.workspaces import workspace_array
from rockwise.layout.maps import Stack
from rockwise.layout.tiles import CHUNK_BYTES, along_lines, rotated

_PARTS_AT_ONCE = 8


class Place(NamedTuple):
    """Where one tile of the result lies, and what it takes."""

    origin: tuple[Any, ...]  # Its batch, if there is one, and its first row and column.
    steps: Any = 0  # How many cover its k.
    end: Any = None  # The rows from here on belong to another tile.
    source: Any = None  # Whatever else the reader needs to find its operands.

    def window(self, result: rl.View, shape: Sequence[int]) -> rl.View:
        return (result if self.end is None else result[:, : self.end]).tile(self.origin, shape)


Epilogue: TypeAlias = Callable[[ModuleBuilder, Sequence[rl.Tile], Place], None]  # It takes the accumulators.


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

    def __call__(self, builder: ModuleBuilder) -> None:
        config = self.config
        self.loads.prepare(builder, config)
        options: dict[str, Any] = {"cluster": config.cluster, "occupancy": config.occupancy, "overlaps": self.overlaps}
        with builder.launch(self.name, threads=config.threads, **options):
            self._main_loop(builder)
        if config.split_k > 1:
            self._add_parts(builder)

    def _main_loop(self, builder: ModuleBuilder) -> None:
        reader, is_split = self.loads.reader(builder, self.config), self.config.split_k > 1
        for batch, part, row, column in self._tiles(reader.covered(self.loads.result_shape(builder))):
            place = reader.place((*batch, row, column))
            share = rl.ceil_div(place.steps, self.config.split_k) if is_split else 0
            accumulator, first = self.update.zeros(builder, self.config), part * share
            place = reader.started(accumulator, place, first)
            accumulators = accumulator if self.products > 1 else [accumulator]
            count = rl.minimum(share, place.steps - first) if is_split else place.steps
            blocks = blocks_of_steps(count, self.config.block_k, accumulators) if self.blocks_sums else [(0, count)]
            for start, length in blocks:
                for step in rl.pipelined(length):
                    self.update.add(accumulator, reader.load(accumulator, place, first + start + step))
            if is_split:
                self._store_part(builder, accumulators, place, part)
            else:
                self.epilogue(builder, accumulators, place)

    def _tiles(self, shape: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """Loops over this block's tiles: the batch, the part of k, the row and the column of each.

        The blocks of a cluster lie along the first axis of the tiles, so to lie along n they swap the two.
        """
        config, way = self.config, -1 if self.config.cluster_along == "n" else 1
        parts, tile = [config.split_k] * (config.split_k > 1), [config.block_m, config.block_n][::way]
        whole = (*shape[:-2], *parts, *shape[-2:][::way])
        for *batch, first, second in rl.tiles(whole, tile, persistent=config.persistent, group=config.group):
            part = batch.pop() if parts else 0
            yield batch, part, *(first, second)[::way]

    def _parts(self, builder: ModuleBuilder, product: int) -> rl.View:
        *batches, m, n = self.loads.result_shape(builder)
        shape = *batches, self.config.split_k, m, n
        name = f"parts{product or ''}"
        return workspace_array(builder, name, self.update.accumulator_dtype, shape, padded_axis=len(shape) - 1)

    def _store_part(self, builder: ModuleBuilder, accumulators: Sequence[rl.Tile], place: Place, part: Any) -> None:
        for product, accumulator in enumerate(accumulators):
            parts, (*batch, row, column) = self._parts(builder, product), place.origin
            parts = parts if place.end is None else parts[:, :, : place.end]
            rl.store(accumulator, parts.tile((*batch, part, row, column), accumulator.shape))

    def _add_parts(self, builder: ModuleBuilder) -> None:
        """A launch of its own adds the parts of a split, always in the same order, and then runs the epilogue."""
        threads, shape, split_k = 128, (4, 128), self.config.split_k
        with builder.launch(f"{self.name}_sum", threads=threads, overlaps=self.overlaps):
            *batches, m, n = self.loads.result_shape(builder)
            workspaces = [self._parts(builder, product) for product in range(self.products)]
            *batch, row, column = rl.grid(*batches, rl.ceil_div(m, shape[0]), rl.ceil_div(n, shape[1]))
            row, column, layout = row * shape[0], column * shape[1], along_lines(shape, threads, 1, 4)

            def sum_from(parts: rl.View, first: Any) -> rl.Tile:
                views = (
                    parts.tile((*batch, first + x, row, column), shape) for x in range(min(split_k, _PARTS_AT_ONCE))
                )
                loaded = [rl.load(view, layout=layout) for view in views]
                return sum(loaded[1:], loaded[0])

            accumulators = [sum_from(parts, 0) for parts in workspaces]
            for first in range(_PARTS_AT_ONCE, split_k, _PARTS_AT_ONCE):
                for accumulator, parts in zip(accumulators, workspaces, strict=True):
                    accumulator += sum_from(parts, first)
            self.epilogue(builder, accumulators, Place((*batch, row, column)))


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
        loads, update = MatrixLoads(self.dtype, self.repacked), MatmulUpdate(self.dtype, self.precision)
        TiledGemm(self.config, loads, update, self.epilogue, self.name, blocks_sums=self.blocks_sums)(builder)


@dataclass(frozen=True)
class MatrixLoads:
    """Loads tiles of "a", which is (batch, m, k), and of "b", which is (batch, k, n)."""

    dtype: DType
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
        return _MatrixReader(a, b, config, rl.ceil_div(k, config.block_k), start)

    def _copy_of(self, builder: ModuleBuilder, name: str) -> rl.View:
        """Only 16-bit operands can be transposed on their way to the matrix cores, so others get k contiguous."""
        operand = next(operand for operand in builder.assumptions.signature if operand.name == name)
        axis = fast_axis(operand) if self.dtype.bits == 16 else 2 if name == "a" else 1
        shape = [builder.size(size) for size in operand.shape]
        return workspace_array(builder, f"{name}_copy", self.dtype, shape, padded_axis=axis)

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

    def place(self, origin: tuple[Any, ...]) -> Place:
        return Place(origin, self.steps)

    def load(self, accumulator: rl.Accumulator, place: Place, step: Any) -> Sequence[rl.View]:
        config, (batch, row, column), start = self.config, place.origin, step * self.config.block_k + self.start
        a = self.a.tile((batch, row, start), (config.block_m, config.block_k))
        b = self.b.tile((batch, start, column), (config.block_k, config.block_n))
        return prefetched(config, accumulator, a, b)


def prefetched(config: GemmConfig, accumulator: rl.Accumulator, a: rl.View, b: rl.View) -> Sequence[rl.View]:
    """The tiles of both operands, in LDS."""
    layouts = lds_layout(config, accumulator, a, "a"), lds_layout(config, accumulator, b, "b")
    return rl.prefetch(a, b, depth=config.stages, layouts=layouts, mechanism=config.loads)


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
        )

    def add(self, accumulator: rl.Accumulator, tiles: Sequence[rl.View]) -> None:
        a, b = tiles
        rl.gemm(a, b, accumulator)


def _sizes(builder: ModuleBuilder) -> list[Any]:
    """batch, m, n and k."""
    a, b = (operand.shape for operand in builder.assumptions.signature if operand.name in ("a", "b"))
    return [builder.size(size) for size in (a[0], a[1], b[2], a[2])]
